"""Turn SIGINT and SIGTERM into `Stopped`, at a moment when it is safe to stop."""

import contextlib
import signal
from collections.abc import Iterator

from app.errors import Stopped


class StopRequest:
    """Inside `listening()` a signal raises at once; inside `deferred()`, at the next `check()`."""

    def __init__(self) -> None:
        self._number: int | None = None
        self._deferred = False

    def check(self) -> None:
        if self._number is not None:
            raise Stopped(self._number)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        before = {n: signal.signal(n, self._receive) for n in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        self._deferred = True
        try:
            yield
        finally:
            self._deferred = False

    def _receive(self, number: int, _frame: object) -> None:
        again, self._number = self._number is not None, number
        if again or not self._deferred:
            raise Stopped(number)
