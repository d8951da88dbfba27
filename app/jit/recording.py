"""Record a program, on a tape or as a CUDA graph, and leave no trace of having run it."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from ..errors import BerthError
from . import tape
from .changes import TOO_OFTEN
from .cuda_graph import GraphFamily, fresh_leaves
from .examining import Findings, name_of
from .native.executable import Executable
from .replay import Replay, Runner, TapeRunner
from .rng import get_rng_state, set_rng_state
from .side_effects import Attributes, SideEffects, clear
from .tape import CheckFailed, NotRecordable, Unrepeatable
from .tracing import culprit_of
from .transfer import Call

if TYPE_CHECKING:
    from .program import Jit, Program

Effect = Callable[[int], None]  # it is told how many calls have been made

# Recording pays only if replays follow, so after the free ones each needs this many replays.
_FREE_RECORDINGS = 40
_REPLAYS_PER_RECORDING = 100

_validation = threading.RLock()  # torch has one switch for the process, so threads take turns


@dataclass(frozen=True)
class Recording:
    """What a replay does not do itself: the attributes that its function sets."""

    side_effects: SideEffects
    copy_tensors: Callable[[], list[Tensor]]  # those that they hold, as of the latest replay


class Stale(Exception):
    """A value that the user's code has read is no longer the recorded one."""


class Recorder:
    """Makes the recordings of one `Jit`."""

    def __init__(self, jit: "Jit") -> None:
        self.recordings = 0
        self.replays = 0
        self.latest: Recording | None = None  # the last one replayed that sets attributes
        self.effects: list[Effect] | None = None  # collected during a dry run or a recording
        self.leaves: Mapping[int, Tensor] = {}  # during a capture, by the ids of the parameters
        self._jit = jit
        self._graphs: GraphFamily | None = None

    def forget(self) -> None:
        """Let go of all that earlier recordings have left."""
        self._graphs = None
        self.latest = None

    def record(
        self, program: "Program", call: Callable[[], Tensor], inputs: Sequence[Tensor], fill: Call
    ) -> Replay:
        """Return a call that has `fill` put its `inputs` in place, and replays what `call` does."""
        self.recordings += program.runs_networks
        affordable = _FREE_RECORDINGS + self.replays // _REPLAYS_PER_RECORDING
        if program.runs_networks and self.recordings > affordable:
            raise NotRecordable(f"the model {TOO_OFTEN}")
        found = self._jit.examiner.examine(program, call, inputs)
        places = found.places
        name = name_of(program, inputs)
        effects: list[Effect] = []

        def once() -> tuple[Tensor, SideEffects]:
            if self.effects is effects:  # a capture calls it several times
                effects.clear()
            clear(places)
            return call().detach(), SideEffects(places)

        runner: Runner
        with self.rolled_back(effects, found):
            if self._jit.backend.name == "native":
                runner, recording = self._taped(once, found, inputs)
            else:
                runner, recording = self._captured(once)
        if found.guards and (change := found.guards.broken_value()):
            raise NotRecordable(f"{change} by a call of the networks")

        def check() -> None:
            if found.guards and (change := found.guards.broken_value()):
                self._jit.examiner.changes.noticed[name] = change
                raise Stale

        def finish(calls: int) -> None:
            self.replays += calls
            if places:
                self.latest = recording
            for effect in effects:
                effect(calls)

        return Replay(fill, runner, check if found.guards else None, finish)

    def _taped(
        self,
        once: Callable[[], tuple[Tensor, SideEffects]],
        found: Findings,
        inputs: Sequence[Tensor],
    ) -> tuple[TapeRunner, Recording]:
        try:
            operations, (result, side_effects) = tape.record(once)
        except Unrepeatable as refusal:  # in a library, so that its remedy is not for the user
            raise NotRecordable(
                f"{culprit_of(refusal)} {str(refusal).partition('. ')[0]}"
            ) from None
        outline = [operation.outline() for operation in operations]
        kept = [tensor.detach() for tensor in side_effects.tensors]
        side_effects.tensors.clear()  # they hold autograd's graph
        executable = Executable(operations, [result, *kept])
        with contextlib.suppress(CheckFailed):
            executable()  # now, while a replay that fails can still be rolled back
        runner = TapeRunner(executable, inputs, result, partial(self._audit, once, found, outline))
        arrays = [tensor.numpy() for tensor in kept]

        def copy_tensors() -> list[Tensor]:
            return [*map(torch.from_numpy, map(np.ndarray.copy, arrays))]

        return runner, Recording(side_effects, copy_tensors)

    def _audit(self, once: Callable[[], object], found: Findings, outline: list[str]) -> None:
        """Record the function again. The guards have missed something if it now does otherwise."""
        with self.rolled_back([], found):
            operations, _ = tape.record(once)
        if [operation.outline() for operation in operations] != outline:
            raise BerthError(
                "The networks no longer do what Berth recorded, and its guards did not notice. "
                "That is a fault in Berth. Train again with engine.backend=eager."
            )

    def _captured(self, once: Callable[[], tuple[Tensor, SideEffects]]) -> tuple[Runner, Recording]:
        self._graphs = self._graphs or GraphFamily.take()
        with fresh_leaves(self._jit.networks) as self.leaves:
            run, (result, side_effects) = self._graphs.capture(once)
        kept = [tensor.detach() for tensor in side_effects.tensors]
        side_effects.tensors.clear()

        def replay() -> Tensor:
            run()
            return result.clone()

        return replay, Recording(side_effects, lambda: [tensor.clone() for tensor in kept])

    @contextlib.contextmanager
    def rolled_back(self, effects: list[Effect], found: Findings) -> Iterator[Attributes]:
        """Undo what the block does to the networks, the optimisers and the RNG state.

        Recording runs the function, and training's results must not depend on when that happens.
        """
        state = [*self._jit.state, *found.written]
        before = [(tensor.data, tensor.detach().clone()) for tensor in state]
        attributes = Attributes([*self._jit.networks, *self._jit.transient()])
        rng_state = get_rng_state(self._jit.device)
        self.effects = effects
        tape.state.checks = False
        try:
            with validating(found.validates):
                yield attributes
        finally:
            tape.state.checks = True
            self.effects = None
            self.leaves = {}
            attributes.restore()
            set_rng_state(rng_state, self._jit.device)
            for tensor, value in before:
                tensor.copy_(value)


@contextlib.contextmanager
def validating(allowed: bool) -> Iterator[None]:
    """Keep distributions from checking their arguments in the block, unless that is `allowed`."""
    with _validation:
        before = Distribution._validate_args
        Distribution.set_default_validate_args(before and allowed)
        try:
            yield
        finally:
            Distribution.set_default_validate_args(before)
