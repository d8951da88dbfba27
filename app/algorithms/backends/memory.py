"""Have a tape's large intermediate results share memory, so that a replay stays in the cache."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from app.algorithms.backends.tape import Operation, address, tensors_in

_WORTH_SHARING = 2**14  # bytes
# Operations that may write their result over their first argument.
_IN_PLACE = (torch.ops.aten.relu.default, torch.ops.aten.threshold_backward.default)


def share_memory(operations: Sequence[Operation], result: Tensor) -> list[Operation]:
    last_use = {address(t): i for i, op in enumerate(operations) for t in op.tensors()}
    last_use[address(result)] = len(operations)
    homes: dict[int, torch.UntypedStorage] = {}  # by the address that a result was recorded at
    free: defaultdict[int, list[torch.UntypedStorage]] = defaultdict(list)  # by size

    def moved(tensor: Tensor) -> Tensor:
        if (home := homes.get(address(tensor))) is None:
            return tensor
        return tensor.new_empty(0).set_(
            home, tensor.storage_offset(), tensor.shape, tensor.stride()
        )

    shared = []
    for index, operation in enumerate(operations):
        inputs = {address(t) for t in tensors_in((operation.args, operation.kwargs))}
        ending = sorted(
            (a for a in inputs & homes.keys() if last_use[a] == index), key=list(homes).index
        )
        for made in tensors_in(operation.result):
            own, size = address(made), made.untyped_storage().nbytes()
            if (
                own in inputs
                or own == address(result)
                or size < _WORTH_SHARING
                or not made.is_floating_point()
            ):
                continue
            first = operation.args[0] if operation.op in _IN_PLACE else None
            if first is not None and address(first) in ending and _layout(first) == _layout(made):
                ending.remove(address(first))
                homes[own] = homes[address(first)]
            else:
                homes[own] = free[size].pop() if free[size] else made.untyped_storage()
        parts = (operation.args, operation.kwargs, operation.result)
        shared.append(Operation(operation.op, *tree_map_only(Tensor, moved, parts)))
        for ended in ending:
            free[homes[ended].nbytes()].append(homes[ended])
    return shared


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.untyped_storage().nbytes()
