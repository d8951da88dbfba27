"""Keep an engine's programs true to its model.

Before it acts or updates, an engine checks that the model is still as it assumes. If it is not, the
engine records again, or falls back to slower code and says so.
"""

import contextlib
import copy
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any, ClassVar

import torch
from stable_baselines3.common.callbacks import BaseCallback
from torch import nn

from ..devices.device_plan import ADOPTED, EngineChange
from ..jit.guards import Guards, same_objects
from ..jit.optimizer import FlatOptimizer, kind_of, parameters_of
from ..jit.program import Backend, Jit, Program
from ..jit.vectors import are_only_views, pack
from ..ranks.group import Ranks
from .modes import TrainingModes
from .pooling import batch_norms_of, cannot_pool
from .reach import Reach
from .support import (
    Parts,
    StandIns,
    Support,
    distributions_of,
    guard_gradients,
    guard_networks,
    guard_update,
)
from .threads import fitting_threads

log = logging.getLogger(__name__)

# Where no code of the user's can reach the model while it learns, the guards are only a safety net,
# and this many updates may pass between checks.
_MOST_UNCHECKED = 15


class GuardedEngine:
    """The half of an `Engine` that inspects the model, builds for it, and falls back."""

    stand_ins: ClassVar[StandIns]
    why_always_eager: ClassVar[str | None] = None  # if its update is never recorded or compiled
    records_update: ClassVar[bool] = True  # or else only its acting
    support: Support  # as of the latest inspection, which there has been if it has a back end
    act: Program
    _parts: Parts  # as of the latest build

    def __init__(self, model: Any) -> None:
        self.model = model
        self.started = False
        self.n_ranks = 1
        self.backend: Backend | None = None  # None while SB3's own code runs
        self.is_flat = False  # whether `FlatOptimizer` takes the gradient steps, or torch's own
        self.reach = Reach()
        self.changes: list[EngineChange] = []
        self.on_change: Callable[[EngineChange], None] | None = None
        self.jit = Jit(model.device, self._on_refusal, self.rebuild)
        # There a program notices a NaN itself. On a GPU that would wait for the device.
        self.is_on_cpu = model.device.type == "cpu"
        self._is_learning = False
        self._is_updating = False
        self._optimizers: list[FlatOptimizer] = []
        self._acting = Guards()
        self._updating = Guards()
        self._structure = Guards()  # the networks' modules, parameters and hooks
        self._modes: TrainingModes | None = None
        self._unchecked = 0
        self.builds = 0

    def __reduce__(self) -> tuple[object, ...]:
        return type(None), ()  # it is bound to this model's memory, so a copy makes its own

    def parts(self) -> Parts:
        """Return the networks, optimisers and buffer that the engine works on."""
        raise NotImplementedError

    def inspect(self) -> Support:
        """Inspect the model. It raises `AttributeError` if that is not built as SB3's are."""
        return Support.of(self.model, self.parts(), self.stand_ins)

    def pack(self) -> None:
        """Move the networks and their optimisers' state into flat vectors, if they allow it.

        Nothing else may refer to their memory yet.
        """
        with contextlib.suppress(AttributeError):  # `start` will say what the policy lacks
            support = self.inspect()
            if support.why_not_flat:
                return
            parts = self.parts()
            weights = (each for network in parts.networks for each in network.parameters())
            if support.users_code and not are_only_views(weights):
                return  # that code has kept a view of one
            for target in parts.targets:
                pack(target.parameters())
            for optimizer in parts.optimizers:
                parameters = parameters_of(optimizer)
                pack(parameters)
                states = [optimizer.state[p] for p in parameters if optimizer.state.get(p)]
                kind = kind_of(optimizer)
                for name in kind.moments if kind and states else ():
                    pack(state[name] for state in states)

    def join(self, ranks: Ranks) -> None:
        """Pool each update with those of the other ranks. Call it before `start`."""
        self.jit.ranks = ranks
        self.n_ranks = ranks.count

    def start(self, backend: Backend | None) -> None:
        """Take over on `backend`, or on the fastest one below it that the model allows."""
        self.started = True
        self.backend = backend
        self.jit.backend = backend or Backend()
        self.is_flat = backend is not None
        self.rebuild()

    def state_dict(self) -> dict[str, Any]:
        """Return what decides how it computes from here on, and so the last bits of its results."""
        return {
            "backend": self.backend and asdict(self.backend),
            "is_flat": self.is_flat,
            "causes": {change.outcome: change.cause for change in self.changes},
            "replays": self.jit.recorder.replays,
            "changes": copy.deepcopy(vars(self.jit.examiner.changes)),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Fall back as far as an engine that started alike had, when it was saved."""
        self.jit.recorder.replays = state["replays"]
        vars(self.jit.examiner.changes).update(copy.deepcopy(state["changes"]))
        backend = state["backend"] and Backend(**state["backend"])
        cause = state["causes"].get(backend.name if backend else "sb3")
        if self.backend and cause:
            self.fall_back(backend, cause)
        self.is_flat = self.is_flat and state["is_flat"]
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
            with fitting_threads(self.model):
                yield
        finally:
            was_shown = self.reach.anywhere
            self.reach = Reach()
            self._is_learning = False
            if not was_shown:
                self._show()

    def expect(self, callback: BaseCallback) -> None:
        """Get ready to learn under a callback."""
        self.reach = Reach.of(self.model, callback) if self._is_learning else Reach()
        if self.backend:
            # The guards watch only what has run. The full inspection looks at all.
            was_flat = self.is_flat
            self._fall_back_if_needed()
            if self.is_flat != was_flat:
                self._build()
        if self.backend:
            self._guard_names()  # the envs may be others
        # Where nothing can change the model from here on, no action is preceded by a check.
        if self.backend and (change := self._structure.broken(thoroughly=True)):
            self._record_again(change)
        self._unchecked = _MOST_UNCHECKED
        with self._modes.as_if_acting() if self._modes else contextlib.nullcontext():
            self.check(updating=False, thoroughly=True)
        self._unchecked = _MOST_UNCHECKED

    def check(self, *, updating: bool, thoroughly: bool = False) -> bool:
        """Bring the engine up to date with the model. Return False if SB3's own code must run."""
        if self.backend is None:
            return False
        if not self._is_check_due():
            self._unchecked += 1
            return True
        self._unchecked = 0
        guards = self._updating if updating else self._acting
        change = guards.broken(thoroughly=thoroughly)
        if not (change or updating or self.act.calls):  # a recording has yet to bring its guards
            change = self._structure.broken()
        if change:
            self._record_again(change)
        return self.backend is not None

    def fall_back(self, backend: Backend | None, cause: str) -> None:
        """Go on with a slower back end, or with SB3's own code if it is None."""
        if backend == self.backend:
            return
        if backend is None and self.jit.ranks:
            raise cannot_pool(cause)
        self.backend = backend
        self.jit.backend = backend or Backend()
        self.jit.drop_recordings()
        if backend is None:
            self.is_flat = False
        self._report(cause, backend.name if backend else "sb3")

    def set_mode(self, *, training: bool) -> None:
        """Do as the policy's `set_training_mode` does."""
        if self.is_flat and self._modes:
            self._modes.set(training=training, checks=self.reach.anywhere)
        else:
            self.model.policy.set_training_mode(training)

    def validate(self) -> None:
        """After a NaN, call the policy as SB3 does, so that torch raises where it would there."""
        policy = self.model.policy
        with torch.no_grad():
            policy._predict(policy.obs_to_tensor(self.model._last_obs)[0], deterministic=True)

    def _is_check_due(self) -> bool:
        """Say whether the model may have changed, or the safety net's turn has come."""
        return self.reach.anywhere or self.backend is None or self._unchecked >= _MOST_UNCHECKED

    def _read_parts(self) -> Sequence[object]:
        """List the objects in `parts`. It must be quick, since it runs before each action."""
        raise NotImplementedError

    def _prepare(self) -> None:
        """Make the optimisers and programs."""
        raise NotImplementedError

    def _further_networks(self) -> Iterable[nn.Module]:
        """List the modules, beside those of `parts`, that its programs may train."""
        return ()

    def _why_not_flat(self) -> str | None:
        if self.support.users_code and not self.records_update:
            return f"your {self.support.users_code} runs as Python, as this algorithm's update does"
        return self.support.why_not_flat

    def _has_unproven_code(self) -> bool:
        """Say whether code of the user's runs in the networks as Python, and so may do anything."""
        return self._has_users_code() and not (self.jit.backend.records and self.records_update)

    def _has_users_code(self) -> bool:
        return bool(self.support.users_code or self.jit.has_met_users_code)

    def _on_refusal(self, cause: str, program: Program) -> None:
        self.fall_back(Backend(), cause)
        if program.runs_networks and self.is_flat and self._has_unproven_code():
            self.rebuild()

    def _record_again(self, change: str) -> None:
        before = self.backend
        self.rebuild()
        if self.backend == before:
            self._report(change, ADOPTED)

    def _fall_back_if_needed(self) -> None:
        """Inspect the whole model, and fall back to the fastest back end that it allows."""
        if self.backend is None:
            return
        try:
            self.support = self.inspect()
        except AttributeError as error:
            self.fall_back(None, f"the policy is not built as SB3's are ({error})")
            return
        if self.support.why_not_engine:
            self.fall_back(None, self.support.why_not_engine)
            return
        if self.why_always_eager:
            self.fall_back(Backend(), self.why_always_eager)
        if self.jit.ranks and batch_norms_of(self.model):
            self.is_flat = False
            self.fall_back(Backend(), "the ranks pool the statistics of batch normalisation")
        if self.is_flat and (cause := self._why_not_flat()):
            self.is_flat = False
            if self.backend.records:
                name = "eager" if self.backend.name == "native" else self.backend.name
                self.fall_back(Backend(name), cause)
        if self._has_unproven_code():
            self.is_flat = False
        if self.backend.name == "compile" and self.support.why_not_compiled:
            self.fall_back(Backend(), self.support.why_not_compiled)

    def _build(self) -> None:
        """Make the optimisers, programs and guards anew, for the model as it is now."""
        self._show()
        self.builds += 1
        self._optimizers = []
        self._acting = Guards()
        self._updating = Guards()
        self._structure = Guards()
        self._modes = None
        self.jit.reset(())
        if self.backend is None and not self._is_updating:  # an update that has begun goes on
            return
        parts = self.parts()
        self._parts = parts
        self.jit.reset([*parts.networks, *self._further_networks()])
        self.jit.transient = functools.partial(distributions_of, parts)
        self.jit.knows_networks = self.is_flat and not self.support.users_code
        is_stock = self.backend and self.support.has_stock_distributions
        self.jit.validates = not is_stock or (self.is_on_cpu and self._has_users_code())
        self._prepare()
        if self.backend:
            self._add_guards(parts)

    def _add_guards(self, parts: Parts) -> None:
        for guards in (self._acting, self._updating):
            replaced = "the policy, a part of it, an optimiser or the buffer was replaced"
            guards.require(same_objects(self._read_parts), replaced)
            if self.is_flat and self._has_users_code():
                guards.require(lambda: self.jit.backend.records, "your code is no longer recorded")
        if self.is_flat or self.jit.backend.name == "compile":
            guard_networks(self._updating, parts)
            guard_networks(self._structure, parts)
            if not self.jit.backend.records:
                guard_networks(self._acting, parts)
        if self.is_flat:
            self._modes = TrainingModes(self.model.policy, self._structure)
        self._guard_names()
        guard_update(self._updating, self.model, self.stand_ins, self.support)
        if self.is_flat:
            guard_gradients(self._updating, parts)
            for optimizer in self._optimizers:
                optimizer.guard(self._updating)

    def _guard_names(self) -> None:
        for name in self.support.names_for_acting:
            self._acting.watch(name.namespace, name.name, name.owner)

    def _show(self) -> None:
        """Leave the gradients and the latest distribution where SB3 does, if anyone may look."""
        if not self.reach.anywhere:
            return
        self.jit.show_side_effects()
        for optimizer in sorted(self._optimizers, key=lambda each: each.stepped_at):
            if optimizer.stepped_at:
                optimizer.expose_gradients()

    def _report(self, cause: str, outcome: str) -> None:
        if any((c.cause, c.outcome) == (cause, outcome) for c in self.changes):
            return
        change = EngineChange(self.model.num_timesteps, cause, outcome)
        self.changes.append(change)
        log.log(logging.INFO if outcome == ADOPTED else logging.WARNING, "%s", change)
        if self.on_change:
            self.on_change(change)
