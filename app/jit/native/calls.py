"""Call many kernels, each with its arguments, in one call from Python."""

import ctypes
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .machine import Source, compiled

_Function = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)

# Its array has how many times to go through the calls, how often it has, and then each call's
# kernel and array, up to a zero. A kernel that returns anything but 0 ends it.
_RUNNER = Source(
    """entry:
  %times = load i64, ptr %arguments
  %done = getelementptr i64, ptr %arguments, i64 1
  %first = getelementptr i64, ptr %arguments, i64 2
  br label %round
round:
  %count = phi i64 [0, %entry], [%more, %finished]
  store i64 %count, ptr %done
  %is_over = icmp eq i64 %count, %times
  br i1 %is_over, label %over, label %next
next:
  %call = phi ptr [%first, %round], [%following, %calling]
  %kernel = load ptr, ptr %call
  %is_last = icmp eq ptr %kernel, null
  br i1 %is_last, label %finished, label %calling
calling:
  %cell = getelementptr i64, ptr %call, i64 1
  %array = load ptr, ptr %cell
  %status = call i32 %kernel(ptr %array)
  %following = getelementptr i64, ptr %call, i64 2
  %goes_on = icmp eq i32 %status, 0
  br i1 %goes_on, label %next, label %stopped
finished:
  %more = add i64 %count, 1
  br label %round
stopped:
  ret i32 %status
over:
  ret i32 0"""
)


class Call(NamedTuple):
    """A kernel, and the numbers that it is given."""

    source: Source
    arguments: Sequence[int]


class Calls:
    """Calls that run in order. The memory that their arguments name must outlive it."""

    def __init__(self, calls: Sequence[Call]) -> None:
        runner, *kernels = compiled([_RUNNER, *(call.source for call in calls)])
        self.arguments = [np.array(call.arguments, np.uint64) for call in calls]
        cells = [1, 0]
        for kernel, array in zip(kernels, self.arguments, strict=True):
            cells += [kernel, array.ctypes.data]
        self._cells = np.array([*cells, 0], np.uint64)
        self._address = self._cells.ctypes.data
        self._runner = _Function(runner)
        self.count_address = self._address + self._cells.itemsize  # of the rounds that are done

    def run(self) -> bool:
        """Go through them once. Return whether a kernel has stopped that."""
        return bool(self._runner(self._address))

    def repeat(self, times: int, count: Callable[[int], None]) -> int:
        """Go through them again and again. Return how many rounds were not stopped.

        `count` is told that too, even if a Ctrl-C has come meanwhile.
        """
        self._cells[:2] = times, 0
        try:
            self.run()
        finally:
            self._cells[0] = 1
            if done := int(self._cells[1]):
                count(done)
        return done


def compile_together(calls: Sequence[Call]) -> None:
    """Compile kernels that several `Calls` will need, since LLVM has a cost for each batch."""
    compiled([_RUNNER, *(call.source for call in calls)])
