"""Replay a tape on one minibatch after another, in one call."""

from collections.abc import Callable, Sequence

import numpy as np

from ...trees import Array
from .assembly import Assembly, Index, Register, Registers
from .calls import Call, Calls
from .executable import Executable

# The places of a copying kernel's arguments.
_TO, _FROM, _COUNT, _ORDER = range(4)
_INDEX_BYTES = 8


class MinibatchLoop:
    """Each round takes its rows into the tape's `inputs`, replays it, and keeps its `result`."""

    def __init__(self, executable: Executable, inputs: Sequence[Array], result: Array) -> None:
        assert executable.calls is not None
        self._memory = executable, inputs  # which the calls have only the addresses of
        self._size = len(inputs[0])
        self._result = result
        self._calls = Calls([*map(_taking, inputs), *executable.calls, _keeping(result)])
        *self._takes, self._keep = self._calls.arguments
        del self._takes[len(inputs) :]
        for arguments in (*self._takes, self._keep):
            arguments[_COUNT] = self._calls.count_address

    def run(self, columns: Sequence[Array], order: Array, count: Callable[[int], None]) -> Array:
        """Return a result for each whole minibatch of `order`, up to one that fails a check.

        The columns are contiguous, and have the inputs' dtypes and shapes of rows. `count` is told
        how many there were, even if a signal's handler raises.
        """
        order = np.ascontiguousarray(order, np.int64)
        if order.view(np.uint64).max() >= min(map(len, columns)):
            raise IndexError("a minibatch names a row that its columns do not have")
        results = np.empty((len(order) // self._size, *self._result.shape), self._result.dtype)
        indices = order.ctypes.data
        for arguments, column in zip(self._takes, columns, strict=True):
            arguments[_FROM] = column.ctypes.data
            arguments[_ORDER] = indices
        self._keep[_TO] = results.ctypes.data
        return results[: self._calls.repeat(len(results), count)]


def _taking(batch: Array) -> Call:
    code = Assembly()
    row_bytes = batch.nbytes // len(batch)
    indices = code.moved(code.argument(_ORDER), (_round(code), len(batch) * _INDEX_BYTES))

    def take_row(row: Index, _: Registers) -> Registers:
        index = code.compute("i64", f"load i64, {code.moved(indices, (row, _INDEX_BYTES))}")
        source = code.moved(code.argument(_FROM), (index, row_bytes))
        _copy(code, code.moved(code.argument(_TO), (row, row_bytes)), source, row_bytes)
        return ()

    code.loop(len(batch), take_row)
    return Call(code.source(), [batch.ctypes.data, 0, 0, 0])


def _keeping(result: Array) -> Call:
    code = Assembly()
    to = code.moved(code.argument(_TO), (_round(code), result.nbytes))
    _copy(code, to, code.argument(_FROM), result.nbytes)
    return Call(code.source(), [0, result.ctypes.data, 0])


def _round(code: Assembly) -> Register:
    return code.compute("i64", f"load i64, {code.argument(_COUNT)}")


def _copy(code: Assembly, to: Register, source: Register, size: int) -> None:
    is_volatile = Register("i1", "false")
    code.call("void", "llvm.memcpy.p0.p0.i64", to, source, Register("i64", str(size)), is_volatile)
