"""A lock on a folder, which shows that its writer is alive and keeps a second one out.

Some cluster file systems have no `flock`, and on others it binds only one machine. So a writer also
keeps a heartbeat file, which decides wherever `flock` cannot.
"""

import contextlib
import fcntl
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path

from app.errors import RequestError
from app.runs.heartbeat import Heartbeat, beating, heartbeats

log = logging.getLogger(__name__)

_LOCK = ".lock"


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the folder's only writer until the block ends, or raise `RequestError`."""
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            fd = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
            stack.callback(os.close, fd)
            has_flock = _take_flock(fd, folder)
            own = stack.enter_context(beating(folder))
        except OSError as error:
            raise RequestError(
                f"Cannot write to {folder}: {error.strerror}. Choose another folder with "
                "hydra.run.dir, or for a sweep hydra.sweep.dir."
            ) from None
        # Of two that start together, at least one sees the other, since each looks only now.
        for other in heartbeats(folder):
            if other.path.name != own.path.name:
                _take_over(other, has_flock)
        yield


def in_use(folder: Path) -> bool:
    """Whether a live process, on any machine, is inside `locked(folder)`."""
    try:
        with (folder / _LOCK).open("rb") as file:
            free = _flock(file.fileno(), fcntl.LOCK_SH)
        return free is False or any(_may_live(other, bool(free)) for other in heartbeats(folder))
    except OSError:
        return False


def try_lock(fd: int, kind: int) -> bool:
    """False if another process holds the lock. A file system without locks gives True."""
    return _flock(fd, kind) is not False


def _flock(fd: int, kind: int) -> bool | None:
    """Whether the lock was taken, or None on a file system without locks."""
    try:
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


def _take_flock(fd: int, folder: Path) -> bool:
    for _ in range(20):  # `in_use` holds the lock for an instant
        if (taken := _flock(fd, fcntl.LOCK_EX)) is not False:
            return bool(taken)
        time.sleep(0.02)
    raise _refusal(folder)


def _may_live(writer: Heartbeat, has_flock: bool) -> bool:
    """`has_flock` says that we got the lock, which no live writer on this machine would allow."""
    return not (has_flock and writer.on_this_machine) and writer.seems_alive()


def _take_over(writer: Heartbeat, has_flock: bool) -> None:
    """Remove a dead writer's heartbeat. One that cannot be seen from here is watched for a beat."""
    last, told = writer.last_beat(), False
    while _may_live(writer, has_flock):
        if writer.is_visible or writer.last_beat() not in (last, None):
            raise _refusal(writer.path.parent)
        if not told:
            told = True
            log.info("Waiting to see whether a process elsewhere still has %s.", writer.path.parent)
        time.sleep(0.2)
    with contextlib.suppress(OSError):
        writer.path.unlink()


def _refusal(folder: Path) -> RequestError:
    return RequestError(f"{folder} is in use by another process. Stop that one first.")
