"""Drop the steps that nothing needs, and fuse loops, so that their values stay in registers.

`temporaries` are the storages that do not outlast a replay.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from operator import mul
from typing import NamedTuple

from .machine import LANES
from .steps import Access, InTorch, Loop, Shape, Statement, Step, Stop

_SMALL = 512  # points, up to which loops are fused even if they have nothing in common
_MOST_STATEMENTS = 64


class _Use(NamedTuple):
    access: Access
    place: int  # the index of the step


def fused(steps: Sequence[Step], temporaries: Collection[int]) -> list[Step]:
    """Return steps with the same effect. Each loop that is given has one statement."""
    schedule = _Schedule(temporaries)
    for step in _without_dead(steps, temporaries):
        schedule.add(step)
    ordered = [*schedule.first, *schedule.steps]
    read_later: set[int] = set()
    for step in reversed(ordered):
        if isinstance(step, Loop):
            written = (each.storage for each in step.writes() if each.storage in temporaries)
            step.unstored = frozenset(written) - read_later
        read_later.update(access.storage for access in step.reads())
    return ordered


def _without_dead(steps: Sequence[Step], temporaries: Collection[int]) -> list[Step]:
    read_later: set[int] = set()
    kept = []
    for step in reversed(steps):
        written = (access.storage for access in step.writes())
        is_needed = any(each in read_later or each not in temporaries for each in written)
        if is_needed or isinstance(step, Stop | InTorch):
            kept.append(step)
            read_later.update(access.storage for access in step.reads())
    return kept[::-1]


class _Schedule:
    """Puts each statement in the first loop that can take it, and any other step at the end."""

    def __init__(self, temporaries: Collection[int]) -> None:
        self.first: list[Step] = []  # draws that need nothing, so that the rest can be one call
        self.steps: list[Step] = []
        self._temporaries = temporaries
        # By the storage if it is a temporary. Any two others may be on the same memory.
        self._reads: defaultdict[int | None, list[_Use]] = defaultdict(list)
        self._writes: defaultdict[int | None, list[_Use]] = defaultdict(list)
        self._may_fail = -1  # the latest step that may, before which nothing lasting must change
        self._has_drawn = False

    def add(self, step: Step) -> None:
        """Add the next step of the tape."""
        reads = step.reads()
        writes = step.writes()
        needed = max(
            -1,
            self._latest(self._writes, [*reads, *writes]),
            self._latest(self._reads, writes),
        )
        lasts = any(access.storage not in self._temporaries for access in writes)
        if isinstance(step, InTorch) and step.operation.draws:
            if needed < 0 and not (self._has_drawn or lasts):
                self.first.append(step)
                return
            self._has_drawn = True
        place = None
        if isinstance(step, Loop):
            place = self._join(step.statements[0], needed, self._may_fail if lasts else -1)
        if place is None:
            place = len(self.steps)
            self.steps.append(step)
        if isinstance(step, Stop | InTorch):
            self._may_fail = place
        for uses, accesses in (self._reads, reads), (self._writes, writes):
            for access in accesses:
                uses[self._key(access)].append(_Use(access, place))

    def _key(self, access: Access) -> int | None:
        return access.storage if access.storage in self._temporaries else None

    def _latest(self, uses: dict[int | None, list[_Use]], accesses: Sequence[Access]) -> int:
        places = (
            use.place
            for access in accesses
            for use in uses[self._key(access)]
            if use.access.overlaps(access)
        )
        return max(places, default=-1)

    def _join(self, statement: Statement, needed: int, barrier: int) -> int | None:
        """Add a statement to a loop, and return that one's place."""
        is_small = math.prod(statement.shape) <= _SMALL
        last = len(self.steps) - 1 if is_small else needed
        for place in range(max(needed, barrier + 1), last + 1):
            loop = self.steps[place]
            if isinstance(loop, Loop) and (statements := _together(loop, statement)):
                loop.statements = statements
                return place
        return None


def _together(loop: Loop, statement: Statement) -> list[Statement] | None:
    """Return a loop's statements and one more, in one shape, if they can run as one loop."""
    shape = _common_shape(loop.shape, statement.shape)
    if shape is None or len(loop.statements) == _MOST_STATEMENTS:
        return None
    statements = [_refined(each, shape) for each in loop.statements]
    last = _refined(statement, shape)
    for earlier in statements:
        if earlier.reduction and last.reduction and earlier.reduced_axes() != last.reduced_axes():
            return None
        if _disturbs(earlier, [last.target, *last.reads()]) or _disturbs(
            last, [earlier.target, *earlier.reads()]
        ):
            return None
    return [*statements, last]


def _disturbs(statement: Statement, accesses: Sequence[Access]) -> bool:
    """Say whether it writes, at one point, what any of them reaches at another."""
    target = statement.target
    return any(
        target.overlaps(each) and (statement.reduction or each != target) for each in accesses
    )


def _common_shape(first: Shape, second: Shape) -> Shape | None:
    """Return the one that splits the other's axes, unless its vectors would be part empty."""
    if first == second:
        return first
    coarse, fine = sorted((first, second), key=len)
    if math.prod(coarse) != math.prod(fine) or fine[-1] % LANES:
        return None
    return fine if set(_blocks(coarse)) <= set(_blocks(fine)) else None


def _blocks(shape: Shape) -> list[int]:
    """Return, for each axis, how many points one step along it passes."""
    return list(itertools.accumulate(reversed(shape[1:]), mul, initial=1))[::-1]


def _refined(statement: Statement, shape: Shape) -> Statement:
    if statement.shape == shape:
        return statement
    coarse = _blocks(statement.shape)
    axes = []
    for block in _blocks(shape):
        axis = next(axis for axis, own in enumerate(coarse) if own <= block)
        axes.append((axis, block // coarse[axis]))
    return statement.reshaped(shape, axes)
