"""Run an algorithm's tensor functions eagerly, from a tape, compiled or as CUDA graphs."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Protocol, TypeVar

import numpy as np
import torch
from stable_baselines3.common.policies import BasePolicy
from torch import Tensor

from ..errors import describe
from .cuda_graph import GraphFamily, fresh_leaves
from .hyperparameters import Hyperparameters, NotRecordable
from .lowering import replayer
from .rewriting import rewritten
from .rng import get_rng_state, set_rng_state
from .tape import record
from .transfer import Array, Call, Value, as_tensor, flatten, make_slots, nest, tensor_copy

F = TypeVar("F", bound=Callable[..., object])
Effect = Callable[[], None]

# Recording pays only if replays follow, so after the free ones each needs this many replays.
_FREE_RECORDINGS = 40
_REPLAYS_PER_RECORDING = 100
_MOST_SIGNATURES = 16  # that one program keeps

_shape_and_dtype = attrgetter("shape", "dtype")


@dataclass(frozen=True)
class Backend:
    """How tensor functions are run. The default is plain eager torch."""

    name: str = "eager"  # or "tape", "compile"
    cuda_graphs: bool = False

    @property
    def records(self) -> bool:
        """Whether a function's Python runs only once, and its operations are then replayed."""
        return self.name == "tape" or self.cuda_graphs

    def __str__(self) -> str:
        return f"{self.name} with CUDA graphs" if self.cuda_graphs else self.name


class Owner(Protocol):
    """What a `Runner` needs of the algorithm whose functions it runs."""

    device: torch.device
    policy: BasePolicy

    def written_tensors(self) -> list[Tensor]:
        """List every tensor that a program may change."""

    def is_guarded(self, name: str, value: object) -> bool:
        """Return whether the owner itself notices when this attribute changes."""

    def attributes(self) -> dict[str, object]:
        """Return every attribute that a program may read."""

    def step_down(self, backend: Backend | None, cause: str) -> None:
        """Go on with a slower back end, or with SB3's own code if it is None."""


class Runner:
    """Runs one algorithm's functions on a back end."""

    def __init__(self, owner: Owner, backend: Backend) -> None:
        self.owner, self.backend = owner, backend
        self.allows_dry_runs = True  # False where one would leave traces in a user's modules
        self.channels_last = False  # how eager programs lay images out on the CPU
        self.recordings = self.replays = 0
        self._programs: list[Program] = []
        self._effects: list[Effect] | None = None  # collected during a dry run or a recording
        self._leaves: Mapping[int, Tensor] = {}
        self._compiles = True
        self.reset()

    def reset(self) -> None:
        """Drop every program, since what they were built on has changed."""
        self.drop_recordings()
        self._programs = []
        self.hyperparameters = Hyperparameters(self.owner, self.owner.device)

    def drop_recordings(self) -> None:
        """Make every program prepare itself again at its next call."""
        self._graphs: GraphFamily | None = None
        for program in self._programs:
            program.calls.clear()

    def program(self, function: Callable[..., Tensor], *, writes_back: bool = False) -> "Program":
        """Wrap a tensor function as a `Program` that runs on this back end."""
        self._programs.append(Program(function, self, writes_back))
        return self._programs[-1]

    def compiled(self, function: F) -> F:
        """Compile a function with no side effects, and its gradient, if the back end compiles."""
        if self.backend.name != "compile":
            return function
        # torch's own random numbers, so that a compiled run draws what an eager one would.
        compiled = torch.compile(function, dynamic=False, options={"fallback_random": True})

        def either(*arguments: Value) -> object:
            wanted = self._compiles and self.backend.name == "compile"
            return (compiled if wanted else function)(*arguments)

        return either  # type: ignore[return-value]

    def on_host(self, effect: Effect) -> None:
        """Run `effect` with every call of the current function, replays included."""
        if self._effects is None:
            effect()
        else:
            self._effects.append(effect)

    def refuse_recording(self, cause: str) -> None:
        """Raise `NotRecordable` if a dry run or a recording is under way."""
        if self._effects is not None:
            raise NotRecordable(cause)

    def leaf(self, parameter: Tensor) -> Tensor:
        """Return the tensor to differentiate by: the parameter, or its stand-in in a capture."""
        return self._leaves.get(id(parameter), parameter)

    def prepare(self, program: "Program", inputs: Sequence[Value]) -> Call:
        """Return a call that runs the program on inputs with the shapes and dtypes of these."""
        function = program.function
        slots, fill = make_slots(flatten(inputs), self.owner.device)
        if self.backend != Backend():
            try:
                if self.backend.records:
                    return self._recorded(lambda: function(*nest(slots, inputs)), fill)
                self._find_hyperparameters(lambda: function(*nest(slots, inputs)))
                function = self._with_tensors(function)
            except Exception as error:
                cause = describe(error).strip().splitlines()[0]
                plain = isinstance(error, NotRecordable)
                self.owner.step_down(Backend(), str(error) if plain else f"recording met {cause}")
        copy = _channels_last_copy if self.channels_last else tensor_copy
        return _eager(function, inputs, slots, fill, copy, program.writes_back)

    def _recorded(self, call: Callable[[], Tensor], fill: Call) -> Call:
        self.recordings += 1
        if self.recordings > _FREE_RECORDINGS + self.replays // _REPLAYS_PER_RECORDING:
            raise NotRecordable("the model changes too often for a recording to pay")
        self._find_hyperparameters(call)
        effects: list[Effect] = []
        replay: Callable[[], Value]

        def once() -> Tensor:
            effects.clear()
            return call()

        with self._rolled_back(effects), self.hyperparameters.as_tensors():
            if self.backend.name == "tape":
                replay = _tape(once)
            else:
                self._graphs = self._graphs or GraphFamily.take()
                with fresh_leaves(self.owner.policy) as self._leaves:
                    replay = self._graphs.capture(once)

        def replay_on(inputs: Sequence[Value]) -> Value:
            fill(inputs)
            result = replay()
            self.replays += 1
            for effect in effects:
                effect()
            return result

        return replay_on

    def _find_hyperparameters(self, call: Callable[[], Tensor]) -> None:
        if not self.allows_dry_runs:  # so every float attribute is taken to be one
            for name, value in self.owner.attributes().items():
                if isinstance(value, float):
                    self.hyperparameters.note(name, value)
            return
        self._compiles = False
        try:
            with self._rolled_back([]), self.hyperparameters.tracking_reads(self.owner.is_guarded):
                call()
        finally:
            self._compiles = True

    def _with_tensors(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def call(*arguments: Value) -> Tensor:
            with self.hyperparameters.as_tensors():
                return function(*arguments)

        return call

    @contextlib.contextmanager
    def _rolled_back(self, effects: list[Effect]) -> Iterator[None]:
        """Undo what the block does to the weights, the optimisers and the RNG state.

        Recording runs the function, and training's results must not depend on when that happens.
        """
        before = [(tensor.data, tensor.detach().clone()) for tensor in self.owner.written_tensors()]
        rng_state, self._effects = get_rng_state(self.owner.device), effects
        try:
            yield
        finally:
            self._effects, self._leaves = None, {}
            set_rng_state(rng_state, self.owner.device)
            for tensor, value in before:
                tensor.copy_(value)


class Program:
    """A tensor function that is called with arrays, and prepared once for each set of shapes.

    `function` takes tensors and dicts of them, and returns one tensor. It may change nothing that
    outlives the call but its owner's `written_tensors`. With `writes_back`, what it does to an
    input on the CPU is also done to the array that was given.
    """

    def __init__(self, function: Callable[..., Tensor], runner: Runner, writes_back: bool) -> None:
        self.function, self._runner, self.writes_back = function, runner, writes_back
        self.calls: dict[tuple[object, ...], Call] = {}  # by the inputs' shapes and dtypes

    def __call__(self, *inputs: Value) -> Value:
        flat = flatten(inputs) if inputs and isinstance(inputs[0], dict) else inputs
        signature = (*map(_shape_and_dtype, flat),)
        call = self.calls.get(signature)
        if call is None:
            if len(self.calls) == _MOST_SIGNATURES:
                self._runner.drop_recordings()  # one program's graphs cannot be freed alone
            call = self.calls[signature] = self._runner.prepare(self, inputs)
        return call(flat)


def _tape(call: Callable[[], Tensor]) -> Callable[[], Array]:
    operations, result = record(call)
    run, array = replayer(rewritten(operations, result)), result.numpy()

    def replay() -> Array:
        run()
        return array.copy()

    return replay


def _channels_last_copy(value: Value) -> Tensor:
    if value.ndim != 4:
        return tensor_copy(value)
    return as_tensor(value).detach().clone(memory_format=torch.channels_last)


def _eager(
    function: Callable[..., Tensor],
    like: Sequence[Value],
    slots: list[Tensor],
    fill: Call,
    copy: Callable[[Value], Tensor],
    writes_back: bool,
) -> Call:
    like = [dict.fromkeys(value) if isinstance(value, dict) else None for value in like]
    on_cpu = all(slot.device.type == "cpu" for slot in slots)

    def call(inputs: Sequence[Value]) -> Tensor:
        # Copies that a user's module may keep. They are in torch's own memory, since a product's
        # last bits can depend on how it is aligned.
        if on_cpu:
            tensors = list(map(copy, inputs))
        else:
            fill(inputs)
            tensors = [slot.clone() for slot in slots]
        result = function(*nest(tensors, like))
        if on_cpu and writes_back:
            for value, tensor in zip(inputs, tensors, strict=True):
                if isinstance(value, np.ndarray):
                    value[...] = tensor.detach().numpy()
        return result

    return call
