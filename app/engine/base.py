"""The base class of the fast algorithms.

Before it acts or updates, a fast algorithm checks that the model is still as the engine assumes.
If it is not, the engine adopts the change, or steps down to slower code and says so.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, SupportsFloat

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.type_aliases import MaybeCallback
from torch import Tensor, nn
from torch.optim import Optimizer

from ..devices.device_plan import ADOPTED, EngineChange
from .guards import (
    Guard,
    Guards,
    Parts,
    compile_obstacle,
    engine_obstacle,
    first_broken,
    flat_obstacle,
    replaced_methods,
)
from .optimizer import (
    OPTIMIZERS,
    AnyOptimizer,
    FlatOptimizer,
    Stack,
    TorchOptimizer,
    pack,
    parameters_of,
)
from .program import Backend, Runner

log = logging.getLogger(__name__)

# With no callback and no module of the user's, no code of theirs is handed the model while it
# learns. The guards are then only a safety net, and this many updates may pass between checks.
_MOST_UNCHECKED = 15


class FastAlgorithm(BaseAlgorithm):
    """A mixin that runs an SB3 algorithm on the fast engine.

    List it before the SB3 algorithm among a class's bases, and call `accelerate` before `learn`.
    """

    backend: Backend | None = None  # None while SB3's own code runs
    _flat = False  # whether `FlatOptimizer` takes the gradient steps, rather than torch's own
    _watched = True  # whether a user's callback may read or change the model between steps
    _unsaved = frozenset(["_watched", "_unchecked"])

    def accelerate(self, backend: Backend) -> None:
        """Switch a new model to the fast engine.

        This moves the parameters, so nothing else may refer to their memory yet.
        """
        stock = set(vars(self))
        self.backend, self._flat, self._runner = backend, True, Runner(self, backend)
        self.engine_changes: list[EngineChange] = []
        self.on_engine_change: Callable[[EngineChange], None] | None = None
        self._optimizers: list[FlatOptimizer] = []
        self._guards: Guards | None = None
        self._unchecked = 0
        self._unsaved |= {"_unsaved", *vars(self)} - stock
        for module in self.policy.modules():
            if type(module) is NatureCNN and self.device.type == "cpu":
                module.register_forward_pre_hook(_channels_last)
        self.repack()

    def repack(self) -> None:
        """Pack the networks and their optimisers' state into flat vectors, as a resume needs."""
        self._step_down_if_needed()
        if self._flat:
            for tensors in self._vectors():
                pack(tensors)
            order = [tensor for tensors in self._vectors() for tensor in tensors]
            for optimizer in self.parts().optimizers:
                states = [state for p in order if (state := optimizer.state.get(p))]
                for name in OPTIMIZERS[type(optimizer)].moments if states else ():
                    pack(state[name] for state in states)
        self._build()

    def step_down(self, backend: Backend | None, cause: str) -> None:
        """Go on with a slower back end, or with SB3's own code if it is None."""
        if backend == self.backend:
            return
        self.backend = backend
        self._runner.backend = backend or Backend()
        self._runner.drop_recordings()
        if backend is None:
            self._flat, self._guards = False, None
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
        return name in self._unsaved or any(value is part for part in parts)

    def _prepare(self) -> None:
        """Make the optimisers and programs. Attributes that are set here are not saved."""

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
        if cause := engine_obstacle(self, parts):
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
            before = set(vars(self))
            self._runner.allows_dry_runs = self._flat
            self._stock_buffer = not replaced_methods(self.parts().buffer)
            self._prepare()
            self._renew_guards()
            self._unsaved |= set(vars(self)) - before

    def _renew_guards(self) -> None:
        compiles = self._runner.backend.name == "compile"
        self._guards = Guards(self, self._optimizers if self._flat else None, compiles)
        holds = self._runner.hyperparameters.unchanged
        self._guards.updating.append(Guard("a hyperparameter's kind or value was changed", holds))
        self._states = sum(len(each.original.state) for each in self._optimizers)

    def _check(self, *, updating: bool) -> bool:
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
        if any((c.cause, c.outcome) == (cause, outcome) for c in self.engine_changes):
            return
        self.engine_changes.append(change := EngineChange(self.num_timesteps, cause, outcome))
        log.log(logging.INFO if outcome == ADOPTED else logging.WARNING, "%s", change)
        if self.on_engine_change:
            self.on_engine_change(change)

    def _init_callback(self, callback: MaybeCallback, progress_bar: bool = False) -> BaseCallback:
        callback = super()._init_callback(callback, progress_bar)
        self._watched = getattr(callback, "reads_locals", True)
        self._unchecked = _MOST_UNCHECKED
        if self._check(updating=True):
            # The guards watch only some methods of the classes. The full check looks at all.
            flat = self._flat
            self._step_down_if_needed()
            if self._flat != flat:
                self._build()
        return callback

    def _begin_training(self) -> None:
        if not self._flat:  # the modules that allow flat steps act alike in both modes
            self.policy.set_training_mode(True)
        optimizers = list(self.parts().optimizers)
        self._update_learning_rate(optimizers if len(optimizers) > 1 else optimizers[0])
        self._runner.hyperparameters.refresh()

    def _expose_gradients(self) -> None:
        if self._watched:
            for optimizer in sorted(self._optimizers, key=lambda each: each.stepped_at):
                if optimizer.stepped_at:
                    optimizer.expose_gradients()

    def _end_training(self, **metrics: SupportsFloat) -> None:
        self._expose_gradients()
        if self._states != sum(len(each.original.state) for each in self._optimizers):
            self._renew_guards()  # a first step has given the optimiser its state
        for name, value in metrics.items():
            self.logger.record(f"train/{name}", value)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def __getstate__(self) -> dict[str, Any]:
        """Leave the engine out: it is bound to this model's memory, so a copy uses SB3's code."""
        return {name: value for name, value in vars(self).items() if name not in self._unsaved}

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), *self._unsaved]


def _channels_last(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """Lay images out with the channels last, where the CPU's convolutions are a third faster."""
    return inputs[0].contiguous(memory_format=torch.channels_last)
