"""Judge a watched run of the user's code by what it left behind."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.distributions import Distribution, Transform

from .guards import Attribute
from .rng import RngState, host_has_drawn
from .tape import NotRecordable, Operation, address
from .watching import Watch


def check_effects(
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


def check_places(watch: Watch, places: Sequence[Attribute]) -> None:
    """Refuse code that may notice whether an earlier call has set an attribute."""
    for owner, name in places:
        if name in watch.looked_up or (name in watch.reads.names and hasattr(type(owner), name)):
            raise NotRecordable(
                f"{_named(watch)} may read {type(owner).__name__}.{name} from an earlier call. "
                "Set it before any use"
            )


def makes_distributions(watch: Watch, transient: Sequence[object]) -> bool:
    """Say whether the code has distributions of its own, which may be given anything."""
    is_own = any(owner is each for owner in watch.owners for each in transient)
    return is_own or any(issubclass(kind, Distribution) for kind in watch.reads.classes.values())


def read_by_libraries(watch: Watch) -> list[object]:
    """List the objects that the code has reached, and whose attributes torch's code reads."""
    kinds = nn.Module, Distribution, Transform
    return [thing for thing in watch.reads.objects.values() if isinstance(thing, kinds)]


def _named(watch: Watch) -> str:
    return " or ".join(list(watch.functions.values())[:3])
