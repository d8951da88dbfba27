"""Pickled messages over a pair of pipes. It is on the path of every env step, so it is lean."""

import os
import pickle
import select
import struct
import time
from typing import Any

_HEADER = struct.Struct("Q")
# Waking a sleeping process can cost more than an env's step, so a reader stays awake this long,
# giving way to any other process that wants the core.
_SPIN_SECONDS = 0.0005


def encode(message: object) -> bytes:
    try:
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError):
        import cloudpickle  # for lambdas and local classes; most workers never need it

        body = cloudpickle.dumps(message)
    return _HEADER.pack(len(body)) + body


class Channel:
    def __init__(self, read_fd: int, write_fd: int) -> None:
        self._read_fd, self._write_fd = read_fd, write_fd
        self._pending = b""
        poll = select.poll()
        poll.register(read_fd, select.POLLIN)
        self._poll = poll.poll

    def fileno(self) -> int:
        return self._read_fd

    def send(self, message: object) -> None:
        self.send_encoded(encode(message))

    def send_encoded(self, data: bytes) -> None:
        sent = os.write(self._write_fd, data)
        while sent < len(data):
            sent += os.write(self._write_fd, memoryview(data)[sent:])

    def ready(self, seconds: float) -> bool:
        """Wait up to `seconds` for a message to begin."""
        if self._pending or self._poll(0):
            return True
        if seconds <= 0:
            return False
        until = time.perf_counter() + _SPIN_SECONDS
        while time.perf_counter() < until:
            os.sched_yield()
            if self._poll(0):
                return True
        return bool(self._poll(seconds * 1000))

    def receive(self) -> Any:
        """The next message, or `EOFError` once the other end has gone."""
        data = self._pending or os.read(self._read_fd, 4096)
        if len(data) < _HEADER.size:
            data = self._read_up_to(_HEADER.size, data)
        end = _HEADER.size + _HEADER.unpack_from(data)[0]
        if len(data) < end:
            data = self._read_up_to(end, data)
        self._pending = data[end:]
        return pickle.loads(data[_HEADER.size : end])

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
