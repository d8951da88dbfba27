"""Stop cleanly on SIGINT, SIGTERM and SIGHUP, and exit even if threads are left running."""

import atexit
import contextlib
import logging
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
# What `checkpoint.grace=auto` gives a single run, since `docker stop` allows 10.
_GRACE_SECONDS = 8.0
_EXIT_SECONDS = 3.0  # for leftover threads to end, and then for the exit handlers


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
    """After a signal, gives the main thread `seconds` to stop, and then ends the process.

    It calls `on_expiry` first. A thread keeps the time, since the main one may be deep in a
    compiler or a stuck env. Every file is written atomically, so the process may end at any moment.
    """

    def __init__(self, on_expiry: Callable[[Stopped], None]) -> None:
        super().__init__()
        # Until training begins, there is nothing to save. None is `checkpoint.grace=auto`.
        self.seconds: float | None = 0.0
        self._on_expiry = on_expiry

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Handle stop signals, and enforce the grace period, within the block."""
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        watcher = threading.Thread(target=self._watch, args=[reader], daemon=True)
        watcher.start()
        # A process that an env forks must not pass its own signals on to this one.
        os.register_at_fork(after_in_child=_forget_handlers)
        earlier = signal.set_wakeup_fd(writer)
        try:
            with handling(self.receive):
                yield
        finally:
            signal.set_wakeup_fd(earlier)
            os.write(writer, b"\0")
            watcher.join()
            os.close(reader)
            os.close(writer)

    def receive(self, number: int) -> None:
        """Remember the signal. The watching thread deals with a second Ctrl-C."""
        self.number = self.number or number

    def _watch(self, reader: int) -> None:
        first, deadline = 0, None
        poll = select.poll()
        poll.register(reader, select.POLLIN)
        while poll.poll(deadline and max(0, deadline - time.monotonic()) * 1000):
            [number] = os.read(reader, 1)
            if number == 0:
                return
            if first and number == signal.SIGINT:
                break
            if not first and number in _SIGNALS:
                seconds = _GRACE_SECONDS if self.seconds is None else self.seconds
                first, deadline = number, time.monotonic() + seconds
        try:
            self._on_expiry(Stopped(first))
        finally:
            os._exit(128 + first)


def _forget_handlers() -> None:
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
