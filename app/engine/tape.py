"""Record the operations of one call of a tensor function, gradients included.

On small networks nearly all of torch's time goes on Python, autograd and dispatch. A tape pays that
once. Like a CUDA graph, it is then replayed on the same memory, so the function must take the same
path on every call and never read a tensor's value into Python.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_WORTH_SHARING = 2**14  # bytes
# Operations that may write their result over their first argument.
_IN_PLACE = (torch.ops.aten.relu.default, torch.ops.aten.threshold_backward.default)


@dataclass(frozen=True)
class Operation:
    """One recorded call of a torch operator, with the tensors that it read and wrote."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any

    def tensors(self) -> list[Tensor]:
        """List the tensors among its arguments and results."""
        return tensors_in((self.args, self.kwargs, self.result))


def record(function: Callable[[], Tensor]) -> tuple[list[Operation], Tensor]:
    """Call `function` once, and return the operations that it ran and its result."""
    with _Recorder() as recorder:
        result = function()
    return recorder.operations, result.detach()


def address(tensor: Tensor) -> int:
    """Return the address of the tensor's storage, which all its views share."""
    return tensor.untyped_storage().data_ptr()


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operations: list[Operation] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or recording would import the compiler, which it is never under

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.aten._local_scalar_dense.default:
            if args[0].dtype == torch.int64:  # `one_hot` checks its range this way
                return op(*args)
            raise RuntimeError("A recorded function must not read a tensor's value into Python.")
        if torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        result = op(*args, **kwargs)
        # A view shares its source's memory, so a replay has nothing to do for it.
        sources = set(map(address, tensors_in(args)))
        if op._schema.is_mutable or not sources.issuperset(map(address, tensors_in(result))):
            kept = tree_map_only(Tensor, Tensor.detach, (args, kwargs, result))
            self.operations.append(Operation(op, *kept))
        return result


def tensors_in(nested: object) -> list[Tensor]:
    """List the tensors in nested tuples, lists and dicts."""
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


def share_memory(operations: Sequence[Operation], result: Tensor) -> list[Operation]:
    """Rewrite the operations so that large intermediate results reuse memory that is done with."""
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
            intermediate = own not in inputs and own != address(result)
            if not intermediate or size < _WORTH_SHARING or not made.is_floating_point():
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
