"""What a rule writes an operation with: assignments, reductions, products and checks."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .machine import LANES, tile_width, vector_lanes
from .steps import Loop, Product, Statement, Step, Stop, Transposition, access_to
from .values import KINDS, NoRule, Value, load, parts_of

# Rough costs, in multiply-adds of one vector.
_TRANSPOSING = 5  # a vector
_SCATTERING = 24  # a vector's entries
_SUMMING_LANES = 8
# From this size the right factor is copied strip by strip, or its rows would share cache sets.
_PACKED_ROWS = 48
_PACKED_COLUMNS = 128


class Builder:
    """Collects the steps of one operation."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.temporaries: list[Tensor] = []  # which no other operation knows of
        self.constants: list[Tensor] = []

    def empty(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        """Return room for an intermediate result."""
        self.temporaries.append(torch.empty(tuple(shape), dtype=dtype, device="cpu"))
        return self.temporaries[-1]

    def positions(self, size: int, axes_after: int = 0) -> Value:
        """Return each point's index along the axis that has so many after it."""
        self.constants.append(torch.arange(size, device="cpu"))
        return load(self.constants[-1].view(size, *[1] * axes_after))

    def assign(self, out: Tensor, value: Value, reduction: str | None = None) -> None:
        """Write a value, in the dtype of `out`. A `reduction` is over the axes of one in that."""
        value = value.to(out.dtype)
        leaves = [part for part in parts_of(value) if part.operator == "load"]
        shape = _shape_of(value, out) if reduction else tuple(out.shape)
        loads = {leaf: access_to(leaf.tensor, shape) for leaf in leaves}
        target = access_to(out, shape)
        is_spread = any(
            size > 1 and not step for size, step in zip(out.shape, out.stride(), strict=True)
        )
        reduces = out.numel() < math.prod(shape)
        if is_spread or any(
            (reduces or target != each) and target.overlaps(each) for each in loads.values()
        ):
            raise NoRule  # the result would depend on the order of the points
        statement = Statement(shape, target, value, loads, reduction if reduces else None)
        self.steps.append(Loop([statement.coalesced()]))

    def stored(self, value: Value) -> Tensor:
        """Compute a value once, for its own shape."""
        out = self.empty(_shape_of(value), value.dtype)
        self.assign(out, value)
        return out

    def reduced(self, reduction: str, value: Value, axes: Sequence[int]) -> Tensor:
        """Return the "sum", "max" or "min" of a value along some axes, which stay as ones."""
        shape = list(_shape_of(value))
        for axis in axes:
            shape[axis] = 1
        out = self.empty(shape, value.dtype)
        self.assign(out, value, reduction)
        return out

    def sum(self, value: Value, axes: Sequence[int]) -> Value:
        """Return a value's sums along some axes."""
        return load(self.reduced("sum", value, axes))

    def refuse(self, is_bad: Value) -> None:
        """End the replay with `CheckFailed` if any entry is True."""
        flag = self.empty((), torch.bool)
        self.assign(flag, is_bad, "max")
        self.steps.append(Stop(access_to(flag)))

    def product(self, out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None = None) -> None:
        """Write bias + left @ right, in the way that costs least for their shapes and strides."""
        factors = [left, right] if bias is None else [left, right, bias]
        if any(each.dtype != torch.float32 for each in (out, *factors)):
            raise NoRule
        if any(access_to(out).overlaps(access_to(each)) for each in factors):
            raise NoRule
        bias = None if bias is None else bias.expand(out.shape)
        plain = _cost_by_rows(out, right)
        swapped = _cost_by_rows(out.mT, left.mT)
        if _cost_by_dots(left, right) < min(plain, swapped):
            terms = load(left.unsqueeze(-2)) * load(right.mT.unsqueeze(-3))
            if bias is None:
                self.assign(out.unsqueeze(-1), terms, "sum")
            else:
                self.assign(out, load(self.reduced("sum", terms, [-1])[..., 0]) + load(bias))
        elif swapped < plain:
            self._by_rows(out.mT, right.mT, left.mT, None if bias is None else bias.mT)
        else:
            self._by_rows(out, left, right, bias)

    def _by_rows(self, out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None) -> None:
        rows, columns = out.shape[-2:]
        if rows >= _PACKED_ROWS and columns >= _PACKED_COLUMNS and not columns % tile_width():
            out = _in_strips(out)
            left = left.unsqueeze(-3)
            right = self._with_contiguous_rows(_in_strips(right))
            bias = None if bias is None else _in_strips(bias)
        elif not _has_contiguous_rows(right):
            right = self._with_contiguous_rows(right)
        accesses = map(access_to, (out, left, right))
        added = None if bias is None else access_to(bias)
        self.steps.append(Product(tuple(out.shape), left.shape[-1], *accesses, bias=added))  # type: ignore[misc]

    def _with_contiguous_rows(self, source: Tensor) -> Tensor:
        out = self.empty(source.shape)
        rows, columns = (size - size % vector_lanes() for size in source.shape[-2:])
        if not (rows and columns and source.stride(-2) == 1):
            self.assign(out, load(source))
            return out
        blocks = ..., slice(rows), slice(columns)
        shape = tuple(out[blocks].shape)
        self.steps.append(Transposition(shape, access_to(out[blocks]), access_to(source[blocks])))
        for edge in (..., slice(rows, None), slice(None)), (..., slice(rows), slice(columns, None)):
            if out[edge].numel():
                self.assign(out[edge], load(source[edge]))
        return out


def is_plain(tensor: Tensor) -> bool:
    """Say whether a kernel can work on a tensor."""
    return tensor.dtype in KINDS and tensor.is_cpu and bool(tensor.numel()) and not tensor.is_neg()


def _shape_of(value: Value, *others: Tensor) -> tuple[int, ...]:
    tensors = [part.tensor for part in parts_of(value) if part.operator == "load"]
    return np.broadcast_shapes(*(tensor.shape for tensor in (*tensors, *others)))


def _in_strips(matrix: Tensor) -> Tensor:
    """View (..., rows, columns) as (..., strips, rows, a tile's columns)."""
    return torch.unflatten(matrix, -1, (-1, tile_width())).movedim(-2, -3)


def _has_contiguous_rows(matrix: Tensor) -> bool:
    return matrix.shape[-1] == 1 or matrix.stride(-1) == 1


def _cost_by_rows(out: Tensor, right: Tensor) -> int:
    """Each row of `out` is a weighted sum of the rows of `right`."""
    rows = out.shape[-2]
    depth, columns = right.shape[-2:]
    cost = rows * depth
    if not _has_contiguous_rows(right):
        cost += depth * (_TRANSPOSING if min(depth, columns) >= LANES else _SCATTERING)
    if not _has_contiguous_rows(out):
        cost += rows * _SCATTERING
    return cost * math.ceil(columns / LANES)


def _cost_by_dots(left: Tensor, right: Tensor) -> float:
    """Each entry is a sum along a row of `left` and a column of `right`."""
    if not (_has_contiguous_rows(left) and _has_contiguous_rows(right.mT)):
        return math.inf
    rows, depth = left.shape[-2:]
    return rows * right.shape[-1] * (2 * math.ceil(depth / LANES) + _SUMMING_LANES)
