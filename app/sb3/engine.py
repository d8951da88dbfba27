"""The base class of the fast engines, each of which collects and trains for one SB3 model."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, SupportsFloat

import torch
from stable_baselines3.common.callbacks import BaseCallback
from torch import nn
from torch.optim import Optimizer

from ..jit.guards import Attribute
from ..jit.optimizer import AnyOptimizer, FlatOptimizer, TorchOptimizer
from ..jit.program import Backend
from ..learn.steps import GradientStep
from ..trees import Tree
from .buffers import MovableBuffer
from .device_envs import DeviceEnvs
from .extra_loss import ExtraLoss, LossMethod, warn_of_unused
from .guarded import GuardedEngine
from .reach import has_own_schedule


class Engine(GuardedEngine):
    """Does a model's work faster, on the model's own networks, optimisers and buffers.

    It is an object apart, so that no name in a user's subclass of the model can collide with its
    own. Each algorithm's engine has `_read_hyper`, `_prepare` and `_train`.
    """

    # The methods by which a subclass of the model may add to a loss.
    loss_methods: ClassVar[Sequence[LossMethod]] = ()

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.calls_loss_methods = True
        self.device_envs: DeviceEnvs | None = None  # if the envs' tensors are on the model's device
        self.device_buffer: MovableBuffer  # which is then there too
        self._extras: Mapping[str, ExtraLoss] = {}

    def start(self, backend: Backend | None) -> None:
        self._extras = self._find_extras()
        super().start(backend)

    def expect(self, callback: BaseCallback) -> None:
        warn_of_unused(self.model, self.loss_methods)
        super().expect(callback)

    def synchronise(self) -> None:
        """Bring the host's side of the model up to date, before it is saved or evaluated."""
        if self.device_envs:
            self.device_envs.synchronise()

    def update(self, sb3s_train: Callable[..., None], *arguments: int) -> None:
        """Make one update: the engine's own if it can, or else SB3's with any extra losses."""
        earlier = self._extras
        self._extras = self._find_extras()
        if self.backend and earlier.keys() != self._extras.keys():
            self.rebuild()
        if self.is_flat:
            self.set_mode(training=True)  # as the update's guards expect it
        has_steps = not arguments or arguments[0] > 0
        is_usual = has_steps and torch.is_grad_enabled()
        if self.check(updating=True, thoroughly=True) and is_usual and self._can_train():
            self._is_updating = True
            try:
                self._train(*arguments)
            finally:
                self._is_updating = False
        else:
            self._train_on_sb3(sb3s_train, *arguments)
        for extra in self._extras.values():
            extra.log()

    def _read_hyper(self) -> object:
        """Return the declared hyperparameters, as the model has them now."""
        raise NotImplementedError

    def _train(self, *arguments: int) -> None:
        """Do what the model's `train` does."""
        raise NotImplementedError

    def _can_train(self) -> bool:
        return True

    def _train_on_sb3(self, sb3s_train: Callable[..., None], *arguments: int) -> None:
        with contextlib.ExitStack() as stack:
            for extra in self._extras.values():
                stack.enter_context(extra.added_to_sb3())
            sb3s_train(*arguments)

    def _find_extras(self) -> dict[str, ExtraLoss]:
        methods = self.loss_methods if self.calls_loss_methods else ()
        used = [method for method in methods if method.is_used_by(self.model)]
        return {method.name: ExtraLoss(self.model, method) for method in used}

    def _optimizer_for(self, original: Optimizer) -> AnyOptimizer:
        if not self.is_flat:
            return TorchOptimizer(original, self.model.policy)
        optimizer = FlatOptimizer(original, self.model.policy, self.jit)
        optimizer.keeps_graph = bool(self._extras)
        self._optimizers.append(optimizer)
        return optimizer

    def _prepare_gradient_step(self, step: GradientStep) -> None:
        """Make the programs of an algorithm that minimises one loss."""
        program = partial(self.jit.program, guards=self._updating, takes_hyper=True)
        self._gradient_step = step
        self._differentiate = program(step.differentiate, must_repeat=bool(self._extras))
        self._apply = program(step.apply)
        self._minimise = program(step.minimise)

    def _begin_training(self) -> None:
        if not self.is_flat:
            self.set_mode(training=True)
        self._ask_schedules()
        if self.reach.anywhere and has_own_schedule(self.model):
            self.check(updating=True)
        self.jit.hyperparameters.refresh(self._read_hyper())

    def _ask_schedules(self) -> None:
        optimizers = list(self.parts().optimizers)
        self.model._update_learning_rate(optimizers if len(optimizers) > 1 else optimizers[0])

    def _after_users_code(self) -> None:
        """Within an update, follow whatever that code has changed."""
        self.check(updating=True)
        self.jit.hyperparameters.refresh(self._read_hyper())

    def _learn_from(self, batch: Sequence[Tree]) -> Tree:
        """Take one gradient step, and return its metrics."""
        if not self._extras:
            return self._minimise(*batch)
        metrics = self._differentiate(*batch)
        self._apply_with_extra(batch)
        return metrics

    def _apply_with_extra(self, batch: Sequence[Tree]) -> None:
        """Apply the gradient of a batch, together with that of the model's `extra_loss`."""
        hyper = self.jit.hyperparameters.values
        samples = self._as_samples(batch)
        self.jit.show_side_effects(lambda: self._evaluate_again(batch))
        term = self._extras["extra_loss"](samples)
        builds = self.builds
        self.check(updating=True)
        if self.builds != builds:  # the gradient went with the optimiser that it was in
            self.jit.hyperparameters.refresh(hyper)
            self._differentiate(*batch)
        self.jit.hyperparameters.refresh(self._read_hyper())
        self._gradient_step.apply(self.jit.hyperparameters.values, term)

    def _as_samples(self, batch: Sequence[Tree]) -> object:
        """Return the latest batch in the form that the buffer's own methods give it."""
        raise NotImplementedError

    def _evaluate_again(self, batch: Sequence[Tree]) -> object:
        """Have the policy make the distribution of a batch."""
        raise NotImplementedError

    def _end_training(self, **metrics: SupportsFloat) -> None:
        self._show()
        self._log(metrics)

    def _log(self, metrics: Mapping[str, SupportsFloat]) -> None:
        """Record an update's metrics under SB3's names."""
        logger = self.model.logger
        for name, value in metrics.items():
            logger.record(f"train/{name}", value)
        logger.record("train/n_updates", self.model._n_updates, exclude="tensorboard")
        losses = (value for name, value in metrics.items() if name.endswith("loss"))
        if not self.is_on_cpu and any(map(math.isnan, losses)):
            self.validate()


def noise_of(owner: nn.Module) -> list[Attribute]:
    """List where gSDE keeps its matrices, which are drawn anew every few steps."""
    distribution = vars(owner).get("action_dist")
    names = ("exploration_mat", "exploration_matrices")
    return [(distribution, name) for name in names if hasattr(distribution, name)]
