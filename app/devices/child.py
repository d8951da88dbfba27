"""What runs in a child process: build one object, then answer calls of its methods."""

import contextlib
import faulthandler
import fcntl
import os
import pickle
import select
import signal
import sys
import traceback

from app.devices.channel import Channel
from app.devices.leaving import leave_soon

STACK_SIGNAL = signal.SIGUSR1


class Failure(Exception):
    """An exception in another process, with the traceback that it had there."""

    def __init__(self, trace: str, pickled: bytes | None) -> None:
        super().__init__(trace, pickled)
        self.trace, self._pickled = trace, pickled

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        pickled = None
        with contextlib.suppress(Exception):
            pickled = pickle.dumps(error)
        return cls("".join(traceback.format_exception(error)).rstrip(), pickled)

    def original(self) -> BaseException:
        """The exception itself, or a stand-in where it does not survive pickling."""
        with contextlib.suppress(Exception):
            error: BaseException = pickle.loads(self._pickled or b"")
            return error
        return RuntimeError(self.trace.splitlines()[-1])

    def __str__(self) -> str:
        return f"\n{self.trace}"


def main() -> None:
    read_fd, write_fd, lifeline, stacks = fds = [int(fd) for fd in sys.argv[2:6]]
    for fd in fds:
        os.set_inheritable(fd, False)
    _die_with_parent(lifeline)
    faulthandler.enable()
    faulthandler.register(STACK_SIGNAL, stacks)
    channel = Channel(read_fd, write_fd)
    with contextlib.suppress(EOFError, BrokenPipeError):
        sys.path[:], sys.argv[:], shielded = channel.receive()
        if shielded:
            # The parent decides when to stop. SIG_IGN would be inherited by what an env starts.
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, lambda *_: None)
        _serve(channel)
    leave_soon(0)


def _serve(channel: Channel) -> None:
    try:
        build, arguments = channel.receive()
        held = build(*arguments)
    except Exception as error:
        channel.send(Failure.of(error))
        return
    channel.send(None)
    while True:
        os.sched_yield()  # the parent may be waiting for this core
        channel.linger()
        try:
            method, arguments = channel.receive()
        except EOFError:
            return
        except Exception as error:  # the arguments could not be unpickled here
            channel.send(Failure.of(error))
            continue
        if method == "close":
            held.close()
            return
        try:
            channel.send(held if method is None else getattr(held, method)(*arguments))
        except Exception as error:
            channel.send(Failure.of(error))


def _die_with_parent(lifeline: int) -> None:
    """Have the kernel kill this process group when the parent's end of `lifeline` closes.

    It works while this process is stuck in native code, and takes what an env has started too.
    """
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    poll = select.poll()
    poll.register(lifeline, select.POLLIN)
    if poll.poll(0):
        sys.exit(1)  # the parent had gone already
