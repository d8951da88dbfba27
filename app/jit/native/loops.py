"""The kernel of a fused loop: nested loops, of which one takes a vector at a time."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch

from .assembly import Assembly, Index, Register, Registers, lanes_of, splat
from .machine import LANES
from .steps import Access, Loop, Statement
from .values import KINDS, Value, maximum, minimum, parts_of

_COMBINATIONS: dict[str | None, Callable[[Value, Value], Value]] = {
    "sum": Value.__add__,
    "max": maximum,
    "min": minimum,
}
_LONG_SUM = 256  # terms in a lane, beyond which float32 would lose too many digits
_SUM_IN_LANES = 8  # terms along the last axis, from which each lane sums a share of them
# Rough costs, in instructions.
_GATHERING = 16
_COMBINING_LANES = 8


class _Point(NamedTuple):
    """Where the loops are."""

    moves: tuple[tuple[int, Index, int], ...]  # each an axis, an index, and the points in a step
    lanes: int  # how many points follow it along the vector axis


def write_loop(code: Assembly, loop: Loop) -> None:
    """Write a loop's kernel."""
    _Writer(code, loop).write()


class _Writer:
    def __init__(self, code: Assembly, loop: Loop) -> None:
        self._code = code
        self._loop = loop
        self._stored = loop.writes()
        self._reductions = [each for each in loop.statements if each.reduction]
        self._reduced = self._reductions[0].reduced_axes() if self._reductions else []
        self._axis = min(reversed(self._vector_axes()), key=self._cost_along, default=None)
        self._terms = math.prod(loop.shape[axis] for axis in self._reduced)  # in each lane
        if self._axis in self._reduced:
            self._terms //= LANES

    def write(self) -> None:
        """The axes that are reduced are innermost, so that their totals stay in registers."""
        kept = [axis for axis in range(len(self._loop.shape)) if axis not in self._reduced]
        self._over(kept, _Point((), 1), (), self._reduce if self._reductions else self._compute)

    def _vector_axes(self) -> Sequence[int]:
        """A sum's order follows from its shape alone, so what it is fused with changes no bit."""
        shape = self._loop.shape
        axes = range(len(shape))
        if all(statement.reduction != "sum" for statement in self._reductions):
            return axes
        kept = [axis for axis in axes if axis not in self._reduced]
        if axes[-1] in self._reduced and (shape[-1] >= _SUM_IN_LANES or not kept):
            return axes[-1:]
        return kept

    def _cost_along(self, axis: int) -> int:
        shape = self._loop.shape
        points = math.prod(shape)
        accesses = [*self._loop.reads(), *self._stored]
        each = sum(_GATHERING if access.strides[axis] > 1 else 1 for access in accesses)
        each += sum(len(parts_of(statement.value)) for statement in self._loop.statements)
        cost = each * points // shape[axis] * math.ceil(shape[axis] / LANES)
        if axis in self._reduced:
            totals = points // math.prod(shape[each] for each in self._reduced)
            cost += _COMBINING_LANES * totals * len(self._reductions)
        return cost

    def _over(
        self,
        axes: Sequence[int],
        point: _Point,
        totals: Registers,
        body: Callable[[_Point, Registers], Registers],
    ) -> Registers:
        """Run `body` at each point along the axes, the vector axis last."""
        if not axes:
            return body(point, totals)
        axis, *inner = sorted(axes, key=lambda each: each == self._axis)
        size = self._loop.shape[axis]

        def within(step: int, lanes: int, index: Index, totals: Registers) -> Registers:
            return self._over(
                inner, _Point((*point.moves, (axis, index, step)), lanes), totals, body
            )

        if axis != self._axis:
            return self._code.loop(size, partial(within, 1, point.lanes), totals)
        totals = self._code.loop(size // LANES, partial(within, LANES, LANES), totals)
        return within(LANES, size % LANES, size // LANES, totals) if size % LANES else totals

    def _reduce(self, point: _Point, _: Registers) -> Registers:
        lanes = point.lanes
        if self._axis in self._reduced:
            lanes = min(LANES, 1 << (self._loop.shape[self._axis] - 1).bit_length())
        starts = [self._identity(statement, lanes) for statement in self._reductions]
        totals = self._over(self._reduced, point, starts, self._compute)
        for statement, total in zip(self._reductions, totals, strict=True):
            while lanes_of(total) > point.lanes:
                half = lanes_of(total) // 2
                low = self._code.shuffle(total, range(half))
                high = self._code.shuffle(total, range(half, 2 * half))
                total = self._combine(statement, low, high)
            if self._total_dtype(statement) != statement.target.dtype:
                total = self._code.convert("fptrunc", total, "float")
            self._store(statement.target, total, point)
        return ()

    def _compute(self, point: _Point, totals: Registers) -> Registers:
        """Run the statements. All loads come before any store, so a result may replace a source."""
        computed: dict[Access, Register] = {}
        terms = []
        for statement in self._loop.statements:
            loaded = {
                value: computed.get(access) or self._load(access, point)
                for value, access in statement.loads.items()
            }
            result = self._evaluate(statement.value, loaded, point.lanes)
            if statement.reduction:
                terms.append(result)
            else:
                computed[statement.target] = result
        for target, result in computed.items():
            self._store(target, result, point)
        return list(map(self._accumulate, self._reductions, totals, terms))

    def _accumulate(self, statement: Statement, total: Register, term: Register) -> Register:
        lanes = lanes_of(term)
        if self._total_dtype(statement) != statement.target.dtype:
            term = self._code.convert("fpext", term, "double")
        if lanes < lanes_of(total):
            picks = [min(lane, lanes) for lane in range(lanes_of(total))]
            term = self._code.shuffle(term, picks, self._identity(statement, lanes))
        return self._combine(statement, total, term)

    def _combine(self, statement: Statement, first: Register, second: Register) -> Register:
        operands = [Value("load", self._total_dtype(statement)) for _ in range(2)]
        registers = dict(zip(operands, (first, second), strict=True))
        return self._evaluate(
            _COMBINATIONS[statement.reduction](*operands), registers, lanes_of(first)
        )

    def _total_dtype(self, statement: Statement) -> torch.dtype:
        dtype = statement.target.dtype
        is_long = statement.reduction == "sum" and self._terms > _LONG_SUM
        return torch.float64 if is_long and dtype == torch.float32 else dtype

    def _identity(self, statement: Statement, lanes: int) -> Register:
        dtype = self._total_dtype(statement)
        numbers = {"sum": 0, "max": KINDS[dtype].lowest, "min": KINDS[dtype].highest}
        return splat(numbers[str(statement.reduction)], dtype, lanes)

    def _evaluate(self, value: Value, loaded: Mapping[Value, Register], lanes: int) -> Register:
        registers = dict(loaded)
        for part in parts_of(value):
            if part not in registers:
                operands = [registers[operand] for operand in part.operands]
                registers[part] = self._code.operate(part, operands, lanes)
        return registers[value]

    def _load(self, access: Access, point: _Point) -> Register:
        pointer = self._pointer(access, point)
        return self._code.load(access.dtype, pointer, point.lanes, self._stride(access))

    def _store(self, access: Access, value: Register, point: _Point) -> None:
        if access in self._stored:
            self._code.store(
                access.dtype, value, self._pointer(access, point), self._stride(access)
            )

    def _pointer(self, access: Access, point: _Point) -> Register:
        moves = ((index, step * access.strides[axis]) for axis, index, step in point.moves)
        return self._code.pointer(access, *moves)

    def _stride(self, access: Access) -> int:
        return 0 if self._axis is None else access.strides[self._axis]
