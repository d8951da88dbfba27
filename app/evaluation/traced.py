"""Run NumPy code once on stand-ins for arrays, and then repeat it in torch for a whole batch.

A stand-in has a real value, which gives each result its shape and type. Beside each element it
has that element's place on a tape. NumPy itself slices, joins and reshapes those places, so only
arithmetic needs rules.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from ..trees import Array

_CONSTANT = -1  # the place of an element that does not depend on the inputs


class Untraceable(Exception):
    """The code does what a graph cannot. The message completes "It ..."."""


@dataclass(frozen=True)
class _Step:
    compute: Callable[..., Tensor]
    operands: Sequence["Traced"]


class Tape:
    """The arithmetic that was done. Each input and each step's result has a block of places."""

    def __init__(self) -> None:
        self._starts, self._steps = [0], list[_Step]()

    def input(self, example: Array) -> "Traced":
        """Return a stand-in for the next input. All inputs come before any step."""
        start = self._starts[-1]
        self._starts.append(start + example.size)
        places = np.arange(start, start + example.size).reshape(example.shape)
        return Traced(np.array(example), places, self)

    def step(self, value: Any, compute: Callable[..., Tensor], *operands: "Traced") -> "Traced":
        """Record that `compute` gives a result like `value`, from tensors with a batch axis."""
        self._steps.append(_Step(compute, [each.copy() for each in operands]))
        return self.input(np.asarray(value))

    def run(self, inputs: Sequence[Tensor], outputs: Sequence["Traced"]) -> list[Tensor]:
        """Compute outputs, as float64. Every tensor has a batch axis first."""
        batch = inputs[0].shape[0]
        blocks = [each.double().reshape(batch, -1) for each in inputs]
        for step in self._steps:
            result = step.compute(*(self._gather(each, blocks) for each in step.operands))
            blocks.append(result.double().reshape(batch, -1))
        return [self._gather(each, blocks).expand(batch, *each.shape) for each in outputs]

    def _gather(self, array: "Traced", blocks: Sequence[Tensor]) -> Tensor:
        places, values = array.places.ravel(), array.value.astype(float).ravel()
        constant = places == _CONSTANT
        if constant.all():
            return torch.tensor(values).reshape(1, *array.shape)
        batch = blocks[0].shape[0]
        numbers = np.searchsorted(self._starts, places, side="right") - 1
        sources, columns, width = [], np.zeros(len(places), np.int64), 0
        for number in np.unique(numbers[~constant]).tolist():
            sources.append(blocks[number])
            columns[numbers == number] = places[numbers == number] - self._starts[number] + width
            width += self._starts[number + 1] - self._starts[number]
        if constant.any():
            sources.append(torch.tensor(values[constant]).expand(batch, -1))
            columns[constant] = width + np.arange(constant.sum())
            width += int(constant.sum())
        joined = torch.cat(sources, 1)
        if not np.array_equal(columns, np.arange(width)):
            joined = joined.index_select(1, torch.tensor(columns))
        return joined.reshape(batch, *array.shape)


class Traced(np.lib.mixins.NDArrayOperatorsMixin):
    """Stands for an array. Its views share their elements with it, as NumPy's do."""

    def __init__(self, value: Array, places: Array, tape: Tape | None) -> None:
        self.value, self.places, self.tape = np.asarray(value), np.asarray(places), tape

    shape = property(lambda self: self.value.shape)
    dtype = property(lambda self: self.value.dtype)
    ndim = property(lambda self: self.value.ndim)
    size = property(lambda self: self.value.size)
    T = property(lambda self: self.transpose())

    @property
    def is_constant(self) -> bool:
        """Whether no element depends on the inputs."""
        return bool((self.places == _CONSTANT).all())

    def __len__(self) -> int:
        return len(self.value)

    def __iter__(self) -> Iterator["Traced"]:
        return (self[index] for index in range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self._known("gives values to code that is not NumPy's own"), dtype)

    def __bool__(self) -> bool:
        return bool(self._known("branches on values"))

    def __float__(self) -> float:
        return float(self._known("turns values into Python's numbers"))

    def __index__(self) -> int:
        return int(self._known("turns values into Python's numbers"))

    def __getitem__(self, key: Any) -> "Traced":
        return Traced(self.value[key], self.places[key], self.tape)

    def __setitem__(self, key: Any, given: Any) -> None:
        if isinstance(key, Traced) and not key.is_constant:
            self._set_where(key, given)
            return
        source = lift(given).astype(self.dtype)
        self.value[key], self.places[key] = source.value, source.places
        self.tape = self.tape or source.tape

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **named: Any) -> Any:
        out = named.pop("out", [None])[0]
        if method != "__call__" or named:
            unsupported(f"{ufunc.__name__}.{method}")
        result = dot(*inputs) if ufunc is np.matmul else _elementwise(ufunc, *inputs)
        if isinstance(out, Traced):
            out[...] = result
            return out
        return result  # `array += traced` binds the name anew

    def __array_function__(self, function: Any, _: object, given: Any, named: Any) -> Any:
        if function.__name__ not in FUNCTIONS:
            unsupported(function.__name__)
        return FUNCTIONS[function.__name__](*given, **named)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name in ("reshape", "transpose", "flatten"):  # they differ from NumPy's functions
            return lambda *given: _moved(operator.methodcaller(name, *given), self)
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in FUNCTIONS:
            unsupported(f"ndarray.{name}")
        return functools.partial(FUNCTIONS[name], self)

    def copy(self) -> "Traced":
        """Return a stand-in that shares nothing with this one."""
        return Traced(self.value.copy(), self.places.copy(), self.tape)

    def astype(self, dtype: Any, copy: bool = True) -> "Traced":
        """Convert it. Floats of any width are computed as float64."""
        value, before = self.value.astype(dtype), self.dtype.kind
        if value.dtype.kind == "b" and before != "b":
            return _elementwise(np.not_equal, self, 0)
        source = (
            _elementwise(np.trunc, self) if value.dtype.kind in "iu" and before == "f" else self
        )
        return Traced(value, source.places.copy(), self.tape)

    def _known(self, fault: str) -> Array:
        if not self.is_constant:
            raise Untraceable(fault)
        return self.value

    def _set_where(self, key: "Traced", given: Any) -> None:
        """Assign one value under a mask, or at indices as a one-hot encoding does."""
        if lift(given).size != 1 or (key.dtype.kind != "b" and self.ndim != 1):
            raise Untraceable("indexes by values")
        masks = [key] if key.dtype.kind == "b" else [np.arange(len(self)) == k for k in key.ravel()]
        for mask in masks:
            self[...] = where(mask, given, self)


def unsupported(name: str) -> NoReturn:
    """Raise for a part of NumPy that has no rule."""
    raise Untraceable(f"calls NumPy's {name}, which Berth cannot write as ONNX")


def lift(value: Any) -> Traced:
    """Return a stand-in for an array, a number, or nested lists of those and stand-ins."""
    if isinstance(value, Traced):
        return value
    if isinstance(value, list | tuple) and value:
        joined: Traced = _moved(np.array, list(value))
        return joined
    array = np.array(value)
    return Traced(array, np.full(array.shape, _CONSTANT), None)


def _moved(function: Callable[[Any], Any], data: Any) -> Any:
    """Apply a function that only moves the elements of an array, or of a list of them."""
    if isinstance(data, list | tuple):
        arrays = list(map(lift, data))
        value = function([each.value for each in arrays])
        places = function([each.places for each in arrays])
    else:
        arrays = [lift(data)]
        value, places = function(arrays[0].value), function(arrays[0].places)
    if isinstance(value, list):
        return [Traced(*pair, _tape_of(arrays)) for pair in zip(value, places, strict=True)]
    return Traced(value, places, _tape_of(arrays))


def _tape_of(arrays: Sequence[Traced]) -> Tape | None:
    return next((each.tape for each in arrays if each.tape), None)


def _computed(value: Any, compute: Callable[..., Tensor], *operands: Traced) -> Traced:
    tape = _tape_of(operands)
    if tape is None or all(each.is_constant for each in operands):
        return lift(value)
    return tape.step(value, compute, *operands)


def _in_float32(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """onnxruntime has few of these for float64."""
    return lambda *tensors: function(*(each.float() for each in tensors))


_TRANSCENDENTAL = "sin cos tan arcsin arccos arctan arctan2 sinh cosh tanh exp expm1 log log1p log2"
_UFUNCS: dict[str, Callable[..., Tensor]] = {
    **{name: _in_float32(getattr(torch, name)) for name in [*_TRANSCENDENTAL.split(), "log10"]},
    **{name: getattr(torch, name) for name in ("maximum", "minimum", "sqrt", "sign", "floor")},
    **{name: getattr(torch, name) for name in ("ceil", "negative", "absolute", "isnan", "divide")},
    **{name: getattr(torch, name) for name in ("greater", "greater_equal", "less", "less_equal")},
    **{name: getattr(torch, name) for name in ("add", "subtract", "multiply", "not_equal")},
    "where": lambda mask, x, y: torch.where(mask != 0, x, y),
    "equal": torch.eq,
    "power": torch.pow,
    "rint": torch.round,
    "trunc": lambda x: x.sign() * x.abs().floor(),
    "square": lambda x: x * x,
    "hypot": lambda x, y: (x * x + y * y).sqrt(),
    "floor_divide": lambda x, y: (x / y).floor(),
    "remainder": lambda x, y: x - y * (x / y).floor(),
    **dict.fromkeys(("deg2rad", "radians"), lambda x: x * (np.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: x * (180 / np.pi)),
}
_LOGICAL: dict[str, Callable[..., Tensor]] = {  # of flags, which are 0 or 1 on the tape
    **dict.fromkeys(("logical_and", "bitwise_and"), torch.minimum),
    **dict.fromkeys(("logical_or", "bitwise_or"), torch.maximum),
    **dict.fromkeys(("logical_not", "invert"), lambda x: 1 - x),
}


def _elementwise(ufunc: Callable[..., Any], *inputs: Any) -> Traced:
    name, operands = ufunc.__name__, list(map(lift, inputs))
    # A Python number must stay one, or it would widen the result.
    pairs = zip(inputs, operands, strict=True)
    with np.errstate(all="ignore"):
        value = ufunc(*(x if isinstance(x, int | float) else array.value for x, array in pairs))
    if all(each.is_constant for each in operands):
        return lift(value)
    is_logical = all(each.dtype.kind == "b" for each in operands)
    compute = (_LOGICAL if is_logical else _UFUNCS).get(name)
    if compute is None:
        unsupported(name)
    aligned = [each[(None,) * (np.ndim(value) - each.ndim)] for each in operands]
    return _computed(value, compute, *aligned)


def where(mask: Any, chosen: Any, other: Any) -> Traced:
    """Do as NumPy's `where` does."""
    return _elementwise(np.where, mask, chosen, other)


def dot(one: Any, other: Any) -> Traced:
    """Multiply vectors and matrices."""
    left, right = lift(one), lift(other)
    if not {left.ndim, right.ndim} <= {1, 2}:
        unsupported("dot of more than two axes")
    rows, columns = left.reshape(-1, left.shape[-1]), right.reshape(right.shape[0], -1)
    return _computed(left.value @ right.value, torch.matmul, rows, columns)


def _reduction(function: Callable[..., Any], compute: Callable[[Tensor], Tensor]) -> Any:
    def reduce(given: Any, axis: Any = None, keepdims: bool = False) -> Traced:
        array = lift(given)
        axes = range(array.ndim) if axis is None else np.atleast_1d(axis).tolist()
        last = FUNCTIONS["moveaxis"](array, list(axes), list(range(-len(axes), 0)))
        rows = last.reshape(*last.shape[: array.ndim - len(axes)], -1)
        return _computed(function(array.value, axis=axis, keepdims=keepdims), compute, rows)

    return reduce


def _moving(function: Callable[..., Any]) -> Callable[..., Any]:
    def move(data: Any, *given: Any, dtype: Any = None, **named: Any) -> Any:
        result = _moved(lambda part: function(part, *given, **named), data)
        return result if dtype is None else result.astype(dtype)

    return move


def _array(given: Any, dtype: Any = None, copy: bool | None = True) -> Traced:
    array = lift(given)
    if dtype is not None and array.dtype != dtype:
        return array.astype(dtype)
    return array.copy() if copy else array


def _clip(given: Any, a_min: Any = None, a_max: Any = None, **named: Any) -> Traced:
    low, high = named.pop("min", a_min), named.pop("max", a_max)
    result = lift(given).copy()
    result = result if low is None else _elementwise(np.maximum, result, low)
    result = result if high is None else _elementwise(np.minimum, result, high)
    if isinstance(out := named.pop("out", None), Traced):
        out[...] = result
    return result


def _append(one: Any, other: Any, axis: int | None = None) -> Traced:
    joined: Traced = _moved(lambda pair: np.append(pair[0], pair[1], axis), [one, other])
    return joined


def _round(given: Any, decimals: int = 0) -> Traced:
    return _elementwise(np.divide, np.rint(lift(given) * 10**decimals), 10**decimals)


def _variance(rows: Tensor) -> Tensor:
    return (rows - rows.mean(-1, keepdim=True)).square().mean(-1)


def _filled(function: Callable[..., Array]) -> Callable[..., Traced]:
    def fill(first: Any, *given: Any, **named: Any) -> Traced:
        is_like = function.__name__.endswith("_like") and isinstance(first, Traced)
        return lift(function(first.value if is_like else first, *given, **named))

    return fill


_MOVING = (
    *("concatenate", "stack", "hstack", "vstack", "reshape", "ravel", "transpose", "moveaxis"),
    *("swapaxes", "expand_dims", "squeeze", "flip", "roll", "tile", "repeat", "delete", "take"),
    *("split", "array_split", "atleast_1d", "atleast_2d", "broadcast_to"),
)
_FILLED = ("zeros", "ones", "full", "zeros_like", "ones_like", "full_like")
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _moving(getattr(np, name)) for name in _MOVING},
    **{name: _filled(getattr(np, name)) for name in _FILLED},
    **dict.fromkeys(("max", "amax"), _reduction(np.max, lambda rows: rows.amax(-1))),
    **dict.fromkeys(("min", "amin"), _reduction(np.min, lambda rows: rows.amin(-1))),
    **dict.fromkeys(("array", "copy"), _array),
    **dict.fromkeys(("asarray", "ascontiguousarray"), functools.partial(_array, copy=False)),
    **dict.fromkeys(("round", "around"), _round),
    "empty": _filled(np.zeros),
    "empty_like": _filled(np.zeros_like),
    "sum": _reduction(np.sum, lambda rows: rows.sum(-1)),
    "mean": _reduction(np.mean, lambda rows: rows.mean(-1)),
    "var": _reduction(np.var, _variance),
    "std": _reduction(np.std, lambda rows: _variance(rows).sqrt()),
    "norm": _reduction(np.linalg.norm, lambda rows: rows.square().sum(-1).sqrt()),
    "argmax": _reduction(np.argmax, lambda rows: rows.float().argmax(-1)),
    "append": _append,
    "clip": _clip,
    "dot": dot,
    "where": where,
}
