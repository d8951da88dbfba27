"""The base class of the fast engines, each of which collects and trains for one SB3 model."""

import contextlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, ClassVar, SupportsFloat

import torch
from stable_baselines3.common.callbacks import BaseCallback
from torch import Tensor, nn
from torch.optim import Optimizer

from ..devices.device_plan import LOSS_IN_PYTHON
from ..errors import RequestError
from ..jit.guards import Attribute, same_objects
from ..jit.optimizer import AnyOptimizer, FlatOptimizer, TorchOptimizer
from ..jit.program import Backend, Program
from ..jit.tape import NotRecordable
from ..jit.transfer import as_tensor
from ..learn.steps import GradientStep
from ..trees import Tree, tree_map
from .backends import say_how_code_runs
from .buffers import MovableBuffer
from .device_envs import DeviceEnvs
from .extra_loss import ExtraLoss, LossMethod, follow_rate, warn_of_unused
from .extra_modules import modules_of, optimizer_of
from .guarded import GuardedEngine
from .inline_loss import (
    InlineTerm,
    distributions_held_by,
    training_optimizer,
    why_modules_in_python,
)
from .pooling import cannot_pool, pooled_batch_norms
from .reach import has_own_schedule
from .support import Parts, guard_gradients
from .transitions import NextObservations, with_next_observations


class Engine(GuardedEngine):
    """Does a model's work faster, on the model's own networks, optimisers and buffers.

    It is an object apart, so that no name in a user's subclass of the model can collide with its
    own. Each algorithm's engine has `_read_hyper`, `_prepare` and `_train`.
    """

    # The methods by which a subclass of the model may add to a loss.
    loss_methods: ClassVar[Sequence[LossMethod]] = ()
    _has_inline_extras: ClassVar[bool] = False  # whether its programs call those even as Python
    _batch: Sequence[Tree]  # the inputs of the program that is being run as Python

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.calls_loss_methods = True
        self.device_envs: DeviceEnvs | None = None  # if the envs' tensors are on the model's device
        self.device_buffer: MovableBuffer  # which is then there too
        self.next_observations: NextObservations | None = None  # of a rollout, if they are needed
        self._extras: Mapping[str, ExtraLoss] = {}
        self._records_extras = False
        self._may_record_extras = True  # until that has failed
        self._has_said_how = False

    @property
    def _calls_extras(self) -> bool:
        """Whether there are extra losses that run as Python, between its programs."""
        return bool(self._extras) and not self._records_extras

    def start(self, backend: Backend | None) -> None:
        self._extras = self._find_extras()
        super().start(backend)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if cause := state["causes"].get(LOSS_IN_PYTHON):
            self._leave_extras_to_python(cause)
        super().load_state_dict(state)

    def expect(self, callback: BaseCallback) -> None:
        warn_of_unused(self.model, self.loss_methods)
        super().expect(callback)

    def synchronise(self) -> None:
        """Bring the host's side of the model up to date, before it is saved or evaluated."""
        if self.device_envs:
            self.device_envs.synchronise()

    def update(self, sb3s_train: Callable[..., None], *arguments: int) -> None:
        """Make one update: the engine's own if it can, or else SB3's with any extra losses."""
        if self._is_check_due():
            self._follow_extras()
        if self.is_flat:
            self.set_mode(training=True)  # as the update's guards expect it
        has_steps = not arguments or arguments[0] > 0
        is_usual = has_steps and torch.is_grad_enabled()
        is_ready = self.check(updating=True, thoroughly=True) and is_usual
        if is_ready and self._can_train() and self._gives_next_observations():
            self._train_own(*arguments)
        else:
            self._train_on_sb3(sb3s_train, *arguments)
        for extra in self._extras.values():
            extra.log()
        if not self._has_said_how:
            self._has_said_how = True
            say_how_code_runs(self, list(self._extras))

    def _train_own(self, *arguments: int) -> None:
        self._is_updating = True
        try:
            if self.jit.ranks and not self.is_flat:
                with pooled_batch_norms(self.model, self.jit.ranks):
                    self._train(*arguments)
            else:
                self._train(*arguments)
        finally:
            self._is_updating = False

    def _share_of(self, batch_size: int) -> int:
        """Return how many of a batch's samples this rank takes."""
        if self.n_ranks == 1:
            return batch_size
        if batch_size % self.n_ranks:
            raise RequestError(
                f"The batch size has become {batch_size}, which {self.n_ranks} ranks cannot share "
                "equally. Keep it a multiple of that."
            )
        return batch_size // self.n_ranks

    def _read_hyper(self) -> object:
        """Return the declared hyperparameters, as the model has them now."""
        raise NotImplementedError

    def _train(self, *arguments: int) -> None:
        """Do what the model's `train` does."""
        raise NotImplementedError

    def _can_train(self) -> bool:
        return True

    def _gives_next_observations(self) -> bool:
        """Say whether its batches end in the rollout's next observations, if they are needed."""
        return True

    def _train_on_sb3(self, sb3s_train: Callable[..., None], *arguments: int) -> None:
        if self.jit.ranks:
            raise cannot_pool("this model's update needs SB3's own code")
        with contextlib.ExitStack() as stack:
            following = self.next_observations
            if following:
                stack.enter_context(following.following_get())
            for extra in self._extras.values():
                stack.enter_context(extra.added_to_sb3(following.added_to if following else None))
            sb3s_train(*arguments)

    def _follow_extras(self) -> None:
        extras = self._find_extras()
        if extras != self._extras:
            self._extras = extras
            if self.backend:
                self.rebuild()

    def _find_extras(self) -> dict[str, ExtraLoss]:
        methods = self.loss_methods if self.calls_loss_methods else ()
        used = [method for method in methods if method.is_used_by(self.model)]
        extras = {}
        for method in used:
            extra = self._extras.get(method.name)
            if extra is None or extra.function != getattr(self.model, method.name):
                extra = ExtraLoss(self.model, method)
            extras[method.name] = extra
        return extras

    def _further_networks(self) -> Iterable[nn.Module]:
        return modules_of(self.model).values() if self._records_extras else ()

    def _build(self) -> None:
        can_record = self.is_flat and self.jit.backend.records and self.records_update
        is_wanted = bool(self._extras) and can_record and self._may_record_extras
        if is_wanted and (cause := self._why_extras_in_python()):
            self._leave_extras_to_python(cause)
        self._records_extras = is_wanted and self._may_record_extras
        super()._build()
        if self._records_extras:
            self.jit.transient = partial(distributions_held_by, self.model)

    def _why_extras_in_python(self) -> str | None:
        if not self.support.has_stock_buffer:
            return "the batches of your extra loss come from a buffer of your own"
        return why_modules_in_python(self.model, self.parts(), len(self._extras))

    def _leave_extras_to_python(self, cause: str) -> None:
        self._may_record_extras = False
        self._report(cause, LOSS_IN_PYTHON)

    def _has_users_code(self) -> bool:
        return self._records_extras or super()._has_users_code()

    def _term_for(self, stepping: Optimizer) -> InlineTerm | None:
        """Return the extra loss that a program is to add to an optimiser's, if there is one."""
        methods = (each for each in self.loss_methods if each.name in self._extras)
        found = [each for each in methods if attrgetter(each.optimizer)(self.model) is stepping]
        if not found or not (self._records_extras or self._has_inline_extras):
            return None
        original = training_optimizer(self.model)
        optimizer = None
        if self._records_extras:
            trainer = same_objects(lambda: [optimizer_of(self.model)])
            self._updating.require(trainer, "the optimiser of the extra modules was replaced")
        if self._records_extras and original:
            optimizer = FlatOptimizer(original, self.model.policy, self.jit)
            optimizer.keeps_graph = True
            optimizer.may_be_idle = True
            self._optimizers.append(optimizer)
            guard_gradients(self._updating, Parts([nn.Module()], [original], self.parts().buffer))
        extra = self._extras[found[0].name]
        self.jit.state.append(extra.values)
        parts = extra, lambda: self._for_extra_loss(self._batch), self.jit
        return InlineTerm(*parts, self._records_extras, optimizer, self._may_drop_a_step)

    def _may_drop_a_step(self) -> bool:
        """Say whether a gradient that has been computed may not be applied."""
        return False

    def _optimizer_for(self, original: Optimizer) -> AnyOptimizer:
        optimizer: AnyOptimizer
        if self.is_flat:
            optimizer = FlatOptimizer(original, self.model.policy, self.jit)
            optimizer.keeps_graph = self._calls_extras
            self._optimizers.append(optimizer)
        else:
            optimizer = TorchOptimizer(original, self.model.policy, self.jit)
        optimizer.term = self._term_for(original)
        return optimizer

    def _update_program(
        self, function: Callable[..., Tensor], columns: int, **options: Any
    ) -> Program:
        """Make a program of a function of the hyperparameters and a batch's first `columns`."""

        def update(hyper: object, *batch: Tree) -> Tensor:
            self._batch = batch
            return function(hyper, *batch[:columns])

        roots = [self.model] if self._records_extras else []
        return self.jit.program(update, self._updating, takes_hyper=True, roots=roots, **options)

    def _prepare_gradient_step(self, step: GradientStep) -> None:
        """Make the programs of an algorithm that minimises one loss."""
        program = partial(self._update_program, columns=len(step.columns))
        self._gradient_step = step
        self._differentiate = program(
            step.differentiate, must_repeat=self._calls_extras, is_optional=self._records_extras
        )
        self._apply = program(step.apply, runs_networks=False)
        self._minimise = program(step.minimise, is_optional=self._records_extras)

    def _begin_training(self) -> None:
        if not self.is_flat:
            self.set_mode(training=True)
        self._ask_schedules()
        if self._extras:
            follow_rate(self.model, self.parts().optimizers[0])
        if self.reach.anywhere and has_own_schedule(self.model):
            self.check(updating=True)
        self.jit.hyperparameters.refresh(self._read_hyper())

    def _ask_schedules(self) -> None:
        optimizers = list(self._parts.optimizers)
        self.model._update_learning_rate(optimizers if len(optimizers) > 1 else optimizers[0])

    def _after_users_code(self) -> None:
        """Within an update, follow whatever that code has changed."""
        self.check(updating=True)
        self.jit.hyperparameters.refresh(self._read_hyper())

    def _learn_from(self, batch: Sequence[Tree]) -> Tree:
        """Take one gradient step, and return its metrics."""
        if self._calls_extras:
            metrics = self._differentiate(*batch)
            self._apply_with_extra(batch)
            return metrics
        try:
            return self._minimise(*batch)
        except NotRecordable as refusal:
            self._go_on_without_term(refusal)
            return self._learn_from(batch)

    def _gradient_on(self, batch: Sequence[Tree]) -> Tree:
        """Compute the gradient on a batch, and return its metrics."""
        try:
            return self._differentiate(*batch)
        except NotRecordable as refusal:
            self._go_on_without_term(refusal)
            return self._differentiate(*batch)

    def _go_on_without_term(self, refusal: NotRecordable) -> None:
        self._leave_extras_to_python(str(refusal))
        self.rebuild()

    def _apply_with_extra(self, batch: Sequence[Tree]) -> None:
        """Apply the gradient of a batch, together with that of the model's `extra_loss`."""
        hyper = self.jit.hyperparameters.values
        samples = self._for_extra_loss(batch)
        self.jit.show_side_effects(lambda: self._evaluate_again(batch))
        extra = self._extras["extra_loss"]
        term = extra.begin(samples)
        builds = self.builds
        self.check(updating=True)
        if self.builds != builds:  # the gradient went with the optimiser that it was in
            self.jit.hyperparameters.refresh(hyper)
            self._differentiate(*batch)
        self.jit.hyperparameters.refresh(self._read_hyper())
        self._gradient_step.apply(self.jit.hyperparameters.values, term)
        extra.finish()
        self._show()  # the next call may read the gradients

    def _as_samples(self, batch: Sequence[Tree]) -> object:
        """Return the latest batch in the form that the buffer's own methods give it."""
        raise NotImplementedError

    def _for_extra_loss(self, batch: Sequence[Tree]) -> object:
        if self.next_observations is None:
            return self._as_samples(batch)
        following = tree_map(lambda part: as_tensor(part).to(self.model.device), batch[-1])
        return with_next_observations(self._as_samples(batch[:-1]), following)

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
