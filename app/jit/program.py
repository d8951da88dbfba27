"""Run functions of tensors eagerly, from a tape, through torch.compile or as CUDA graphs."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import BerthError, describe
from ..ranks.group import Ranks
from ..trees import Array, Tree
from . import tape
from .examining import Examiner
from .guards import Attribute, Guards
from .hyperparameters import Hyperparameters
from .recording import Effect, Recorder, Stale, validating
from .replay import Replay
from .side_effects import differentiable, holding, tensors_set_by
from .tape import CheckFailed, Exchange, NotRecordable
from .transfer import Call, as_tensor, flatten, make_slots, nest, tensor_copy
from .vectors import split_like

F = TypeVar("F", bound=Callable[..., object])
T = TypeVar("T")

_MOST_SIGNATURES = 16  # that one program keeps
_BAD_PROBABILITIES = "probability tensor contains"  # what `torch.multinomial` says of a NaN

_shape_and_dtype = attrgetter("shape", "dtype")


@dataclass(frozen=True)
class Backend:
    """How tensor functions are run. The default is plain eager torch."""

    name: str = "eager"  # or "native", "compile"
    cuda_graphs: bool = False

    @property
    def records(self) -> bool:
        """Whether a function's Python runs only once, and its operations are then replayed."""
        return self.name == "native" or self.cuda_graphs

    def __str__(self) -> str:
        return f"{self.name} with CUDA graphs" if self.cuda_graphs else self.name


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
    input_attributes: Sequence[Attribute] = ()  # tensors that are replaced often, and that it reads
    roots: Sequence[object] = ()  # other than the networks, whose methods of the user's it calls
    is_optional: bool = False  # whether to raise `NotRecordable`, and not fall back
    runs_networks: bool = True  # if not, it may go on as Python whatever they are
    shares_inputs: bool = False  # whether the user's Python gets the caller's very arrays
    name: str = ""  # the same in every build and process
    calls: dict[tuple[object, ...], Call] = field(default_factory=dict)

    def __call__(self, *inputs: Tree) -> Tree:
        if self.input_attributes:
            inputs = (*inputs, *(getattr(*place).detach() for place in self.input_attributes))
        flat = flatten(inputs) if inputs and isinstance(inputs[0], dict) else inputs
        key = self.takes_hyper and self.jit.hyperparameters.key
        if len(flat) == 1:  # as at every step, where this is a microsecond quicker
            signature: tuple[object, ...] = (key, (flat[0].shape, flat[0].dtype))
        else:
            signature = (key, *map(_shape_and_dtype, flat))
        call = self.calls.get(signature)
        if call is None:
            if len(self.calls) == _MOST_SIGNATURES:
                self.jit.drop_recordings()  # one program's graphs cannot be freed alone
            call = self.jit.prepare(self, inputs)
            if (successor := self.jit.successor_of(self)) is not self:
                return successor(*self._own(inputs))
            self.calls[signature] = call
        try:
            return call(flat)
        except Stale:
            self.jit.rebuild()
            return self.jit.successor_of(self)(*self._own(inputs))
        except (CheckFailed, RuntimeError) as error:
            return self.jit.with_validation(partial(self._as_python, inputs), error)

    def on_minibatches(self, columns: Sequence[Tree], order: Tree, size: int) -> Sequence[Array]:
        """Call it on the columns' rows in that order, `size` at a time, in one native call.

        It returns the results of as many minibatches as it could do so, which may be none. The
        rest are for ordinary calls, which also record it and answer a check that fails.
        """
        flat = flatten(columns)
        is_plain = all(type(each) is np.ndarray and each.flags.c_contiguous for each in flat)
        if self.input_attributes or not is_plain:
            return ()
        key = self.takes_hyper and self.jit.hyperparameters.key
        call = self.calls.get((key, *(((size, *each.shape[1:]), each.dtype) for each in flat)))
        try:
            return call.on_minibatches(flat, order) if isinstance(call, Replay) else ()
        except Stale:
            return ()

    def run(self, hyper: object, inputs: Sequence[Tree]) -> Tensor:
        """Call the function itself, on tensors."""
        if not self.input_attributes:
            return self.function(hyper, *inputs) if self.takes_hyper else self.function(*inputs)
        count = len(inputs) - len(self.input_attributes)
        with holding(self.input_attributes, inputs[count:]):
            return self.function(*[hyper][: self.takes_hyper], *inputs[:count])

    def _own(self, inputs: Sequence[Tree]) -> Sequence[Tree]:
        return inputs[: len(inputs) - len(self.input_attributes)]

    def _as_python(self, inputs: Sequence[Tree]) -> Tensor:
        tensors = [as_tensor(value).to(self.jit.device, copy=True) for value in flatten(inputs)]
        return self.run(self.jit.hyperparameters.values, nest(tensors, inputs))


class Jit:
    """Runs the functions of some networks on a back end."""

    def __init__(
        self,
        device: torch.device,
        on_failure: Callable[[str, Program], None],
        rebuild: Callable[[], None],
    ) -> None:
        """`on_failure` is told why a program is not recorded, and must choose `Backend()`.

        It may make all the programs anew, as `rebuild` does once the user's code would read other
        values. The call then goes to that program's successor.
        """
        self.rebuild = rebuild
        self.device = device
        self.backend = Backend()
        self.hyperparameters = Hyperparameters(device)
        self.networks: Sequence[nn.Module] = ()
        self.state: list[Tensor] = []  # every tensor that a program may change
        self.knows_networks = True  # False if they hold code of the user's, which may do anything
        self.has_met_users_code = False  # in a dry run
        # Lists the objects whose attributes the networks set anew in each call.
        self.transient: Callable[[], Sequence[object]] = tuple
        self.validates = False  # whether distributions check their arguments
        self.ranks: Ranks | None = None  # if other processes train the same networks
        self.examiner = Examiner(self)
        self.recorder = Recorder(self)
        self._on_failure = on_failure
        self._programs: dict[str, Program] = {}
        self._trained: list[Tensor] = []

    def reset(self, networks: Sequence[nn.Module]) -> None:
        """Drop every program, since what they were built on has changed."""
        self.drop_recordings()
        self._programs = {}
        self.networks = networks
        self.state = [t for net in networks for t in (*net.parameters(), *net.buffers())]
        self._trained = list(dict.fromkeys(each for each in self.state if each.requires_grad))
        self.hyperparameters = Hyperparameters(self.device, self.hyperparameters.values)

    def drop_recordings(self) -> None:
        """Make every program prepare itself again at its next call."""
        self.recorder.forget()
        for program in self._programs.values():
            program.calls.clear()

    def program(self, function: Callable[..., Tensor], guards: Guards, **options: Any) -> Program:
        """Wrap a tensor function as a `Program` on this back end, with those `options`."""
        inner = getattr(function, "func", function)
        stem = getattr(inner, "__name__", type(inner).__name__)
        names = (f"{stem} {number}" for number in itertools.count())
        name = next(name for name in names if name not in self._programs)
        self._programs[name] = Program(self, function, guards, name=name, **options)
        return self._programs[name]

    def successor_of(self, program: Program) -> Program:
        """Return the program that now does this one's job: itself, unless it was dropped."""
        return self._programs.get(program.name, program)

    def compiled(self, function: F) -> F:
        """Compile a function that writes no tensor, and its gradient, if the back end compiles."""
        if self.backend.name != "compile":
            return function
        # torch's own random numbers, so that a compiled run draws what an eager one would.
        compiled = torch.compile(function, dynamic=False, options={"fallback_random": True})

        def either(*arguments: Tree) -> object:
            wanted = not self.examiner.is_tracing and self.backend.name == "compile"
            return (compiled if wanted else function)(*arguments)

        return either  # type: ignore[return-value]

    def show_side_effects(self, call_again: Callable[[], object] | None = None) -> None:
        """Set the attributes that the latest replay's function would have.

        With `call_again`, which sets them too, their tensors have gradients.
        """
        recording = self.recorder.latest
        if recording is None:
            return
        tensors: Sequence[Tensor] = recording.copy_tensors()
        if call_again is None:
            self.recorder.latest = None
        else:
            places = recording.side_effects.places
            again = partial(tensors_set_by, call_again, places)
            tensors = differentiable(tensors, again, self._trained)
        recording.side_effects.repeat(tensors)

    def call_unrecorded(self, function: Callable[..., T], *inputs: Tree) -> T:
        """Call a program's function as Python, on the hyperparameters and tensors of any shapes."""
        call = partial(function, self.hyperparameters.values, *inputs)
        self.recorder.latest = None  # what the function sets is the latest
        try:
            with self.skipping_validation():
                return call()
        except CheckFailed as error:
            return self.with_validation(call, error)

    def on_host(self, effect: Effect) -> None:
        """Run `effect` with every call of the current function, replays included."""
        if self.recorder.effects is None:
            effect(1)
        else:
            self.recorder.effects.append(effect)

    def averaged(self, *tensors: Tensor) -> list[Tensor]:
        """Return each tensor's mean over the ranks, by one collective. A tape replays it."""
        assert self.ranks is not None
        vector = torch.cat([tensor.detach().flatten() for tensor in tensors])
        self._add_up(vector)
        return split_like(vector / self.ranks.count, tensors)

    def _add_up(self, vector: Tensor) -> None:
        """Each rank records when it needs to, so a dry run must not wait for the others."""
        if tape.state.operations is not None:
            tape.state.operations.append(Exchange(self._add_up, (vector.detach(),), {}, None))
        elif self.ranks and self.recorder.effects is None:
            self.ranks.add_up(vector)

    def refuse_recording(self, cause: str) -> None:
        """Raise `NotRecordable` if a dry run or a recording is under way."""
        if self.recorder.effects is not None:
            raise NotRecordable(cause)

    def leaf(self, parameter: Tensor) -> Tensor:
        """Return the tensor to differentiate by: the parameter, or its stand-in in a capture."""
        return self.recorder.leaves.get(id(parameter), parameter)

    def prepare(self, program: Program, inputs: Sequence[Tree]) -> Call:
        """Return a call that runs the program on inputs with the shapes and dtypes of these."""
        slots, fill = make_slots(flatten(inputs), self.device)
        like = [dict.fromkeys(value) if isinstance(value, dict) else None for value in inputs]
        hyper = None
        try:
            if self.backend != Backend() and program.takes_hyper:
                hyper = self.hyperparameters.as_tensors()
            if self.backend.records:
                call = partial(_run_on, program, hyper, slots, like)
                return self.recorder.record(program, call, slots, fill)
        except BerthError:
            raise
        except Exception as error:
            cause = str(error)
            if type(error) is not NotRecordable:
                cause = f"recording met {describe(error).strip().splitlines()[0]}"
            if program.is_optional:
                raise NotRecordable(cause) from None
            self._on_failure(cause, program)
        return self._eager(program, like, slots, fill, hyper if self.backend != Backend() else None)

    def _eager(
        self,
        program: Program,
        like: Sequence[Tree],
        slots: list[Tensor],
        fill: Call,
        hyper: object,
    ) -> Call:
        on_cpu = self.device.type == "cpu"
        # Convolutions on the CPU are a third faster so, but a user's module may not expect it.
        copy = _channels_last_copy if self.knows_networks else tensor_copy
        if program.shares_inputs and not self.knows_networks:
            copy = as_tensor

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

    def skipping_validation(self) -> contextlib.AbstractContextManager[None]:
        """Keep distributions from checking their arguments in the block, unless it `validates`."""
        return validating(self.validates)

    def with_validation(self, call: Callable[[], T], error: Exception) -> T:
        """Answer an error of a call without validation: call again, so that torch raises its own.

        Any other error is raised as it is.
        """
        is_checks = isinstance(error, CheckFailed) or _BAD_PROBABILITIES in str(error)
        if not is_checks and self.backend.name != "native":
            raise error
        self.recorder.latest = None
        tape.state.checks = False
        try:
            with validating(allowed=True):
                return call()
        except Exception as real:
            raise real from None
        finally:
            tape.state.checks = True


def _run_on(program: Program, hyper: object, slots: list[Tensor], like: Sequence[Tree]) -> Tensor:
    """Each run gets dicts and tensors of its own, since the user's code may alter or keep them."""
    return program.run(hyper, nest([slot.detach() for slot in slots], like))


def _channels_last_copy(value: Tree) -> Tensor:
    if value.ndim != 4:
        return tensor_copy(value)
    return as_tensor(value).detach().clone(memory_format=torch.channels_last)
