"""The steps that a compiled tape is made of, and the memory that each reads and writes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..tape import Operation, address, tensors_in
from .values import Value

Shape = tuple[int, ...]


class Access(NamedTuple):
    """Where a step finds an entry for each point of a shape."""

    storage: int  # its address when the tape was recorded
    start: int  # the first entry's
    end: int  # the address after the last
    dtype: torch.dtype
    strides: Shape  # in entries

    def overlaps(self, other: "Access") -> bool:
        """Say whether the two may share an entry. Two columns of a matrix do not."""
        if self.end <= other.start or other.end <= self.start:
            return False
        size = self.dtype.itemsize
        period = size * math.gcd(*self.strides, *other.strides)
        if size != other.dtype.itemsize or not period:
            return True
        return not size <= (self.start - other.start) % period <= period - size


def access_to(tensor: Tensor, shape: Sequence[int] | None = None) -> Access:
    """Return the access to a tensor, broadcast to any `shape`. An axis of one has no stride."""
    strides = [0] * (len(shape) - tensor.ndim) if shape else []
    last = 0
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        strides.append(stride if size > 1 else 0)
        last += (size - 1) * stride
    start = tensor.data_ptr()
    end = start + (last + 1) * tensor.dtype.itemsize if tensor.numel() else start
    return Access(address(tensor), start, end, tensor.dtype, tuple(strides))


@dataclass(eq=False)
class Statement:
    """Computes a value at each point of a shape, and writes it to the target.

    A reduction combines the values along the axes on which the target has no stride.
    """

    shape: Shape
    target: Access
    value: Value
    loads: dict[Value, Access]
    reduction: str | None  # "sum", "max" or "min"

    def reads(self) -> list[Access]:
        return list(self.loads.values())

    def writes(self) -> list[Access]:
        return [self.target]

    def reduced_axes(self) -> list[int]:
        return [axis for axis, stride in enumerate(self.target.strides) if not stride]

    def reshaped(self, shape: Shape, axes: Sequence[tuple[int, int]]) -> "Statement":
        """Go over the same points as another shape.

        One step along each new axis is some steps along an old one: `axes` has its index, and how
        many.
        """

        def anew(access: Access) -> Access:
            strides = tuple(access.strides[axis] * steps for axis, steps in axes)
            return access._replace(strides=strides)

        loads = {value: anew(access) for value, access in self.loads.items()}
        return Statement(shape, anew(self.target), self.value, loads, self.reduction)

    def coalesced(self) -> "Statement":
        """Drop the axes of one, and join those that every access walks as if they were one."""
        columns = list(zip(*(each.strides for each in (self.target, *self.reads())), strict=True))
        sizes: list[int] = []
        axes: list[int] = []
        for axis, size in enumerate(self.shape):
            if size == 1:
                continue
            if axes and columns[axes[-1]] == tuple(size * each for each in columns[axis]):
                sizes[-1] *= size
                axes[-1] = axis
            else:
                sizes.append(size)
                axes.append(axis)
        return self.reshaped(tuple(sizes), [(axis, 1) for axis in axes])


@dataclass(eq=False)
class Loop:
    """Statements of one shape, which run one after the other at each of its points."""

    statements: list[Statement]
    unstored: frozenset[int] = frozenset()  # the storages whose values nothing later reads

    @property
    def shape(self) -> Shape:
        return self.statements[0].shape

    def reads(self) -> list[Access]:
        """List what it reads from memory, which leaves out what it has just computed."""
        found: dict[Access, None] = {}
        computed = set()
        for statement in self.statements:
            found |= {each: None for each in statement.reads() if each not in computed}
            computed.add(statement.target)
        return list(found)

    def writes(self) -> list[Access]:
        targets = dict.fromkeys(statement.target for statement in self.statements)
        return [target for target in targets if target.storage not in self.unstored]


@dataclass(eq=False)
class Product:
    """out = bias + left @ right, for matrices with any leading axes."""

    shape: Shape  # (..., rows, columns)
    depth: int
    out: Access
    left: Access
    right: Access  # each of its rows is contiguous
    bias: Access | None

    def reads(self) -> list[Access]:
        return [self.left, self.right, *([self.bias] if self.bias else [])]

    def writes(self) -> list[Access]:
        return [self.out]


@dataclass(eq=False)
class Transposition:
    """Copies matrices whose columns are contiguous to ones whose rows are, in square blocks."""

    shape: Shape  # (..., rows, columns), each a multiple of a vector's lanes
    out: Access
    source: Access

    def reads(self) -> list[Access]:
        return [self.source]

    def writes(self) -> list[Access]:
        return [self.out]


@dataclass(eq=False)
class Stop:
    """Ends the replay with `CheckFailed` if a flag is set."""

    flag: Access

    def reads(self) -> list[Access]:
        return [self.flag]

    def writes(self) -> list[Access]:
        return []


@dataclass(eq=False)
class InTorch:
    """An operation that torch replays."""

    operation: Operation

    def reads(self) -> list[Access]:
        return list(map(access_to, self.operation.inputs()))

    def writes(self) -> list[Access]:
        return list(map(access_to, [*self.operation.written(), *tensors_in(self.operation.result)]))


Step = Loop | Product | Transposition | Stop | InTorch
