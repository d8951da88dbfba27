"""What runs in a child process: build one object, then answer calls of its methods."""

import contextlib
import faulthandler
import fcntl
import os
import pickle
import select
import signal
import struct
import sys
import traceback
from os import sched_yield
from typing import Any

from .signals import exit_despite_threads

STACK_SIGNAL = signal.SIGUSR1
_LENGTH = struct.Struct("Q")
_HEADER, _unpack = _LENGTH.size, _LENGTH.unpack_from
_SPINS = range(200)
CLOSING = "the child has begun to close"


def encode(message: object) -> bytes:
    """Pickle a message, with its length in front."""
    try:
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError):
        body = b""
    # For lambdas, local classes and what a script defines. Most workers never need it.
    if not body or b"__main__" in body:
        from .pickling import dumps

        body = dumps(message)
    return _LENGTH.pack(len(body)) + body


class Channel:
    """One end of a pair of pipes that carry pickled messages between two processes."""

    def __init__(self, read_fd: int, write_fd: int) -> None:
        self._read_fd, self._write_fd = read_fd, write_fd
        self._pending = b""
        self._outgoing: tuple[memoryview, list[int]] | None = None  # and how much has been written
        poll = select.poll()
        poll.register(read_fd, select.POLLIN)
        self._poll = poll.poll

    def send(self, message: object) -> None:
        """Send a message."""
        self.send_encoded(encode(message))

    def send_encoded(self, data: bytes) -> None:
        """Send a message that `encode` has prepared. One that Ctrl-C cut short is ended first."""
        if self._outgoing:
            self._flush(*self._outgoing)
        if len(data) <= select.PIPE_BUF:  # which is written whole or not at all
            os.write(self._write_fd, data)
        else:
            self._outgoing = memoryview(data), []
            self._flush(*self._outgoing)

    def _flush(self, data: memoryview, counts: list[int]) -> None:
        while (sent := sum(counts)) < len(data):
            # In one call, so that no interrupt comes between the write and the note of it.
            counts.extend(map(os.write, [self._write_fd], [data[sent:]]))
        self._outgoing = None

    def ready(self, seconds: float) -> bool:
        """Wait up to `seconds` for a message to begin."""
        return bool(self._pending or self._poll(seconds * 1000))

    def linger(self) -> bool:
        """Poll for a message that is due very soon, and return whether it has begun.

        Waking a sleeping process can cost more than an env's step, so this stays awake for about
        half a millisecond, giving way to any other process that wants the core.
        """
        poll = self._poll
        for _ in _SPINS:
            if poll(0):
                return True
            sched_yield()
        return False

    def receive(self) -> Any:
        """Wait for the next message. Raise `EOFError` once the other end has closed."""
        data = self._pending or os.read(self._read_fd, 400)
        if len(data) < _HEADER:
            data = self._read_up_to(_HEADER, data)
        end = _HEADER + _unpack(data)[0]
        if len(data) < end:
            data = self._read_up_to(end, data)
        self._pending = data[end:]
        return pickle.loads(data[_HEADER:end])

    def receive_bytes(self) -> bytes:
        """Return whatever comes next, which need not be a message. It is empty once all has."""
        data, self._pending = self._pending, b""
        return data or os.read(self._read_fd, 2**16)

    def close(self) -> None:
        """Close both pipes."""
        os.close(self._read_fd)
        os.close(self._write_fd)

    def _read_up_to(self, size: int, start: bytes) -> bytes:
        data = bytearray(start)
        while len(data) < size:
            chunk = os.read(self._read_fd, min(size - len(data), 2**16))
            if not chunk:
                raise EOFError
            data += chunk
        return bytes(data)


class ChildError(Exception):
    """An exception in another process, with the traceback that it had there."""

    def __init__(self, trace: str, pickled: bytes | None) -> None:
        super().__init__(trace, pickled)
        self.trace, self._pickled = trace, pickled

    @classmethod
    def of(cls, error: BaseException) -> "ChildError":
        """Wrap an exception so that it can be sent to the parent."""
        pickled = None
        with contextlib.suppress(Exception):
            pickled = pickle.dumps(error)
        return cls("".join(traceback.format_exception(error)).rstrip(), pickled)

    def original(self) -> BaseException:
        """Return the exception itself, or a `RuntimeError` if it did not survive pickling."""
        with contextlib.suppress(Exception):
            error: BaseException = pickle.loads(self._pickled or b"")
            return error
        return RuntimeError(self.trace.splitlines()[-1])

    def __str__(self) -> str:
        return f"\n{self.trace}"


def main() -> None:
    """Serve the parent until it closes the channel. This is a child's entry point."""
    read_fd, write_fd, lifeline, stacks = fds = [int(fd) for fd in sys.argv[2:6]]
    for fd in fds:
        os.set_inheritable(fd, False)
    _die_with_parent(lifeline)
    faulthandler.enable()
    faulthandler.register(STACK_SIGNAL, stacks)
    channel = Channel(read_fd, write_fd)
    with contextlib.suppress(EOFError, BrokenPipeError):
        sys.path[:], sys.argv[:], ignores_signals = channel.receive()
        if ignores_signals:
            # The parent decides when to stop. SIG_IGN would be inherited by what an env starts.
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, lambda *_: None)
        _serve(channel)
    exit_despite_threads(0)


def _serve(channel: Channel) -> None:
    try:
        build, arguments = channel.receive()
        held = build(*arguments)
    except Exception as error:
        channel.send(ChildError.of(error))
        return
    channel.send(None)
    while True:
        sched_yield()  # the parent may be waiting for this core
        channel.linger()
        try:
            method, arguments = channel.receive()
        except EOFError:
            return
        except Exception as error:  # the arguments could not be unpickled here
            channel.send(ChildError.of(error))
            continue
        if method == "close":
            with contextlib.suppress(BrokenPipeError):
                channel.send(CLOSING)
            held.close()
            return
        try:
            channel.send(held if method is None else getattr(held, method)(*arguments))
        except Exception as error:
            channel.send(ChildError.of(error))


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
