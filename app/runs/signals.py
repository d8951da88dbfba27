"""Turn SIGINT and SIGTERM into `Stopped`, at a moment when it is safe to stop."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from app.errors import Stopped


class StopRequest:
    """Inside `listening()` a signal raises at once; inside `deferred()`, at the next `check()`."""

    def __init__(self) -> None:
        self.number: int | None = None
        self._deferred = False

    def check(self) -> None:
        if self.number is not None:
            raise Stopped(self.number)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
            numbers.append(signal.SIGHUP)
        if threading.current_thread() is not threading.main_thread():
            numbers = []
        before = {number: signal.signal(number, self._receive) for number in numbers}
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
        # Only Ctrl-C insists: a scheduler and a launcher may each send a SIGTERM.
        insisting = self.number is not None and number == signal.SIGINT
        first, self.number = self.number is None, number
        if insisting or (first and not self._deferred):
            raise Stopped(number)
