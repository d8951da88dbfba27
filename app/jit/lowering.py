"""Rules that turn a tape's common operations into NumPy's calls, which cost a fifth of torch's.

They are only for speed: any other operation is replayed by torch itself.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from ..trees import Array, Tree
from .tape import CheckFailed, Operation

Instruction = Callable[[], object]
Operand = Array | float
# From an output and an operation's arguments to NumPy instructions; None leaves it to torch.
Rule = Callable[..., list[Instruction] | None]

# Operations on more numbers than this stay in torch, which spreads them over its threads.
_LARGE = 32_768
# From this many numbers, the passes over memory matter more than the calls.
_MEDIUM = 2048
_SHORT = 4  # entries of an axis, up to which a call for each beats one along it
_FEW_ROWS = 8  # which Python goes through in less time than a call of NumPy's takes
_MANY_ROWS = 100


def lower_to_numpy(operation: Operation) -> list[Instruction] | None:
    """Return the NumPy calls that replay an operation, or None if it is for torch."""
    name = operation.name
    if name == "_foreach_copy" and not any(each.is_neg() for each in operation.inputs()):
        pairs = zip(*map(_to_numpy, operation.args), strict=True)
        return [instruction for pair in pairs for instruction in _copy(*pair)]
    out = operation.result
    if name not in _RULES or not isinstance(out, Tensor) or not _suits_numpy(operation):
        return None
    options = {k: v for k, v in operation.kwargs.items() if k not in _PLACEMENT}
    arguments = out.numpy(), *map(_to_numpy, operation.args)
    try:
        _signature(name).bind(*arguments, **options)
    except TypeError:  # it is another overload
        return None
    return _RULES[name](*arguments, **options)


@cache
def _signature(name: str) -> inspect.Signature:
    return inspect.signature(_RULES[name])


def _suits_numpy(operation: Operation) -> bool:
    name = operation.name
    tensors = operation.tensors()
    kinds = {tensor.dtype for tensor in tensors}
    if name in _ANY_TYPE:
        is_plain = kinds <= _NUMPYS_TYPES
    elif name == "eq":  # a number becomes a float32, which holds only small integers
        number = operation.args[1]
        is_exact = isinstance(number, Tensor) or (isinstance(number, int) and abs(number) < 2**24)
        is_plain = kinds <= {torch.float32, torch.bool} or (is_exact and kinds <= _INDICES)
    elif name in _OF_BOOLEANS:
        is_plain = kinds <= {torch.float32, torch.bool}
    else:
        is_plain = all(tensor.dtype == torch.float32 for tensor in operation.inputs())
        is_plain = is_plain and kinds <= {torch.float32, torch.bool}
    if name in PRODUCTS and operation.writes:
        return False
    is_thin = name in PRODUCTS and 1 in operation.result.shape[-2:]  # too little work to share
    is_small = name in _ANY_SIZE or is_thin or all(t.numel() <= _LARGE for t in tensors)
    return (
        is_plain and is_small and all(tensor.numel() and not tensor.is_neg() for tensor in tensors)
    )


def _to_numpy(value: Tree) -> Tree:
    if isinstance(value, list | tuple):
        return list(map(_to_numpy, value))
    return value.numpy() if isinstance(value, Tensor) else value


def _call(function: Callable[..., object], *arguments: object) -> Instruction:
    """Bind the arguments. Numbers become arrays now, or NumPy would convert them on each call."""
    ready = (np.array(a, np.float32) if isinstance(a, int | float) else a for a in arguments)
    return partial(function, *ready)


def _elementwise(function: np.ufunc) -> Rule:
    def rule(out: Array, *inputs: Operand, **options: object) -> list[Instruction] | None:
        is_plain = len(inputs) == function.nin and not options
        return _ufunc(function, out, *inputs) if is_plain else None

    return rule


def _ufunc(function: np.ufunc, out: Array, *inputs: Operand) -> list[Instruction]:
    """A call takes a third of the time if each operand has the output's shape, or no axes."""
    spread = [np.broadcast_to(x, out.shape) if isinstance(x, np.ndarray) else x for x in inputs]
    broadcasts = any(np.size(x) not in (1, out.size) for x in inputs)
    if broadcasts and out.ndim == 2 and out.shape[1] <= _SHORT < len(out):
        columns: Iterator[list[Tree]] = (
            [x[:, n] if isinstance(x, np.ndarray) else x for x in (out, *spread)]
            for n in range(out.shape[1])
        )
        return [instruction for column in columns for instruction in _ufunc(function, *column)]

    def plain(operand: Operand) -> Operand:
        if not isinstance(operand, np.ndarray):
            return operand
        operand = operand.squeeze()
        return operand if any(operand.strides) else operand[(0,) * operand.ndim + (...,)]

    return [_call(function, *map(plain, spread), out.squeeze())]


def _copy(out: Array, source: Operand) -> list[Instruction]:
    return [partial(out.__setitem__, ..., source)]


def _linear(
    out: Array, bias: Array, a: Array, b: Array, **options: object
) -> list[Instruction] | None:
    return None if options else [*_product(out, a, b), *_ufunc(np.add, out, out, bias)]


def _product(out: Array, a: Array, b: Array) -> list[Instruction]:
    if out.ndim == 3 and len(out) > _SHORT:
        return [partial(torch.bmm, *map(torch.from_numpy, (a, b)), out=torch.from_numpy(out))]
    if out.ndim == 3:
        return [
            instruction for parts in zip(out, a, b, strict=True) for instruction in _product(*parts)
        ]
    # `dot` has less overhead, and `matmul` leaves BLAS out for outer products.
    direct = out.flags.c_contiguous and all(m.flags.forc for m in (a, b))
    return [partial(a.dot, b, out) if direct else partial(np.matmul, a, b, out)]


def _sum(
    out: Array, x: Array, dims: Sequence[int] | None = None, _keep: bool = False, scale: float = 1
) -> list[Instruction] | None:
    """Sum as a product with a vector of ones, which is several times quicker than a reduction."""
    if x.size == out.size and x.dtype == np.float32:
        return _copy(out, x.reshape(out.shape)) if x.flags.c_contiguous else None
    axes = sorted(dim % max(x.ndim, 1) for dim in dims) if dims else list(range(x.ndim))
    if x.dtype != np.float32 or not axes or axes != list(range(axes[0], axes[-1] + 1)):
        return None
    before = int(np.prod(x.shape[: axes[0]]))
    count = x.size // out.size
    if not (x.flags.c_contiguous and out.flags.c_contiguous):
        return None
    ones = np.full(count, scale, np.float32)
    blocks = x.reshape(before, count, -1)
    if blocks.shape[2] == 1:
        return [partial(blocks[..., 0].dot, ones, out.reshape(-1))]
    if before > 8:
        return None
    return [partial(ones.dot, b, o) for b, o in zip(blocks, out.reshape(before, -1), strict=True)]


def _power(out: Array, x: Array, exponent: Operand) -> list[Instruction] | None:
    if isinstance(exponent, np.ndarray) or exponent not in (1, 2):
        return None
    return [_call(np.square, x, out)] if exponent == 2 else _copy(out, x)


def _clamp(
    out: Array, x: Array, low: Operand | None = None, high: Operand | None = None
) -> list[Instruction]:
    instructions: list[Instruction] = []
    for limit, function in ((low, np.maximum), (high, np.minimum)):
        if limit is not None:
            source = out if instructions else x
            instructions.append(partial(function, source, np.asarray(limit, out.dtype), out=out))
    return instructions


def _tanh(out: Array, x: Array) -> list[Instruction]:
    if out.size < _MEDIUM or torch.backends.cpu.get_cpu_capability() == "AVX512":
        return [_call(np.tanh, x, out)]
    # Without those instructions, 2 sigmoid(2x) - 1 takes half the time of either library's tanh.
    sigmoid = torch.from_numpy(out).sigmoid_
    return [
        _call(np.add, x, x, out),
        sigmoid,
        _call(np.add, out, out, out),
        _call(np.subtract, out, 1, out),
    ]


@lru_cache(8)
def _zeros(shape: tuple[int, ...]) -> Array:
    return np.zeros(shape, np.float32)


def _relu(out: Array, x: Array) -> list[Instruction]:
    if out.size <= _LARGE:
        return _clamp(out, x, _zeros(x.shape))  # NumPy's vector code wants two arrays
    return [partial(torch.clamp_min, torch.from_numpy(x), 0, out=torch.from_numpy(out))]


def _norm(out: Array, x: Array, *options: object) -> list[Instruction] | None:
    if x.ndim != 1 or options:
        return None
    return [partial(x[None].dot, x, out.reshape(1)), _call(np.sqrt, out, out)]


def _tanh_backward(out: Array, grad: Array, y: Array) -> list[Instruction] | None:
    if out.size > 4 * _MEDIUM:
        return None
    return [
        _call(np.square, y, out),
        _call(np.subtract, 1, out, out),
        _call(np.multiply, out, grad, out),
    ]


def _join(out: Array, parts: Sequence[Array], dim: int = 0) -> list[Instruction]:
    places = np.split(out, np.cumsum([part.shape[dim] for part in parts[:-1]], dtype=int), dim)
    return [
        instruction for pair in zip(places, parts, strict=False) for instruction in _copy(*pair)
    ]


def _multiply(out: Array, a: Operand, b: Operand) -> list[Instruction] | None:
    if out.dtype == bool and not isinstance(b, np.ndarray):
        return None
    instructions = _ufunc(np.multiply, out, a, b)
    in_place = isinstance(a, np.ndarray) and a.__array_interface__ == out.__array_interface__
    if in_place and out.size > _MEDIUM and isinstance(b, np.ndarray) and not b.ndim:
        factor = b.reshape(1).data
        return [
            lambda: factor[0] == 1 or instructions[0]()
        ]  # as it is for a gradient within its limit
    return instructions


def _is_short_row(x: Array, dim: int | Sequence[int]) -> bool:
    """Say whether an operation runs along the few columns of a matrix."""
    is_along_rows = dim in (1, -1, [1], [-1])
    return x.ndim == 2 and is_along_rows and 2 <= x.shape[1] <= _SHORT


def _across(function: np.ufunc, column: Array, x: Array) -> list[Instruction]:
    return _fold(function, column, x, [1], True) or []


def _sum_rows(column: Array, x: Array) -> Instruction:
    return partial(x.dot, np.ones(x.shape[1], np.float32), column.reshape(-1))


def _logsumexp(
    out: Array, x: Array, dims: Sequence[int], keep: bool = False
) -> list[Instruction] | None:
    if not _is_short_row(x, dims):
        return None
    column = out if keep else out[:, None]
    if len(x) < _MANY_ROWS:  # where the calls cost more than `logaddexp`, which is not vectorised
        return _across(np.logaddexp, column, x)
    largest = np.empty((len(x), 1), np.float32)
    exponentials = np.empty(x.shape, np.float32)
    limit = float(np.finfo(np.float32).max)
    return [
        *_across(np.maximum, largest, x),
        *_clamp(largest, largest, -limit, limit),  # or two infinities would make a NaN
        *_ufunc(np.subtract, exponentials, x, largest),
        _call(np.exp, exponentials, exponentials),
        _sum_rows(column, exponentials),
        _call(np.log, column, column),
        _call(np.add, column, largest, column),
    ]


def _softmax(out: Array, x: Array, dim: int, _: bool) -> list[Instruction] | None:
    if not _is_short_row(x, dim) or not out.flags.c_contiguous:
        return None
    column = np.empty((len(x), 1), np.float32)
    return [
        *_across(np.maximum, column, x),
        *_ufunc(np.subtract, out, x, column),
        _call(np.exp, out, out),
        _sum_rows(column, out),
        *_ufunc(np.divide, out, out, column),
    ]


def _softmax_backward(
    out: Array, grad: Array, y: Array, dim: int, _: object
) -> list[Instruction] | None:
    if not _is_short_row(y, dim) or not out.flags.c_contiguous:
        return None
    column = np.empty((len(y), 1), np.float32)
    return [
        *_ufunc(np.multiply, out, grad, y),
        _sum_rows(column, out),
        *_ufunc(np.subtract, out, grad, column),
        _call(np.multiply, out, y, out),
    ]


def _places(x: Array, dim: int, index: Array) -> tuple[Array, list[Instruction]] | None:
    """Find one entry of each row in the flattened matrix. An index beyond its row fails."""
    if x.ndim != 2 or dim not in (1, -1) or index.shape != (len(x), 1) or not x.flags.c_contiguous:
        return None
    columns = index[:, 0]
    check = _range_check(columns, x.shape[1])
    if len(x) == 1:
        return columns, [check]
    starts = np.arange(len(x)) * x.shape[1]
    places = np.empty(len(x), np.int64)
    return places, [partial(np.add, starts, columns, places), check]


def _range_check(indices: Array, count: int) -> Instruction:
    unsigned = indices.view(np.uint64)  # so that a negative one is too large
    is_within = np.empty(len(indices), bool)
    limit = np.array(count, np.uint64)
    all_true = np.ones_like(is_within).tobytes()

    def check() -> None:
        if np.less(unsigned, limit, is_within).tobytes() != all_true:
            raise CheckFailed

    def check_few() -> None:
        if max(unsigned.tolist()) >= count:
            raise CheckFailed

    return check_few if 0 < len(indices) <= _FEW_ROWS else check


def _gather(out: Array, x: Array, dim: int, index: Array) -> list[Instruction] | None:
    found = _places(x, dim, index)
    if found is None:
        return None
    places, instructions = found
    return [
        *instructions,
        partial(x.take, places, None, out[:, 0], "clip"),
    ]  # other modes make a copy


def _scatter_add(
    out: Array, x: Array, dim: int, index: Array, more: Array
) -> list[Instruction] | None:
    found = _places(out, dim, index)
    if found is None or more.shape != index.shape:
        return None
    places, instructions = found
    sums = np.empty(len(x), out.dtype)
    return [
        *instructions,
        *_copy(out, x),
        partial(out.take, places, None, sums, "clip"),
        partial(np.add, sums, more[:, 0], sums),
        partial(out.put, places, sums),
    ]


def _fold(
    function: np.ufunc, out: Array, x: Array, dims: Sequence[int] = (), keep: bool = False
) -> list[Instruction] | None:
    """Combine a short axis entry by entry, which is much quicker than a reduction."""
    if len(dims) != 1 or not 2 <= x.shape[dims[0]] <= _SHORT:
        return None
    first, *others = np.moveaxis(x, dims[0], 0)[:, None]
    into = np.moveaxis(out, dims[0], 0) if keep else out[None]
    return [partial(function, into if n else first, o, out=into) for n, o in enumerate(others)]


def _where(out: Array, condition: Array, a: Array, b: Array) -> list[Instruction]:
    return [*_copy(out, b), partial(np.copyto, out, a, "same_kind", condition)]


_UFUNCS: dict[str, np.ufunc] = {
    "abs": np.abs,
    "add": np.add,
    "div": np.divide,
    "eq": np.equal,
    "exp": np.exp,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "log": np.log,
    "logical_and": np.logical_and,
    "lt": np.less,
    "neg": np.negative,
    "reciprocal": np.reciprocal,
    "sqrt": np.sqrt,
    "sub": np.subtract,
}
_RULES: dict[str, Rule] = {
    **{name: _elementwise(ufunc) for name, ufunc in _UFUNCS.items()},
    "rsub": lambda out, x, other, alpha=1: (
        [_call(np.subtract, other, x, out)] if alpha == 1 else None
    ),
    "minimum": lambda out, a, b: _clamp(out, a, None, b),
    "maximum": _clamp,
    "clamp": _clamp,
    "amax": partial(_fold, np.maximum),
    "amin": partial(_fold, np.minimum),
    "gather": _gather,
    "mul": _multiply,
    "scatter_add": _scatter_add,
    "logsumexp": _logsumexp,
    "_softmax": _softmax,
    "_softmax_backward_data": _softmax_backward,
    "relu": _relu,
    "pow": _power,
    "tanh": _tanh,
    "linalg_vector_norm": _norm,
    "tanh_backward": _tanh_backward,
    "mm": _product,
    "bmm": _product,
    "addmm": _linear,
    "baddbmm": _linear,
    "sum": _sum,
    "mean": lambda out, x, dims=None, keep=False: _sum(out, x, dims, keep, out.size / x.size),
    "where": _where,
    "cat": _join,
    "stack": lambda out, parts, dim=0: _join(out, [np.expand_dims(p, dim) for p in parts], dim),
    "argmax": lambda out, x, dim, keep=False: [partial(x.argmax, dim, out, keepdims=keep)],
    "clone": _copy,
    "_to_copy": _copy,
    "copy": lambda out, _, source: _copy(out, source),
}
PRODUCTS = ("addmm", "baddbmm", "bmm", "mm")
SUMS = ("sum", "mean", "logsumexp", "_softmax", "_softmax_backward_data")  # by a vector of ones
_ANY_TYPE = ("argmax", "clone", "_to_copy", "copy", "gather", "scatter_add")
_OF_BOOLEANS = ("cat", "logical_and", "mul", "stack", "where")
_INDICES = {torch.int64, torch.bool}
_NUMPYS_TYPES = {torch.float32, torch.float64, torch.int32, torch.uint8, *_INDICES}
_ANY_SIZE = ("sum", "mean", "linalg_vector_norm", "mul", "tanh", "relu")
# Options that the output's memory has settled already.
_PLACEMENT = ("dtype", "layout", "device", "pin_memory", "memory_format")
