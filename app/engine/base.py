"""The base class of the fast engines, each of which collects and trains for one SB3 model.

Before it acts or updates, an engine checks that the model is still as it assumes. If it is not, the
engine adopts the change, or steps down to slower code and says so.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, SupportsFloat

import torch
from stable_baselines3.common.callbacks import BaseCallback
from torch import Tensor
from torch.optim import Optimizer

from ..devices.device_plan import ADOPTED, EngineChange
from .callbacks import calls_users_code, is_passive
from .extra_loss import ExtraLoss, Hook, warn_of_unused
from .guards import Guard, Guards, first_broken
from .obstacles import (
    Parts,
    compile_obstacle,
    engine_obstacle,
    flat_obstacle,
    own_methods,
    replaced_methods,
)
from .optimizer import (
    OPTIMIZERS,
    AnyOptimizer,
    FlatOptimizer,
    TorchOptimizer,
    parameters_of,
)
from .program import Backend, Runner
from .vectors import Stack, pack

log = logging.getLogger(__name__)

# Where no code of the user's can reach the model while it learns, the guards are only a safety net,
# and this many updates may pass between checks.
_MOST_UNCHECKED = 15


class Engine:
    """Does a model's work faster, on the model's own networks, optimisers and buffers.

    It is an object apart, so that no name in a user's subclass of the model can collide with its
    own. What it lacks is read from the model, so `self.gamma` is the model's. Write to
    `self.model`.
    """

    # The methods by which a subclass of the model may add to a loss.
    hooks: ClassVar[Sequence[Hook]] = ()

    device: torch.device
    policy: Any

    def __init__(self, model: Any) -> None:
        self.model = model
        self.started = False
        self.backend: Backend | None = None  # None while SB3's own code runs
        self.changes: list[EngineChange] = []
        self.on_change: Callable[[EngineChange], None] | None = None
        self.heeds_hooks = True
        self.in_script = False  # where envs and schedules, too, may have been given the model
        self.collector: Any = None  # collects in its place, if the envs' tensors are on its device
        self._extras: Mapping[str, ExtraLoss] = {}
        self._flat = False  # whether `FlatOptimizer` takes the gradient steps, or torch's own
        self._learning = False
        self._watched = True  # whether a user's code may read or change the model between steps
        self._reached = True  # whether it may do so from elsewhere than a callback
        self._optimizers: list[FlatOptimizer] = []
        self._guards: Guards | None = None
        self._unchecked = self._states = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)

    def __reduce__(self) -> tuple[object, ...]:
        return type(None), ()  # it is bound to this model's memory, so a copy makes its own

    def pack(self) -> None:
        """Move the networks and their optimisers' state into flat vectors, if they allow it.

        Nothing else may refer to their memory yet.
        """
        with contextlib.suppress(AttributeError):  # `start` will say what the policy lacks
            parts = self.parts()
            if engine_obstacle(self.model, parts) or flat_obstacle(parts, self.device):
                return
            for tensors in self._vectors():
                pack(tensors)
            order = [tensor for tensors in self._vectors() for tensor in tensors]
            for optimizer in parts.optimizers:
                states = [state for p in order if (state := optimizer.state.get(p))]
                for name in OPTIMIZERS[type(optimizer)].moments if states else ():
                    pack(state[name] for state in states)

    def start(self, backend: Backend | None) -> None:
        """Take over on `backend`, or on the fastest one below it that the model allows."""
        self.started, self.backend, self._flat = True, backend, backend is not None
        self._runner = Runner(self, backend or Backend())
        self._extras = self._find_extras()
        self.rebuild()

    def rebuild(self) -> None:
        """Inspect the whole model, and make everything anew for it as it is now."""
        self._step_down_if_needed()
        self._build()

    @contextlib.contextmanager
    def learning(self) -> Iterator[None]:
        """Mark a block in which the caller does not touch the model, as within `learn`."""
        self._learning = True
        try:
            yield
        finally:
            if not self._watched:
                self._watched = True
                self._expose_gradients()
            self._learning = False

    def expect(self, callback: BaseCallback) -> None:
        """Get ready to learn under a callback."""
        model = self.model
        subclassed = not type(model).__module__.startswith("berth.") or bool(own_methods(model))
        self._reached = subclassed or (self.in_script and calls_users_code(model))
        self._watched = self._reached or not self._learning or not is_passive(callback)
        self._unchecked = _MOST_UNCHECKED
        warn_of_unused(model, self.hooks)
        if self.check(updating=True):
            # The guards watch only some methods of the classes. The full check looks at all.
            flat = self._flat
            self._step_down_if_needed()
            if self._flat != flat:
                self._build()

    def update(self, sb3s_train: Callable[..., None], *arguments: int) -> None:
        """Make one update: the engine's own if it can, or else SB3's with any extra losses."""
        earlier, self._extras = self._extras, self._find_extras()
        if self.backend and earlier.keys() != self._extras.keys():
            self.rebuild()
        if self.check(updating=True):
            self._train(*arguments)
        else:
            self._train_on_sb3(sb3s_train, *arguments)
        for extra in self._extras.values():
            extra.log()

    def step_down(self, backend: Backend | None, cause: str) -> None:
        """Go on with a slower back end, or with SB3's own code if it is None."""
        if backend == self.backend:
            return
        self.backend = backend
        self._runner.backend = backend or Backend()
        self._runner.drop_recordings()
        if backend is None:
            self._flat, self._guards, self._optimizers, self._states = False, None, [], 0
        self._report(cause, backend.name if backend else "sb3")

    def parts(self) -> Parts:
        """Return the networks, optimisers and buffer that the engine depends on."""
        raise NotImplementedError

    def read_parts(self) -> Sequence[object]:
        """List the objects in `parts`. It must be quick, since it runs before each action."""
        raise NotImplementedError

    def written_tensors(self) -> list[Tensor]:
        """List every tensor that an update may change: the weights and the optimisers' state."""
        return [*self.policy.parameters(), *(t for o in self._optimizers for t in o.tensors())]

    def is_guarded(self, name: str, value: object) -> bool:
        """Return whether the guards already notice changes to this attribute of the model."""
        if isinstance(value, float | int | None):
            return False
        parts = (*self.read_parts(), *self.policy.modules())
        return name in vars(self) or any(value is part for part in parts)

    def attributes(self) -> dict[str, object]:
        """Return the model's attributes, and the engine's own."""
        return {**vars(self.model), **vars(self)}

    def _train(self, *arguments: int) -> None:
        """Do what the model's `train` does."""
        raise NotImplementedError

    def _train_on_sb3(self, sb3s_train: Callable[..., None], *arguments: int) -> None:
        with contextlib.ExitStack() as stack:
            for extra in self._extras.values():
                stack.enter_context(extra.added_to_sb3())
            sb3s_train(*arguments)

    def _prepare(self) -> None:
        """Make the optimisers and programs."""

    def _find_extras(self) -> dict[str, ExtraLoss]:
        hooks = (hook for hook in self.hooks if self.heeds_hooks and hook.is_used_by(self.model))
        return {hook.method: ExtraLoss(self.model, hook) for hook in hooks}

    def _vectors(self) -> Iterator[list[Tensor]]:
        """Yield the parameters of each flat vector, in the order in which they are stepped."""
        yield from map(parameters_of, self.parts().optimizers)

    def _optimizer_for(self, original: Optimizer, stacks: Sequence[Stack] = ()) -> AnyOptimizer:
        if not self._flat:
            return TorchOptimizer(original, self.policy)
        self._optimizers.append(FlatOptimizer(original, self._runner, stacks))
        return self._optimizers[-1]

    def _step_down_if_needed(self) -> None:
        """Inspect the whole model, and step down to the fastest back end that it allows."""
        if self.backend is None:
            return
        try:
            parts = self.parts()
        except AttributeError as error:
            self.step_down(None, f"the policy is not built as SB3's are ({error})")
            return
        if cause := engine_obstacle(self.model, parts):
            self.step_down(None, cause)
            return
        if self._flat and (cause := flat_obstacle(parts, self.device)):
            self._flat = False
            if self.backend.records:
                name = "eager" if self.backend.name == "tape" else self.backend.name
                self.step_down(Backend(name), cause)
        if self.backend.name == "compile" and (cause := compile_obstacle(parts)):
            self.step_down(Backend(), cause)

    def _build(self) -> None:
        """Make the optimisers, programs and guards anew, for the model as it is now."""
        self._runner.reset()
        self._optimizers = []
        if self.backend is not None:
            self._runner.allows_dry_runs = self._flat
            # Convolutions on the CPU are a third faster so, but a user's module may not expect it.
            self._runner.channels_last = self._flat
            self._stock_buffer = not replaced_methods(self.parts().buffer)
            self._prepare()
            self._renew_guards()

    def _renew_guards(self) -> None:
        compiles = self._runner.backend.name == "compile"
        self._guards = Guards(self, self._optimizers if self._flat else None, compiles)
        holds = self._runner.hyperparameters.unchanged
        self._guards.updating.append(Guard("a hyperparameter's kind or value was changed", holds))
        self._states = sum(len(each.original.state) for each in self._optimizers)

    def check(self, *, updating: bool) -> bool:
        """Bring the engine up to date with the model. Return False if SB3's own code must run."""
        if self.backend is None or self._guards is None:
            return False
        if self._flat and not self._watched and self._unchecked < _MOST_UNCHECKED:
            self._unchecked += 1
            return True
        self._unchecked = 0
        change, stale = first_broken(self._guards.updating if updating else self._guards.acting)
        if stale and not change and not updating:  # new guards would hide the other changes
            change, _ = first_broken(self._guards.updating)
        if change:
            before = self.backend
            self._step_down_if_needed()
            self._build()
            if self.backend == before:
                self._report(change, ADOPTED)
        elif stale:
            self._renew_guards()
        return self.backend is not None

    def _report(self, cause: str, outcome: str) -> None:
        if any((c.cause, c.outcome) == (cause, outcome) for c in self.changes):
            return
        self.changes.append(change := EngineChange(self.num_timesteps, cause, outcome))
        log.log(logging.INFO if outcome == ADOPTED else logging.WARNING, "%s", change)
        if self.on_change:
            self.on_change(change)

    def _begin_training(self) -> None:
        # The modules that allow flat steps act alike in both modes.
        if self._extras or not self._flat:
            self.policy.set_training_mode(True)
        self._set_learning_rate()
        if self._reached and self.backend and not self._hyperparameters_hold():
            self._build()  # a schedule has changed them since the check
        self._runner.hyperparameters.refresh()

    def _hyperparameters_hold(self) -> bool:
        return self._runner.hyperparameters.unchanged()

    def _set_learning_rate(self) -> None:
        optimizers = list(self.parts().optimizers)
        self.model._update_learning_rate(optimizers if len(optimizers) > 1 else optimizers[0])

    def _expose_gradients(self) -> None:
        if self._watched:
            for optimizer in sorted(self._optimizers, key=lambda each: each.stepped_at):
                if optimizer.stepped_at:
                    optimizer.expose_gradients()

    def _end_training(self, **metrics: SupportsFloat) -> None:
        self._expose_gradients()
        if self._states != sum(len(each.original.state) for each in self._optimizers):
            self._renew_guards()  # a first step has given the optimiser its state
        self.log_update(metrics)

    def log_update(self, metrics: Mapping[str, SupportsFloat]) -> None:
        """Record an update's metrics under SB3's names."""
        logger = self.model.logger
        for name, value in metrics.items():
            logger.record(f"train/{name}", value)
        logger.record("train/n_updates", self.model._n_updates, exclude="tensorboard")
