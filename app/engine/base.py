"""The base class of the fast engines, each of which collects and trains for one SB3 model.

Before it acts or updates, an engine checks that the model is still as it assumes. If it is not, the
engine records again, or falls back to slower code and says so.
"""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, SupportsFloat

import torch
from stable_baselines3.common.callbacks import BaseCallback
from torch import nn
from torch.optim import Optimizer

from ..devices.device_plan import ADOPTED, EngineChange
from ..jit.guards import Guards, Place, same_objects
from ..jit.optimizer import AnyOptimizer, FlatOptimizer, TorchOptimizer, kind_of, parameters_of
from ..jit.program import Backend, Jit, Program
from ..jit.vectors import pack
from ..learn.steps import GradientStep
from ..state.users_code import find_users_code
from .callbacks import has_own_schedule, is_passive
from .extra_loss import ExtraLoss, Hook, warn_of_unused
from .modes import TrainingModes
from .support import Parts, StandIns, Support, guard_gradients, guard_networks, guard_update

log = logging.getLogger(__name__)

# Where no code of the user's can reach the model while it learns, the guards are only a safety net,
# and this many updates may pass between checks.
_MOST_UNCHECKED = 15


class Engine:
    """Does a model's work faster, on the model's own networks, optimisers and buffers.

    It is an object apart, so that no name in a user's subclass of the model can collide with its
    own.
    """

    stand_ins: ClassVar[StandIns]
    # The methods by which a subclass of the model may add to a loss.
    hooks: ClassVar[Sequence[Hook]] = ()

    def __init__(self, model: Any) -> None:
        self.model = model
        self.started = False
        self.backend: Backend | None = None  # None while SB3's own code runs
        self.changes: list[EngineChange] = []
        self.on_change: Callable[[EngineChange], None] | None = None
        self.heeds_hooks = True
        self.collector: Any = None  # collects in its place, if the envs' tensors are on its device
        self.jit = Jit(model.device, lambda cause: self.fall_back(Backend(), cause))
        # There a program notices a NaN itself. On a GPU that would wait for the device.
        self._on_cpu = model.device.type == "cpu"
        self._extras: Mapping[str, ExtraLoss] = {}
        self._flat = False  # whether `FlatOptimizer` takes the gradient steps, or torch's own
        self._is_learning = False
        self._is_updating = False
        self._watched = True  # whether a user's code may read or change the model between steps
        self._reached = True  # whether it may do so from elsewhere than a callback
        self._optimizers: list[FlatOptimizer] = []
        self._acting = Guards()
        self._updating = Guards()
        self._structure = Guards()  # the networks' modules, parameters and hooks
        self._act: Program
        self._modes: TrainingModes | None = None
        self._unchecked = 0
        self._builds = 0

    def __reduce__(self) -> tuple[object, ...]:
        return type(None), ()  # it is bound to this model's memory, so a copy makes its own

    def parts(self) -> Parts:
        """Return the networks, optimisers and buffer that the engine works on."""
        raise NotImplementedError

    def support(self) -> Support:
        """Inspect the model. It raises `AttributeError` if that is not built as SB3's are."""
        return Support.of(self.model, self.parts(), self.stand_ins)

    def pack(self) -> None:
        """Move the networks and their optimisers' state into flat vectors, if they allow it.

        Nothing else may refer to their memory yet.
        """
        with contextlib.suppress(AttributeError):  # `start` will say what the policy lacks
            if self.support().why_not_flat:
                return
            parts = self.parts()
            for target in parts.targets:
                pack(target.parameters())
            for optimizer in parts.optimizers:
                pack(parameters := parameters_of(optimizer))
                states = [optimizer.state[p] for p in parameters if optimizer.state.get(p)]
                kind = kind_of(optimizer)
                for name in kind.moments if kind and states else ():
                    pack(state[name] for state in states)

    def start(self, backend: Backend | None) -> None:
        """Take over on `backend`, or on the fastest one below it that the model allows."""
        self.started = True
        self.backend = backend
        self.jit.backend = backend or Backend()
        self._flat = backend is not None
        self._extras = self._find_extras()
        self.rebuild()

    def rebuild(self) -> None:
        """Inspect the whole model, and make everything anew for it as it is now."""
        self._fall_back_if_needed()
        self._build()

    @contextlib.contextmanager
    def learning(self) -> Iterator[None]:
        """Mark a block in which the caller does not touch the model, as within `learn`."""
        self._is_learning = True
        try:
            yield
        finally:
            if not self._watched:
                self._watched = True
                self._show()
            self._is_learning = False

    def expect(self, callback: BaseCallback) -> None:
        """Get ready to learn under a callback."""
        model = self.model
        self._reached = find_users_code([type(model), *vars(model).values()]) is not None
        self._watched = self._reached or not self._is_learning or not is_passive(callback)
        warn_of_unused(model, self.hooks)
        if self.backend:
            # The guards watch only what has run. The full inspection looks at all.
            was_flat = self._flat
            self._fall_back_if_needed()
            if self._flat != was_flat:
                self._build()
        # Where nothing can change the model from here on, no action is preceded by a check.
        if self.backend and (change := self._structure.broken(thoroughly=True)):
            self._take_up(change)
        self._unchecked = _MOST_UNCHECKED
        with self._modes.as_if_acting() if self._modes else contextlib.nullcontext():
            self.check(updating=False, thoroughly=True)
        self._unchecked = _MOST_UNCHECKED

    def update(self, sb3s_train: Callable[..., None], *arguments: int) -> None:
        """Make one update: the engine's own if it can, or else SB3's with any extra losses."""
        earlier = self._extras
        self._extras = self._find_extras()
        if self.backend and earlier.keys() != self._extras.keys():
            self.rebuild()
        if self._flat:
            self._set_mode(training=True)  # as the update's guards expect it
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

    def check(self, *, updating: bool, thoroughly: bool = False) -> bool:
        """Bring the engine up to date with the model. Return False if SB3's own code must run."""
        if self.backend is None:
            return False
        if not self._watched and self._unchecked < _MOST_UNCHECKED:
            self._unchecked += 1
            return True
        self._unchecked = 0
        guards = self._updating if updating else self._acting
        change = guards.broken(thoroughly=thoroughly)
        if not (change or updating or self._act.calls):  # a recording has yet to bring its guards
            change = self._structure.broken()
        if change:
            self._take_up(change)
        return self.backend is not None

    def fall_back(self, backend: Backend | None, cause: str) -> None:
        """Go on with a slower back end, or with SB3's own code if it is None."""
        if backend == self.backend:
            return
        self.backend = backend
        self.jit.backend = backend or Backend()
        self.jit.drop_recordings()
        if backend is None:
            self._flat = False
        self._report(cause, backend.name if backend else "sb3")

    def log_update(self, metrics: Mapping[str, SupportsFloat]) -> None:
        """Record an update's metrics under SB3's names."""
        logger = self.model.logger
        for name, value in metrics.items():
            logger.record(f"train/{name}", value)
        logger.record("train/n_updates", self.model._n_updates, exclude="tensorboard")
        losses = (value for name, value in metrics.items() if name.endswith("loss"))
        if not self._on_cpu and any(map(math.isnan, losses)):
            self._validate()

    # What each algorithm has.

    def _read_parts(self) -> Sequence[object]:
        """List the objects in `parts`. It must be quick, since it runs before each action."""
        raise NotImplementedError

    def _read_hyper(self) -> object:
        """Return the declared hyperparameters, as the model has them now."""
        raise NotImplementedError

    def _prepare(self) -> None:
        """Make the optimisers and programs."""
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

    # Building.

    def _take_up(self, change: str) -> None:
        before = self.backend
        self.rebuild()
        if self.backend == before:
            self._report(change, ADOPTED)

    def _find_extras(self) -> dict[str, ExtraLoss]:
        hooks = (hook for hook in self.hooks if self.heeds_hooks and hook.is_used_by(self.model))
        return {hook.method: ExtraLoss(self.model, hook) for hook in hooks}

    def _fall_back_if_needed(self) -> None:
        """Inspect the whole model, and fall back to the fastest back end that it allows."""
        if self.backend is None:
            return
        try:
            self._support = support = self.support()
        except AttributeError as error:
            self.fall_back(None, f"the policy is not built as SB3's are ({error})")
            return
        if support.why_not_engine:
            self.fall_back(None, support.why_not_engine)
            return
        if self._flat and (cause := self._why_not_flat(support)):
            self._flat = False
            if self.backend.records:
                name = "eager" if self.backend.name == "tape" else self.backend.name
                self.fall_back(Backend(name), cause)
        if self.backend.name == "compile" and support.why_not_compiled:
            self.fall_back(Backend(), support.why_not_compiled)

    def _why_not_flat(self, support: Support) -> str | None:
        return support.why_not_flat

    def _build(self) -> None:
        """Make the optimisers, programs and guards anew, for the model as it is now."""
        self._show()
        self._builds += 1
        self._optimizers = []
        self._acting = Guards()
        self._updating = Guards()
        self._structure = Guards()
        self._modes = None
        self.jit.reset(())
        if self.backend is None and not self._is_updating:  # an update that has begun goes on
            return
        parts = self.parts()
        self.jit.reset(parts.networks)
        self.jit.knows_networks = self._flat
        self.jit.validates = not (self.backend and self._support.has_stock_distributions)
        self._prepare()
        if self.backend:
            self._add_guards(parts)

    def _add_guards(self, parts: Parts) -> None:
        for guards in (self._acting, self._updating):
            replaced = "the policy, a part of it, an optimiser or the buffer was replaced"
            guards.require(same_objects(self._read_parts), replaced)
        if self._flat or self.jit.backend.name == "compile":
            guard_networks(self._updating, parts)
            guard_networks(self._structure, parts)
            if not self.jit.backend.records:
                guard_networks(self._acting, parts)
        if self._flat:
            self._modes = TrainingModes(self.model.policy, self._structure)
        for name in self._support.names_for_acting:
            self._acting.watch(name.namespace, name.name, name.owner)
        guard_update(self._updating, self.model, self.stand_ins, self._support)
        if self._flat:
            guard_gradients(self._updating, parts)
            for optimizer in self._optimizers:
                optimizer.guard(self._updating)

    def _optimizer_for(self, original: Optimizer) -> AnyOptimizer:
        if not self._flat:
            return TorchOptimizer(original, self.model.policy)
        optimizer = FlatOptimizer(original, self.model.policy, self.jit)
        optimizer.keeps_graph = bool(self._extras)
        self._optimizers.append(optimizer)
        return optimizer

    def _report(self, cause: str, outcome: str) -> None:
        if any((c.cause, c.outcome) == (cause, outcome) for c in self.changes):
            return
        change = EngineChange(self.model.num_timesteps, cause, outcome)
        self.changes.append(change)
        log.log(logging.INFO if outcome == ADOPTED else logging.WARNING, "%s", change)
        if self.on_change:
            self.on_change(change)

    # An update.

    def _set_mode(self, *, training: bool) -> None:
        if self._flat and self._modes:
            self._modes.set(training=training, checks=self._watched)
        else:
            self.model.policy.set_training_mode(training)

    def _begin_training(self) -> None:
        if not self._flat:
            self._set_mode(training=True)
        self._ask_schedules()
        if self._watched and has_own_schedule(self.model):
            self.check(updating=True)
        self.jit.hyperparameters.refresh(self._read_hyper())

    def _ask_schedules(self) -> None:
        optimizers = list(self.parts().optimizers)
        self.model._update_learning_rate(optimizers if len(optimizers) > 1 else optimizers[0])

    def _after_users_code(self) -> None:
        """Within an update, take up whatever that code has changed."""
        self.check(updating=True)
        self.jit.hyperparameters.refresh(self._read_hyper())

    def _step_with_extra(self, batch: Sequence[object], samples: object) -> None:
        """Apply the gradient of a batch, together with that of the model's `extra_loss`."""
        hyper = self.jit.hyperparameters.values
        self.jit.show_side_effects(lambda: self._evaluate_again(samples))
        term = self._extras["extra_loss"](samples)
        builds = self._builds
        self.check(updating=True)
        if self._builds != builds:  # the gradient went with the optimiser that it was in
            self.jit.hyperparameters.refresh(hyper)
            self._differentiate(*batch)
        self.jit.hyperparameters.refresh(self._read_hyper())
        self._gradient_step.apply(self.jit.hyperparameters.values, term)

    def _evaluate_again(self, samples: Any) -> object:
        """Have the policy make the distribution of a batch."""
        raise NotImplementedError

    def _prepare_gradient_step(self, step: GradientStep) -> None:
        """Make the programs of an algorithm that minimises one loss."""
        program = partial(self.jit.program, guards=self._updating, takes_hyper=True)
        self._gradient_step = step
        self._differentiate = program(step.differentiate, must_repeat=bool(self._extras))
        self._apply = program(step.apply)
        self._minimise = program(step.minimise)

    def _end_training(self, **metrics: SupportsFloat) -> None:
        self._show()
        self.log_update(metrics)

    def _show(self) -> None:
        """Leave the gradients and the latest distribution where SB3 does, if anyone may look."""
        if not self._watched:
            return
        self.jit.show_side_effects()
        for optimizer in sorted(self._optimizers, key=lambda each: each.stepped_at):
            if optimizer.stepped_at:
                optimizer.expose_gradients()

    def _validate(self) -> None:
        """After a NaN, call the policy as SB3 does, so that torch raises where it would there."""
        policy = self.model.policy
        with torch.no_grad():
            policy._predict(policy.obs_to_tensor(self.model._last_obs)[0], deterministic=True)


def noise_of(owner: nn.Module) -> list[Place]:
    """List where gSDE keeps its matrices, which are drawn anew every few steps."""
    distribution = vars(owner).get("action_dist")
    names = ("exploration_mat", "exploration_matrices")
    return [(distribution, name) for name in names if hasattr(distribution, name)]
