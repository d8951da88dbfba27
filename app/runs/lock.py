"""A lock on a folder, which shows that its writer is alive and keeps a second one out."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

from app.errors import RequestError

_LOCK = ".lock"


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        fd = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise RequestError(
            f"Cannot write to {folder}: {error.strerror}. Choose another folder with "
            "hydra.run.dir, or for a sweep hydra.sweep.dir."
        ) from None
    try:
        for _ in range(20):  # `in_use` holds the lock for an instant
            if try_lock(fd, fcntl.LOCK_EX):
                break
            time.sleep(0.02)
        else:
            raise RequestError(f"{folder} is in use by another process. Stop that one first.")
        yield
    finally:
        os.close(fd)


def in_use(folder: Path) -> bool:
    try:
        with (folder / _LOCK).open("rb") as file:
            return not try_lock(file.fileno(), fcntl.LOCK_SH)
    except OSError:
        return False


def try_lock(fd: int, kind: int) -> bool:
    try:
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # a file system without locks, as Lustre can be, must not stop a run
    return True
