"""Record the operations of one call of a tensor function, gradients included.

On small networks nearly all of torch's time goes on Python, autograd and dispatch. A tape pays that
once. Like a CUDA graph, it is then replayed on the same memory, so the function must take the same
path on every call and never read a tensor's value into Python.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


@dataclass(frozen=True)
class Operation:
    """One recorded call of a torch operator, with the tensors that it read and wrote."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any

    @property
    def name(self) -> str:
        """The operator's name, which is the same whether or not it works in place."""
        return str(self.op.overloadpacket.__name__.removesuffix("_"))

    def inputs(self) -> list[Tensor]:
        """List the tensors among its arguments."""
        return tensors_in((self.args, self.kwargs))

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
