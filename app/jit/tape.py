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
CHECK = "check"  # the name of an operation that finds no NaN in floats, or no False in booleans
READS_A_VALUE = (
    "reads a tensor's value into Python. Keep it in torch: choose with torch.where, and join with "
    "torch.stack"
)
_SHAPE_FROM_VALUES = (
    "makes a tensor whose shape depends on values. Multiply by a mask, and give one_hot its "
    "num_classes"
)

Operator = Any  # an `OpOverload`, whose schema torch does not annotate
_aten = torch.ops.aten
# Their results are no tensors, and follow from shapes alone.
_ABOUT_SHAPES = ("_fused_sdp_choice", "_has_compatible_shallow_copy_type", "is_same_size")


class NotRecordable(Exception):
    """A recording of the function could not be trusted. The message says why."""


class Unrepeatable(NotRecordable):
    """That is because of one operation. The message is to follow the name of what called that."""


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
            return CHECK
        return str(self.op.overloadpacket.__name__.removesuffix("_"))

    @property
    def writes(self) -> bool:
        """Whether it writes to one of its arguments."""
        return self.op is not None and bool(self.op._schema.is_mutable)

    @property
    def draws(self) -> bool:
        """Whether it draws random numbers."""
        return self.op is not None and torch.Tag.nondeterministic_seeded in self.op.tags

    def written(self) -> list[Tensor]:
        """List the arguments that it may change."""
        if self.op is None:
            return []
        schema = self.op._schema.arguments
        given = dict(zip((each.name for each in schema), self.args, strict=False)) | self.kwargs
        names = [each.name for each in schema if each.alias_info and each.alias_info.is_write]
        if given.get("training"):  # batch norm's schema does not say so
            names += ["running_mean", "running_var"]
        return tensors_in([given.get(name) for name in names])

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


class Exchange(Operation):
    """A call of any function, which changes its one tensor in place: a sum over the ranks."""

    name = "exchange"
    writes = True
    draws = False

    def written(self) -> list[Tensor]:
        return list(self.args)


class _State(threading.local):
    operations: list[Operation] | None = None  # of the recording that is under way
    checks = True


state = _State()


def record(function: Callable[[], T]) -> tuple[list[Operation], T]:
    """Call `function` once, and return the operations that it ran and its result."""
    operations = state.operations = []
    recorder = _Recorder(operations)
    try:
        with recorder:
            result = function()
    finally:
        state.operations = None
    return recorder.with_literals_reset(), result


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
        self._literals: list[tuple[Tensor, Tensor]] = []  # made from Python's data, with copies
        self._verdict: Tensor | None = None  # of a distribution's latest validation
        self._bounds: list[Tensor] = []  # the results of the latest operation, if `one_hot`'s
        self._awaits_one_hot = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or recording would import the compiler, which it is never under

    def with_literals_reset(self) -> list[Operation]:
        """Return the operations. A literal that they change gets its first value in each replay."""
        if not self._literals:
            return self._operations
        written = {address(t) for operation in self._operations for t in operation.written()}
        changed = [pair for pair in self._literals if address(pair[0]) in written]
        if not all(literal.untyped_storage().resizable() for literal, _ in changed):
            raise NotRecordable("a tensor on an array's memory is changed in place. Clone it first")
        resets = [Operation(_aten.copy_.default, pair, {}, pair[0]) for pair in changed]
        return resets + self._operations

    def __torch_dispatch__(
        self, op: Operator, types: object, args: Tree = (), kwargs: Tree = None
    ) -> Tree:
        kwargs = kwargs or {}
        if op is _aten._local_scalar_dense.default:
            return self._read(args[0])
        if self._awaits_one_hot and op is not _aten.max.default:
            self._awaits_one_hot = False
            if op is not _aten.zeros.default or not args[0][-1]:
                raise Unrepeatable(_SHAPE_FROM_VALUES)
        _check_repeatable(op, args, kwargs)
        if torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        if op is _aten.multinomial.default and args[1] == 1 and not kwargs:
            return self._draw_one(args[0])
        if op is _aten._is_all_true.default:
            self._operations.append(Operation(None, (args[0].detach(),), {}, None))
            self._verdict = op(*args)
            return self._verdict
        if op is _aten.lift_fresh.default:
            self._literals.append((args[0].detach(), args[0].clone()))
        result = self._note(op, *args, **kwargs)
        is_bound = op in (_aten.aminmax.default, _aten.min.default, _aten.max.default)
        self._bounds = tensors_in(result) if is_bound and _is_in_one_hot() else []
        return result

    def _read(self, tensor: Tensor) -> object:
        if self._verdict is not None and address(tensor) == address(self._verdict):
            return True  # a replay will tell
        if address(tensor) not in map(address, self._bounds):
            raise Unrepeatable(READS_A_VALUE)
        # The `scatter` that follows refuses the same values. Told that the largest is -1, a
        # `one_hot` that takes its width from the data shows that by a width of 0.
        self._awaits_one_hot = True
        is_least = self._operations[-1].name == "min" or tensor is not self._bounds[-1]
        return 0 if is_least else -1

    def _note(self, op: Operator, *args: object, **kwargs: object) -> Tree:
        result = op(*args, **kwargs)
        made = tensors_in(result)
        if not (made or result is None or op.overloadpacket.__name__ in _ABOUT_SHAPES):
            raise Unrepeatable(READS_A_VALUE)
        if any(each.is_nested or each.layout != torch.strided for each in made):
            raise Unrepeatable("makes a nested or a sparse tensor. Keep to plain ones")
        if any(each._is_zerotensor() for each in made):
            raise Unrepeatable("makes zeros that have no memory, as sgn's gradient does. Use sign")
        # A view shares its source's memory, so a replay has nothing to do for it.
        sources = set(map(address, tensors_in(args)))
        if op._schema.is_mutable or result is None or not sources.issuperset(map(address, made)):
            kept = map_tensors(Tensor.detach, (args, kwargs, result))
            self._operations.append(Operation(op, *kept))
        return result

    def _draw_one(self, weights: Tensor) -> Tensor:
        """Draw as `torch.multinomial` does: the largest weight, each over an exponential draw."""
        room = self._note(_aten.empty_like.default, weights)
        draws = self._note(_aten.exponential_.default, room)
        ratios = self._note(_aten.div.Tensor, weights, draws)
        drawn: Tensor = self._note(_aten.argmax.default, ratios, -1, True)
        return drawn


def _check_repeatable(op: Operator, args: tuple[object, ...], kwargs: dict[str, Tree]) -> None:
    if op.namespace != "aten":
        raise Unrepeatable(f"calls {op}, which is not one of torch's own operators")
    if torch.Tag.data_dependent_output in op.tags:
        raise Unrepeatable(READS_A_VALUE)
    if _has_shape_from_data(op, args):
        raise Unrepeatable(_SHAPE_FROM_VALUES)
    if kwargs.get("generator") is not None:
        raise Unrepeatable("draws from a generator of its own. Use torch's global one")


def _is_in_one_hot() -> bool:
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith((__name__, "torch.")):
        frame = frame.f_back
    return "one_hot" in frame.f_code.co_names


def _has_shape_from_data(op: Operator, args: tuple[object, ...]) -> bool:
    if op is _aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
    return torch.Tag.dynamic_output_shape in op.tags
