"""Record the operations of one call of a tensor function, gradients included.

On small networks nearly all of torch's time goes on Python, autograd and dispatch. A tape pays that
once. Like a CUDA graph, it is then replayed on the same memory, so the function must take the same
path on every call and never read a tensor's value into Python.
"""

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..trees import Tree

T = TypeVar("T")
NOT_NAN = "not_nan"  # the name of the operation that `check_not_nan` records

Operator = Any  # an `OpOverload`, whose schema torch does not annotate
_aten = torch.ops.aten


class NotRecordable(Exception):
    """A recording of the function could not be trusted. The message says why."""


class CheckFailed(Exception):
    """A value is one that torch may refuse. The function must run as Python, with its checks."""


@dataclass(frozen=True)
class Operation:
    """One recorded call of a torch operator, with the tensors that it read and wrote."""

    op: Operator  # None for a check
    args: tuple[Tree, ...]
    kwargs: dict[str, Tree]
    result: Tree

    @property
    def name(self) -> str:
        """The operator's name, which is the same whether or not it works in place."""
        if self.op is None:
            return NOT_NAN
        return str(self.op.overloadpacket.__name__.removesuffix("_"))

    @property
    def writes(self) -> bool:
        """Whether it writes to one of its arguments."""
        return self.op is not None and bool(self.op._schema.is_mutable)

    @property
    def draws(self) -> bool:
        """Whether it draws random numbers."""
        return self.op is not None and torch.Tag.nondeterministic_seeded in self.op.tags

    def inputs(self) -> list[Tensor]:
        """List the tensors among its arguments."""
        return tensors_in((self.args, self.kwargs))

    def tensors(self) -> list[Tensor]:
        """List the tensors among its arguments and results."""
        return tensors_in((self.args, self.kwargs, self.result))

    def outline(self) -> str:
        """Describe it, less what differs between two recordings of one computation."""
        parts = self.name, self.args, self.kwargs
        return repr(map_tensors(lambda tensor: (tensor.shape, tensor.dtype), parts))


class _State(threading.local):
    operations: list[Operation] | None = None  # of the recording that is under way
    checks = True


state = _State()


def record(function: Callable[[], T]) -> tuple[list[Operation], T]:
    """Call `function` once, and return the operations that it ran and its result."""
    operations = state.operations = []
    try:
        with _Recorder(operations):
            return operations, function()
    finally:
        state.operations = None


def check_not_nan(tensor: Tensor) -> None:
    """Raise `CheckFailed` if a tensor on the CPU holds a NaN: now, and in every replay.

    On a GPU that would wait for the device, so there the caller must check its results.
    """
    if state.operations is not None:
        state.operations.append(Operation(None, (tensor.detach(),), {}, None))
    elif state.checks and tensor.is_cpu and tensor.isnan().any():
        raise CheckFailed


def address(tensor: Tensor) -> int:
    """Return the address of the tensor's storage, which all its views share."""
    return tensor.untyped_storage().data_ptr()


def tensors_in(nested: object) -> list[Tensor]:
    """List the tensors in nested tuples, lists and dicts."""
    if isinstance(nested, dict):
        nested = tuple(nested.values())
    if isinstance(nested, tuple | list):
        return [tensor for part in nested for tensor in tensors_in(part)]
    return [nested] if isinstance(nested, Tensor) else []


def map_tensors(function: Callable[[Tensor], object], nested: Tree) -> Tree:
    """Replace each tensor in an operator's arguments or results. torch's pytrees are far slower."""
    if isinstance(nested, dict):
        return {key: map_tensors(function, part) for key, part in nested.items()}
    if isinstance(nested, tuple | list):
        parts = [map_tensors(function, part) for part in nested]
        return tuple(parts) if isinstance(nested, tuple) else parts
    return function(nested) if isinstance(nested, Tensor) else nested


class _Recorder(TorchDispatchMode):
    def __init__(self, operations: list[Operation]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._operations = operations

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or recording would import the compiler, which it is never under

    def __torch_dispatch__(
        self, op: Operator, types: object, args: Tree = (), kwargs: Tree = None
    ) -> Tree:
        kwargs = kwargs or {}
        if op is _aten._local_scalar_dense.default and _is_one_hots_check(args[0]):
            return op(*args)  # the `scatter` that follows refuses the same values
        if torch.Tag.data_dependent_output in op.tags:
            raise NotRecordable("a tensor's value is read into Python")
        if _has_shape_from_data(op, args):
            raise NotRecordable(f"the shape of the result of {op} depends on values")
        if torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        if op is _aten.multinomial.default and args[1] == 1 and not kwargs:
            return self._draw_one(args[0])
        return self._note(op, *args, **kwargs)

    def _note(self, op: Operator, *args: object, **kwargs: object) -> Tree:
        result = op(*args, **kwargs)
        # A view shares its source's memory, so a replay has nothing to do for it.
        sources = set(map(address, tensors_in(args)))
        if op._schema.is_mutable or not sources.issuperset(map(address, tensors_in(result))):
            kept = map_tensors(Tensor.detach, (args, kwargs, result))
            self._operations.append(Operation(op, *kept))
        return result

    def _draw_one(self, weights: Tensor) -> Tensor:
        """Draw as `torch.multinomial` does: the largest weight, each over an exponential draw."""
        draws = self._note(_aten.exponential_.default, torch.empty_like(weights))
        ratios = self._note(_aten.div.Tensor, weights, draws)
        drawn: Tensor = self._note(_aten.argmax.default, ratios, -1, True)
        return drawn


def _is_one_hots_check(tensor: Tensor) -> bool:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals["__name__"].startswith((__name__, "torch.")):
        frame = frame.f_back
    return tensor.dtype == torch.int64 and "one_hot" in frame.f_code.co_names


def _has_shape_from_data(op: Operator, args: tuple[object, ...]) -> bool:
    if op is _aten.index.Tensor:
        return any(index.dtype == torch.bool for index in tensors_in(args[1]))
    return torch.Tag.dynamic_output_shape in op.tags
