"""Pickled messages over a pair of pipes. It is on the path of every env step, so it is lean."""

import os
import pickle
import select
import struct
from os import sched_yield
from typing import Any

_LENGTH = struct.Struct("Q")
_HEADER, _unpack = _LENGTH.size, _LENGTH.unpack_from
_SPINS = range(200)


def encode(message: object) -> bytes:
    try:
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError):
        import cloudpickle  # for lambdas and local classes; most workers never need it

        body = cloudpickle.dumps(message)
    return _LENGTH.pack(len(body)) + body


class Channel:
    def __init__(self, read_fd: int, write_fd: int) -> None:
        self._read_fd, self._write_fd = read_fd, write_fd
        self._pending = b""
        poll = select.poll()
        poll.register(read_fd, select.POLLIN)
        self._poll = poll.poll

    def send(self, message: object) -> None:
        self.send_encoded(encode(message))

    def send_encoded(self, data: bytes) -> None:
        sent = os.write(self._write_fd, data)
        while sent < len(data):
            sent += os.write(self._write_fd, memoryview(data)[sent:])

    def ready(self, seconds: float) -> bool:
        """Wait up to `seconds` for a message to begin."""
        return bool(self._pending or self._poll(seconds * 1000))

    def linger(self) -> bool:
        """`ready`, for a message that is due very soon.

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
        """The next message, or `EOFError` once the other end has gone."""
        data = self._pending or os.read(self._read_fd, 400)
        if len(data) < _HEADER:
            data = self._read_up_to(_HEADER, data)
        end = _HEADER + _unpack(data)[0]
        if len(data) < end:
            data = self._read_up_to(end, data)
        self._pending = data[end:]
        return pickle.loads(data[_HEADER:end])

    def close(self) -> None:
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
