"""Stop cleanly on SIGINT, SIGTERM and SIGHUP, and exit even if threads are left running."""

import atexit
import contextlib
import logging
import math
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator

from ..errors import Stopped

log = logging.getLogger(__name__)

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# What `checkpoint.grace=auto` gives after a SIGTERM from outside, since `docker stop` allows 10.
_GRACE_SECONDS = 8.0
# How long a stop waits for the update that is under way, before it saves the one before.
_FINISH_SECONDS = 3.0
_TICK_SECONDS = 0.05
_EXIT_SECONDS = 3.0  # for leftover threads to end, and then for the exit handlers

_wakeup: int | None = None  # the pipe through which a `GracePeriod`'s thread hears of signals


class Handlers:
    """The handlers that the stop signals have now, for when a library has put in its own."""

    def __init__(self) -> None:
        self._handlers = {number: signal.getsignal(number) for number in _SIGNALS}

    def reinstall(self) -> bool:
        """Put them back, and say whether Python had others. Native code's cannot be seen."""
        if threading.current_thread() is not threading.main_thread():
            return False
        were_replaced = False
        for number, handler in self._handlers.items():
            if handler is not None:
                were_replaced |= signal.signal(number, handler) is not handler
        if _wakeup is not None:  # asyncio takes it for its own handlers
            signal.set_wakeup_fd(_wakeup)
        return were_replaced


@contextlib.contextmanager
def handling(handler: Callable[[int], None]) -> Iterator[None]:
    """Call `handler` on a stop signal within the block. Off the main thread it does nothing."""
    before = {}
    if threading.current_thread() is threading.main_thread():
        for number in _SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                before[number] = signal.signal(number, lambda number, _: handler(number))
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raise `TimeoutError` in a block that takes too long. Off the main thread it does nothing."""
    in_use = signal.getitimer(signal.ITIMER_REAL)[0]
    if in_use or threading.current_thread() is not threading.main_thread():
        yield
        return

    def expire(*_: object) -> None:
        raise TimeoutError(f"It did not end in {seconds:g} s. BERTH_PATIENCE sets twice that time.")

    earlier = signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)


def stop_now(number: int) -> None:
    """Raise `Stopped`. It is the handler for work that has nothing to save."""
    raise Stopped(number)


class StopRequest:
    """Remembers a signal, for work that stops at its next `check()`."""

    def __init__(self) -> None:
        self.number: int | None = None

    def check(self) -> None:
        """Raise `Stopped` if a signal has arrived."""
        if self.number is not None:
            raise Stopped(self.number)

    def receive(self, number: int) -> None:
        """Handle a signal by remembering it."""
        # Only a second Ctrl-C stops at once: a scheduler and a launcher may each send a SIGTERM.
        if self.number is not None and number == signal.SIGINT:
            raise Stopped(number)
        self.number = self.number or number


class GracePeriod(StopRequest):
    """After a signal, sees to it that the work is saved and that the process ends.

    The main thread should `check()`. A thread keeps the time, since the main one may be deep in a
    compiler or a stuck env: it then saves by itself, and calls `on_expiry` before it ends the
    process. Every file is written atomically, so that may be at any moment.
    """

    def __init__(self, on_expiry: Callable[[Stopped], None], asked: Callable[[], bool]) -> None:
        """`asked` says whether a SIGTERM is Berth's own, which nothing presses to end in time."""
        super().__init__()
        self._seconds: float | None = 0.0  # until training begins, there is nothing to save
        self._on_expiry, self._asked = on_expiry, asked
        self._save: Callable[[], bool] = lambda: False
        self._signalled_at = math.inf
        self._interrupts = False  # whether the next signal raises
        self._heeded = False  # whether the main thread is on its way out

    def protect(self, seconds: float | None, save: Callable[[], bool]) -> None:
        """Allow `seconds` from now on; None is `checkpoint.grace=auto`.

        `save` is called if the main thread does not stop, until it returns True.
        """
        self._seconds, self._save = seconds, save

    def is_overdue(self, factor: float = 1.0) -> bool:
        """Say whether a stop has waited long enough for the current update."""
        patience = min(_FINISH_SECONDS, (self._seconds or math.inf) * 0.4)
        return time.monotonic() - self._signalled_at > patience * factor

    def check(self) -> None:
        self._heeded = self._heeded or self.number is not None
        super().check()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Handle stop signals, and enforce the grace period, within the block."""
        global _wakeup
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        watcher = threading.Thread(target=self._watch, args=[reader], daemon=True)
        watcher.start()
        # A process that an env forks must not pass its own signals on to this one.
        os.register_at_fork(after_in_child=_forget_handlers)
        earlier = signal.set_wakeup_fd(writer)
        _wakeup = writer
        try:
            with handling(self.receive):
                yield
        finally:
            _wakeup = None
            signal.set_wakeup_fd(earlier)
            os.write(writer, b"\0")
            watcher.join()
            os.close(reader)
            os.close(writer)

    def receive(self, number: int) -> None:
        """Remember the signal. The watching thread deals with a second Ctrl-C."""
        self.number = self.number or number
        if self._interrupts:
            self._interrupts = False
            self.check()

    def _watch(self, reader: int) -> None:
        first, deadline, saved_at = 0, math.inf, None
        poll = select.poll()
        poll.register(reader, select.POLLIN)
        while time.monotonic() < deadline:
            if poll.poll(_TICK_SECONDS * 1000 if first else None):
                [number] = os.read(reader, 1)
                if number == 0:
                    return
                if first and number == signal.SIGINT:
                    break
                if not first and number in _SIGNALS:
                    first, self._signalled_at = number, time.monotonic()
                    deadline = self._signalled_at + self._allowed(number)
            elif saved_at is None and self.is_overdue(1.3) and self._save():
                saved_at = time.monotonic()
                self._interrupt()
            elif saved_at and not self._heeded and time.monotonic() > saved_at + _EXIT_SECONDS:
                break
        try:
            self._on_expiry(Stopped(first))
        finally:
            os._exit(128 + first)

    def _allowed(self, number: int) -> float:
        if self._seconds is not None:
            return self._seconds
        return _GRACE_SECONDS if number == signal.SIGTERM and not self._asked() else math.inf

    def _interrupt(self) -> None:
        """Have the main thread leave what it waits for, so that envs and trackers are closed."""
        if not self._heeded:
            self._interrupts = True
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _forget_handlers() -> None:
    global _wakeup
    _wakeup = None
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def exit_despite_threads(code: int) -> None:
    """Force an exit soon if non-daemon threads or processes, such as an env's, are still running.

    Python would wait for them for ever, and the process would keep its GPU and lease.
    """
    if _stragglers():
        threading.Thread(target=_force_exit, args=[code], daemon=True).start()


def _stragglers() -> list[str]:
    others = (t for t in threading.enumerate() if t is not threading.main_thread() and not t.daemon)
    names = [f"the thread {thread.name}" for thread in others]
    if multiprocessing := sys.modules.get("multiprocessing"):
        children = multiprocessing.active_children()
        names += [f"the process {child.name}" for child in children if not child.daemon]
    return names


def _force_exit(code: int) -> None:
    time.sleep(_EXIT_SECONDS)
    if not (names := _stragglers()):
        return
    log.warning("Leaving without %s. Have the env end it in close().", " and ".join(names))
    if multiprocessing := sys.modules.get("multiprocessing"):
        for child in multiprocessing.active_children():
            child.kill()
    handlers = threading.Thread(target=atexit._run_exitfuncs, daemon=True)
    try:
        handlers.start()
        handlers.join(_EXIT_SECONDS)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code)
