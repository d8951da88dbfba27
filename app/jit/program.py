"""Run functions of tensors eagerly, from a tape, compiled or as CUDA graphs."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from ..errors import BerthError, describe
from ..trees import Tree
from . import tape
from .cuda_graph import GraphFamily, fresh_leaves
from .errors import CheckFailed, NotRecordable
from .guards import Guards, Place
from .hyperparameters import Hyperparameters
from .lowering import replayer
from .rewriting import rewritten
from .rng import get_rng_state, set_rng_state, torch_has_drawn
from .side_effects import Attributes, SideEffects, differentiable
from .tracing import tracing
from .transfer import Call, as_tensor, flatten, make_slots, nest, tensor_copy

F = TypeVar("F", bound=Callable[..., object])
T = TypeVar("T")
Effect = Callable[[], None]

# Recording pays only if replays follow, so after the free ones each needs this many replays.
_FREE_RECORDINGS = 40
_REPLAYS_PER_RECORDING = 100
# A recording takes as long as some hundreds of replays, so this is under 1% of the time.
REPLAYS_BETWEEN_AUDITS = 200_000
_MOST_SIGNATURES = 16  # that one program keeps
_BAD_PROBABILITIES = "probability tensor contains"  # what `torch.multinomial` says of a NaN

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


@dataclass(frozen=True)
class Recording:
    """What a replay does not do itself: the attributes that its function sets."""

    side_effects: SideEffects
    copy_tensors: Callable[[], list[Tensor]]  # those that they hold, as of the latest replay


@dataclass(eq=False)
class Program:
    """A tensor function that is called with arrays, and prepared once for each set of shapes.

    `function` takes tensors and dicts of them, and returns one tensor. It may change no tensor
    that outlives the call but its `Jit`'s state. Distributions do not validate their arguments in
    it, since that would wait for a GPU: it calls `check_not_nan`, and if that fails it runs again
    as plain Python.
    """

    jit: "Jit"
    function: Callable[..., Tensor]
    guards: Guards  # which gain what its recordings depend on
    takes_hyper: bool = False  # whether the hyperparameters come before its inputs
    must_repeat: bool = False  # whether calling it again must give the same, and change nothing
    input_attributes: Sequence[Place] = ()  # tensors that are replaced often, and that it reads
    calls: dict[tuple[object, ...], Call] = field(default_factory=dict)

    def __call__(self, *inputs: Tree) -> Tree:
        if self.input_attributes:
            inputs = (*inputs, *(getattr(*place).detach() for place in self.input_attributes))
        flat = flatten(inputs) if inputs and isinstance(inputs[0], dict) else inputs
        key = self.takes_hyper and self.jit.hyperparameters.key
        if len(flat) == 1:  # as at every step, where this is a microsecond quicker
            signature: tuple[object, ...] = (key, flat[0].shape, flat[0].dtype)
        else:
            signature = (key, *map(_shape_and_dtype, flat))
        call = self.calls.get(signature)
        if call is None:
            if len(self.calls) == _MOST_SIGNATURES:
                self.jit.drop_recordings()  # one program's graphs cannot be freed alone
            call = self.calls[signature] = self.jit.prepare(self, inputs)
        try:
            return call(flat)
        except (CheckFailed, RuntimeError) as error:
            return self.jit.with_validation(partial(self._as_python, inputs), error)

    def run(self, hyper: object, inputs: Sequence[Tree]) -> Tensor:
        """Call the function itself, on tensors."""
        if not self.input_attributes:
            return self.function(hyper, *inputs) if self.takes_hyper else self.function(*inputs)
        count = len(inputs) - len(self.input_attributes)
        with _holding(self.input_attributes, inputs[count:]):
            return self.function(*[hyper][: self.takes_hyper], *inputs[:count])

    def _as_python(self, inputs: Sequence[Tree]) -> Tensor:
        tensors = [as_tensor(value).to(self.jit.device, copy=True) for value in flatten(inputs)]
        return self.run(self.jit.hyperparameters.values, nest(tensors, inputs))


class Jit:
    """Runs the functions of some networks on a back end."""

    def __init__(self, device: torch.device, on_failure: Callable[[str], None]) -> None:
        """`on_failure` is told why a function is not recorded, and must choose `Backend()`."""
        self.device = device
        self.backend = Backend()
        self.recordings = 0
        self.replays = 0
        self.hyperparameters = Hyperparameters(device)
        self.networks: Sequence[nn.Module] = ()
        self.state: list[Tensor] = []  # every tensor that a program may change
        self.knows_networks = True  # False if they hold code of the user's, which may do anything
        self.validates = False  # whether distributions check their arguments
        self.latest: Recording | None = None  # the last one replayed that sets attributes
        self._on_failure = on_failure
        self._programs: list[Program] = []
        self._trained: list[Tensor] = []
        self._graphs: GraphFamily | None = None
        self._effects: list[Effect] | None = None  # collected during a dry run or a recording
        self._leaves: Mapping[int, Tensor] = {}
        self._compiles = True

    def reset(self, networks: Sequence[nn.Module]) -> None:
        """Drop every program, since what they were built on has changed."""
        self.drop_recordings()
        self._programs = []
        self.networks = networks
        self.state = [
            t for network in networks for t in (*network.parameters(), *network.buffers())
        ]
        self._trained = list(dict.fromkeys(each for each in self.state if each.requires_grad))
        self.hyperparameters = Hyperparameters(self.device, self.hyperparameters.values)

    def drop_recordings(self) -> None:
        """Make every program prepare itself again at its next call."""
        self._graphs = None
        self.latest = None
        for program in self._programs:
            program.calls.clear()

    def program(
        self,
        function: Callable[..., Tensor],
        guards: Guards,
        *,
        takes_hyper: bool = False,
        must_repeat: bool = False,
        input_attributes: Sequence[Place] = (),
    ) -> Program:
        """Wrap a tensor function as a `Program` that runs on this back end."""
        program = Program(self, function, guards, takes_hyper, must_repeat, input_attributes)
        self._programs.append(program)
        return program

    def compiled(self, function: F) -> F:
        """Compile a function that writes no tensor, and its gradient, if the back end compiles."""
        if self.backend.name != "compile":
            return function
        # torch's own random numbers, so that a compiled run draws what an eager one would.
        compiled = torch.compile(function, dynamic=False, options={"fallback_random": True})

        def either(*arguments: Tree) -> object:
            wanted = self._compiles and self.backend.name == "compile"
            return (compiled if wanted else function)(*arguments)

        return either  # type: ignore[return-value]

    def show_side_effects(self, call_again: Callable[[], object] | None = None) -> None:
        """Set the attributes that the latest replay's function would have.

        With `call_again`, which sets them too, their tensors have gradients.
        """
        recording = self.latest
        if recording is None:
            return
        tensors: Sequence[Tensor] = recording.copy_tensors()
        if call_again is None:
            self.latest = None
        else:
            places = recording.side_effects.places
            again = partial(_tensors_set_by, call_again, places)
            tensors = differentiable(tensors, again, self._trained)
        recording.side_effects.repeat(tensors)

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

    def prepare(self, program: Program, inputs: Sequence[Tree]) -> Call:
        """Return a call that runs the program on inputs with the shapes and dtypes of these."""
        slots, fill = make_slots(flatten(inputs), self.device)
        hyper = None
        try:
            if self.backend != Backend() and program.takes_hyper:
                hyper = self.hyperparameters.as_tensors()
            if self.backend.records:
                return self._recorded(
                    program, partial(program.run, hyper, nest(slots, inputs)), fill
                )
        except Exception as error:
            cause = describe(error).strip().splitlines()[0]
            self._on_failure(
                str(error) if type(error) is NotRecordable else f"recording met {cause}"
            )
        return self._eager(
            program, inputs, slots, fill, hyper if self.backend != Backend() else None
        )

    def _eager(
        self,
        program: Program,
        like: Sequence[Tree],
        slots: list[Tensor],
        fill: Call,
        hyper: object,
    ) -> Call:
        like = [dict.fromkeys(value) if isinstance(value, dict) else None for value in like]
        on_cpu = self.device.type == "cpu"
        # Convolutions on the CPU are a third faster so, but a user's module may not expect it.
        copy = _channels_last_copy if self.knows_networks else tensor_copy

        def call(inputs: Sequence[Tree]) -> Tensor:
            # Copies that a user's module may keep. They are in torch's own memory, since a
            # product's last bits can depend on how it is aligned.
            if on_cpu:
                tensors = list(map(copy, inputs))
            else:
                fill(inputs)
                tensors = [slot.clone() for slot in slots]
            with self.skipping_validation():
                return program.run(hyper or self.hyperparameters.values, nest(tensors, like))

        return call

    @contextlib.contextmanager
    def skipping_validation(self) -> Iterator[None]:
        """Keep distributions from checking their arguments in the block, unless it `validates`."""
        before = Distribution._validate_args
        Distribution.set_default_validate_args(before and self.validates)
        try:
            yield
        finally:
            Distribution.set_default_validate_args(before)

    def with_validation(self, call: Callable[[], T], error: Exception) -> T:
        """Answer an error of a call without validation: call again, so that torch raises its own.

        Any other error is raised as it is.
        """
        is_checks = isinstance(error, CheckFailed) or _BAD_PROBABILITIES in str(error)
        if not is_checks and self.backend.name != "tape":
            raise error
        self.latest = None
        tape.state.checks = False
        try:
            return call()
        except Exception as real:
            raise real from None
        finally:
            tape.state.checks = True

    def _recorded(self, program: Program, call: Callable[[], Tensor], fill: Call) -> Call:
        self.recordings += 1
        if self.recordings > _FREE_RECORDINGS + self.replays // _REPLAYS_PER_RECORDING:
            raise NotRecordable("the model changes too often for a recording to pay")
        places = self._dry_run(program, call)
        effects: list[Effect] = []

        def once() -> tuple[Tensor, SideEffects]:
            if self._effects is effects:  # a capture calls it several times
                effects.clear()
            for owner, name in places:  # so that reading what an earlier call left there fails
                vars(owner).pop(name, None)
            return call().detach(), SideEffects(places)

        replay: Callable[[], Tree]
        with self._rolled_back(effects):
            if self.backend.name == "tape":
                replay, recording = self._taped(once)
            else:
                replay, recording = self._captured(once)

        def replay_on(inputs: Sequence[Tree]) -> Tree:
            fill(inputs)
            result = replay()
            self.replays += 1
            if places:
                self.latest = recording
            for effect in effects:
                effect()
            return result

        return replay_on

    def _dry_run(self, program: Program, call: Callable[[], Tensor]) -> list[Place]:
        """Call the function to find its guards. Return the attributes that it sets."""
        buffers = [buffer for network in self.networks for buffer in network.buffers()]
        self._compiles = False
        try:
            with self._rolled_back([]) as attributes:
                rng_state = get_rng_state(self.device)
                with tracing() as trace:
                    call()
                places = attributes.changed()
                if program.must_repeat and (buffers or torch_has_drawn(rng_state, self.device)):
                    raise NotRecordable("the networks draw or count, and your loss may call them")
        finally:
            self._compiles = True
        program.guards.follow(self.networks, trace, [*places, *program.input_attributes])
        return places

    def _taped(
        self, once: Callable[[], tuple[Tensor, SideEffects]]
    ) -> tuple[Callable[[], Tree], Recording]:
        operations, (result, side_effects) = tape.record(once)
        outline = [operation.outline() for operation in operations]
        kept = [tensor.detach() for tensor in side_effects.tensors]
        side_effects.tensors.clear()  # they hold autograd's graph
        run = replayer(rewritten(operations, [result, *kept]))
        with contextlib.suppress(CheckFailed):
            run()  # now, while a replay that fails can still be rolled back
        array = result.numpy()
        arrays = [tensor.numpy() for tensor in kept]
        replays = 0

        def replay() -> Tree:
            nonlocal replays
            replays += 1
            if replays % REPLAYS_BETWEEN_AUDITS == 0:
                self._audit(once, outline)
            run()
            return array.copy()

        def copy_tensors() -> list[Tensor]:
            return [*map(torch.from_numpy, map(np.ndarray.copy, arrays))]

        return replay, Recording(side_effects, copy_tensors)

    def _audit(self, once: Callable[[], object], outline: list[str]) -> None:
        """Record the function again. The guards have missed something if it now does otherwise."""
        with self._rolled_back([]):
            operations, _ = tape.record(once)
        if [operation.outline() for operation in operations] != outline:
            raise BerthError(
                "The networks no longer do what Berth recorded, and its guards did not notice. "
                "That is a fault in Berth. Train again with engine.backend=eager."
            )

    def _captured(
        self, once: Callable[[], tuple[Tensor, SideEffects]]
    ) -> tuple[Callable[[], Tree], Recording]:
        self._graphs = self._graphs or GraphFamily.take()
        with fresh_leaves(self.networks) as self._leaves:
            run, (result, side_effects) = self._graphs.capture(once)
        kept = [tensor.detach() for tensor in side_effects.tensors]
        side_effects.tensors.clear()

        def replay() -> Tensor:
            run()
            return result.clone()

        return replay, Recording(side_effects, lambda: [tensor.clone() for tensor in kept])

    @contextlib.contextmanager
    def _rolled_back(self, effects: list[Effect]) -> Iterator[Attributes]:
        """Undo what the block does to the networks, the optimisers and the RNG state.

        Recording runs the function, and training's results must not depend on when that happens.
        """
        before = [(tensor.data, tensor.detach().clone()) for tensor in self.state]
        attributes = Attributes(self.networks)
        rng_state = get_rng_state(self.device)
        self._effects = effects
        tape.state.checks = False
        try:
            with self.skipping_validation():
                yield attributes
        finally:
            tape.state.checks = True
            self._effects = None
            self._leaves = {}
            attributes.restore()
            set_rng_state(rng_state, self.device)
            for tensor, value in before:
                tensor.copy_(value)


@contextlib.contextmanager
def _holding(places: Sequence[Place], values: Sequence[object]) -> Iterator[None]:
    before = [getattr(*place) for place in places]
    try:
        for place, value in zip(places, values, strict=True):
            setattr(*place, value)
        yield
    finally:
        for place, value in zip(places, before, strict=True):
            setattr(*place, value)


def _tensors_set_by(call: Callable[[], object], places: Sequence[Place]) -> list[Tensor]:
    with _holding(places, [None] * len(places)):
        call()
        return SideEffects(places).tensors


def _channels_last_copy(value: Tree) -> Tensor:
    if value.ndim != 4:
        return tensor_copy(value)
    return as_tensor(value).detach().clone(memory_format=torch.channels_last)
