"""Rewrite a tape so that it does less. No result changes."""

from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .tape import Operation, address, map_tensors, tensors_in

_READ_ONLY_SHAPES = ("full_like", "new_zeros", "ones_like", "zeros_like")
_COPY = torch.ops.aten._foreach_copy_.default


def rewritten(operations: Sequence[Operation], results: Sequence[Tensor]) -> list[Operation]:
    """Return operations with the same effect on `results`, and on all that outlasts a call."""
    return _without_copies(_without_constants(operations), set(map(address, results)))


def _without_constants(operations: Sequence[Operation]) -> list[Operation]:
    """Drop what gives the same values on every call. They are still there from the recording."""
    changed = {address(t) for operation in operations for t in operation.written()}
    constants: set[int] = set()
    kept = []
    for operation in operations:
        made = set(map(address, tensors_in(operation.result)))
        read = () if operation.name in _READ_ONLY_SHAPES else map(address, operation.inputs())
        is_constant = constants.issuperset(read) and not operation.draws
        if made and is_constant and made.isdisjoint(changed):
            constants |= made
        else:
            kept.append(operation)
    return kept


def _without_copies(operations: Sequence[Operation], results: set[int]) -> list[Operation]:
    """Have what is only made to be copied, as a gradient is, made where it was to go."""
    made_at = made_by(operations)
    kept = list(operations)
    uses = Counter(address(t) for operation in operations for t in operation.inputs())
    homes: dict[int, Tensor] = {}
    for index, copy in enumerate(operations):
        if copy.op is not _COPY:
            continue
        left = []
        for to, source in zip(*copy.args, strict=True):
            own = address(source)
            since = operations[made_at.get(own, index) : index]
            untouched = all(address(t) != address(to) for op in since for t in op.tensors())
            whole = source.nbytes == source.untyped_storage().nbytes() and source.is_contiguous()
            alike = (to.shape, to.dtype) == (source.shape, source.dtype) and to.is_contiguous()
            made = (t for t in tensors_in(since and since[0].result) if address(t) == own)
            whole = whole and all(each.dtype == to.dtype for each in made) and not source.is_neg()
            if since and untouched and whole and alike and uses[own] == 1 and own not in results:
                homes[own] = to
            else:
                left.append((to, source))
        kept[index] = Operation(_COPY, ([to for to, _ in left], [s for _, s in left]), {}, None)

    def moved(tensor: Tensor) -> Tensor:
        to = homes.get(address(tensor))
        return tensor if to is None else view_on(tensor, to.untyped_storage(), to.storage_offset())

    return [with_tensors(operation, moved) for operation in kept]


def made_by(operations: Sequence[Operation]) -> dict[int, int]:
    """Return the index of the operation that makes each storage, by its address."""
    return {
        address(made): index
        for index, operation in enumerate(operations)
        for made in tensors_in(operation.result)
        if address(made) not in map(address, operation.inputs())
    }


def view_on(like: Tensor, storage: torch.UntypedStorage, offset: int | torch.SymInt) -> Tensor:
    """Return a tensor like this one on another storage, as if its own began at `offset`."""
    start = offset + like.storage_offset()
    view = like.new_empty(0).set_(storage, start, like.shape, like.stride())
    if like.is_conj():
        view = view.conj()
    return torch._neg_view(view) if like.is_neg() else view


def with_tensors(operation: Operation, moved: Callable[[Tensor], Tensor]) -> Operation:
    """Return the same operation on other tensors."""
    parts = (operation.args, operation.kwargs, operation.result)
    return type(operation)(operation.op, *map_tensors(moved, parts))
