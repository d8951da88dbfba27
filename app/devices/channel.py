"""Pickled messages over a pair of pipes. It is on the path of every env step, so it is lean."""

import os
import pickle
import select
from typing import Any

_HEADER = 8


class Channel:
    def __init__(self, read_fd: int, write_fd: int) -> None:
        self._read_fd, self._write_fd = read_fd, write_fd
        self._pending = bytearray()
        self._poll = select.poll()
        self._poll.register(read_fd, select.POLLIN)

    def fileno(self) -> int:
        return self._read_fd

    def send(self, message: object) -> None:
        try:
            body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        except (pickle.PicklingError, AttributeError, TypeError):
            import cloudpickle  # for lambdas and local classes; most workers never need it

            body = cloudpickle.dumps(message)
        self.send_pickled(body)

    def send_pickled(self, body: bytes) -> None:
        data = len(body).to_bytes(_HEADER, "little") + body
        sent = os.write(self._write_fd, data)
        while sent < len(data):
            sent += os.write(self._write_fd, memoryview(data)[sent:])

    def ready(self, seconds: float) -> bool:
        return bool(self._pending or self._poll.poll(seconds * 1000))

    def receive(self) -> Any:
        """The next message, or `EOFError` once the other end has gone."""
        pending = self._pending
        while len(pending) < (end := _HEADER + int.from_bytes(pending[:_HEADER], "little")):
            chunk = os.read(self._read_fd, 65536)
            if not chunk:
                raise EOFError
            pending += chunk
        body = pending[_HEADER:end]
        del pending[:end]
        return pickle.loads(body)

    def close(self) -> None:
        os.close(self._read_fd)
        os.close(self._write_fd)
