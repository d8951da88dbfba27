"""Run a program before it is recorded, to find its guards or to refuse it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import TYPE_CHECKING

from torch import Tensor, nn
from torch.distributions import Distribution, Transform

from . import tape
from .changes import Changes
from .guards import Attribute, Guards
from .leaves import leaves_of
from .rng import RngState, get_rng_state, host_has_drawn, torch_has_drawn
from .side_effects import clear
from .tape import NotRecordable, Operation, address
from .tracing import MetUsersCode, Trace, tracing
from .watching import Watch

if TYPE_CHECKING:
    from .program import Jit, Program

_MUST_REPEAT = "the networks draw or count, and your loss may call them"


@dataclass
class Findings:
    """What dry runs have shown of a function."""

    places: Sequence[Attribute] = ()  # the attributes that it sets
    written: Sequence[Tensor] = ()  # what its user's code reaches, and changes in place
    validates: bool = False  # whether that code makes distributions, which must check themselves
    guards: Guards | None = None  # on the values that it reads, which may change between any calls


class Examiner:
    """Makes the dry runs of one `Jit`."""

    def __init__(self, jit: "Jit") -> None:
        self.is_tracing = False
        self.changes = Changes()
        self.users_functions: dict[CodeType, str] = {}  # those accepted, each with its place
        self._jit = jit
        self._watch: Watch | None = None  # during a dry run of the user's code

    def check_gradients(self, loss: Tensor) -> None:
        """Refuse a loss of the user's code whose gradient a replay would not give to its owner."""
        stand_ins = self._jit.recorder.leaves
        if not (self._watch or stand_ins):
            return
        known = set(map(id, self._jit.state))
        outside = self._watch.reads.tensors.keys() - known if self._watch else stand_ins.keys()
        if any(id(leaf) in outside for leaf in leaves_of(loss)):
            raise NotRecordable(
                "the loss reaches a parameter that is not registered in a module which Berth "
                "trains. Register it, or use it under torch.no_grad()"
            )

    @contextlib.contextmanager
    def without_effects(self, cause: str | None) -> Iterator[None]:
        """Given a cause, refuse the block if it draws or changes a tensor that lasts."""
        operations = tape.state.operations or []
        first = len(operations)
        yield
        if cause and self._watch:
            lasting = set(map(address, self._watch.reads.tensors.values()))
            for operation in operations[first:]:
                if operation.draws or not lasting.isdisjoint(map(address, operation.written())):
                    raise NotRecordable(cause)

    def examine(
        self, program: "Program", call: Callable[[], Tensor], inputs: Sequence[Tensor]
    ) -> Findings:
        """Call the function to find its guards, and to refuse it if a replay would differ."""
        found = Findings()
        self.is_tracing = True
        try:
            try:
                trace = self._dry_run(program, call, found)
            except MetUsersCode:
                self._jit.has_met_users_code = True
                return self._examine_users_code(program, call, inputs)
        finally:
            self.is_tracing = False
            self._watch = None
        program.guards.follow(self._jit.networks, trace, [*found.places, *program.input_attributes])
        return found

    def _dry_run(self, program: "Program", call: Callable[[], Tensor], found: Findings) -> Trace:
        with self._jit.recorder.rolled_back([], found) as attributes:
            rng_state = get_rng_state(self._jit.device)
            with tracing(is_watched=False) as trace:
                call()
            found.places = attributes.changed()
            counts = any(True for network in self._jit.networks for _ in network.buffers())
            if program.must_repeat and (counts or torch_has_drawn(rng_state, self._jit.device)):
                raise NotRecordable(_MUST_REPEAT)
        return trace

    def _examine_users_code(
        self, program: "Program", call: Callable[[], Tensor], inputs: Sequence[Tensor]
    ) -> Findings:
        """The first run finds the attributes that it sets. The second must do without them."""
        jit = self._jit
        found = Findings()
        _, watch = self._watched_run(program, call, inputs, found)
        found.validates = jit.device.type == "cpu" and _makes_distributions(watch, jit.transient())
        trace, watch = self._watched_run(program, call, inputs, found)
        _check_places(watch, found.places)
        self.changes.note(name_of(program, inputs), watch.reads.checksum(), jit.recorder.replays)
        unguarded = [*found.places, *program.input_attributes]
        program.guards.follow([*jit.networks, *_read_by_libraries(watch)], trace, unguarded)
        found.guards = watch.reads.guard(program.guards, unguarded)
        self.users_functions.update(watch.functions)
        return found

    def _watched_run(
        self,
        program: "Program",
        call: Callable[[], Tensor],
        inputs: Sequence[Tensor],
        found: Findings,
    ) -> tuple[Trace, Watch]:
        jit = self._jit
        with self._jit.recorder.rolled_back([], found) as attributes:
            clear(found.places)
            rng_state = get_rng_state(jit.device)
            with tracing(is_watched=True) as trace:
                watch = self._watch = Watch([*jit.networks, *program.roots], jit.transient(), trace)
                with watch.watching():
                    operations, _ = tape.record(call)
            found.places = attributes.changed()
            found.written = _check_effects(watch, operations, inputs, rng_state)
            if program.must_repeat and (found.written or torch_has_drawn(rng_state, jit.device)):
                raise NotRecordable(_MUST_REPEAT)
        return trace, watch


def name_of(program: "Program", inputs: Sequence[Tensor]) -> str:
    """Name a program's recording for these inputs, as any process would."""
    return f"{program.name} {[tuple(each.shape) for each in inputs]}"


def _check_effects(
    watch: Watch,
    operations: Sequence[Operation],
    inputs: Sequence[Tensor],
    rng_state: RngState,
) -> list[Tensor]:
    """Refuse an effect that a replay would not have. List the reached tensors that are written."""
    if host_has_drawn(rng_state):
        raise NotRecordable(
            f"{_named(watch)} draws from NumPy's or Python's generator. Draw with torch"
        )
    written = {address(tensor) for operation in operations for tensor in operation.written()}
    if not written.isdisjoint(address(tensor) for tensor in inputs if tensor.numel()):
        raise NotRecordable(f"{_named(watch)} changes its input in place. Work on a clone of it")
    return [tensor for tensor in watch.reads.tensors.values() if address(tensor) in written]


def _check_places(watch: Watch, places: Sequence[Attribute]) -> None:
    """Refuse code that may notice whether an earlier call has set an attribute."""
    for owner, name in places:
        if name in watch.looked_up or (name in watch.reads.names and hasattr(type(owner), name)):
            raise NotRecordable(
                f"{_named(watch)} may read {type(owner).__name__}.{name} from an earlier call. "
                "Set it before any use"
            )


def _makes_distributions(watch: Watch, transient: Sequence[object]) -> bool:
    """Say whether the code has distributions of its own, which may be given anything."""
    is_own = any(owner is each for owner in watch.owners for each in transient)
    return is_own or any(issubclass(kind, Distribution) for kind in watch.reads.classes.values())


def _read_by_libraries(watch: Watch) -> list[object]:
    """List the objects that the code has reached, and whose attributes torch's code reads."""
    kinds = nn.Module, Distribution, Transform
    return [thing for thing in watch.reads.objects.values() if isinstance(thing, kinds)]


def _named(watch: Watch) -> str:
    return " or ".join(list(watch.functions.values())[:3])
