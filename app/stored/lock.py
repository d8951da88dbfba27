"""A lock on a folder, which shows that its writer is alive and keeps a second one out.

Some cluster file systems have no `flock`, and on others it binds only one machine. So a writer also
keeps touching an empty heartbeat file, which decides wherever `flock` cannot. The file's name says
who the writer is, so it is never half written and needs no room on the disk.

A writer is told to stop by a file that is named after its heartbeat. It then signals itself, so the
request works from any machine or container, and can never reach another process.
A sweep's launcher is told to stop one job in the same way.
"""

import contextlib
import fcntl
import logging
import os
import platform
import re
import secrets
import signal
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from ..errors import RequestError
from .followed import Followed

log = logging.getLogger(__name__)

_LOCK = ".lock"
BEAT_SECONDS = 5.0
_LISTEN_SECONDS = 0.2
# Well past the minute for which NFS may show an old time.
STALE_SECONDS = 120.0
_HEARTBEAT_NAME = re.compile(r"\.writer-(\w+)-(\d+)-(\d{1,9})-\w+")

asked_to_stop = threading.Event()  # set just before this process signals itself


@dataclass(frozen=True)
class Heartbeat:
    """A file that a folder's writer keeps touching, and the process that its name gives."""

    path: Path
    machine: str
    namespace: int  # of its process id
    pid: int

    @property
    def on_this_machine(self) -> bool:
        """Whether its process runs on this machine, though perhaps in another container."""
        return self.machine == _machine()

    @property
    def is_visible(self) -> bool:
        """Whether its process can be looked up from here."""
        return self.on_this_machine and self.namespace == _pid_namespace()

    def stop_request(self, job: int | str | None = None) -> Path:
        """Return the file that tells its process to save and stop, or to stop one of its jobs."""
        name = f".stop{self.path.name.removeprefix('.writer')}"
        return self.path.with_name(name if job is None else f"{name}.{job}")

    def take_job_stops(self) -> list[int]:
        """Remove the requests to stop one of its jobs, and return the jobs' numbers."""
        numbers = []
        with contextlib.suppress(OSError, ValueError):
            for request in self.path.parent.glob(self.stop_request("[0-9]*").name):
                request.unlink()
                numbers.append(int(request.suffix[1:]))
        return numbers

    def process(self) -> psutil.Process | None:
        """Return its process, if that can be seen to have the folder's lock open."""
        lock = str(self.path.with_name(_LOCK).resolve())
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.pid) if self.is_visible else None
            if process and any(file.path == lock for file in process.open_files()):
                return process
        return None

    def last_beat(self) -> float | None:
        """Return when the file was last touched, or None if it is gone."""
        try:
            with self.path.open("rb") as file:  # opening makes NFS ask its server
                return os.fstat(file.fileno()).st_mtime
        except OSError:
            return None

    def seems_alive(self) -> bool:
        """Return whether its process is alive, judging by the last beat if it is not visible."""
        if (last := self.last_beat()) is None:
            return False
        if not self.is_visible:
            return time.time() - last < STALE_SECONDS
        try:
            process = psutil.Process(self.pid)
            reused = process.create_time() > last + STALE_SECONDS
            return not reused and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:  # /proc may hide other users' processes
            return psutil.pid_exists(self.pid)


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
    """Return whether a live process, on any machine, is inside `locked(folder)`."""
    try:
        with (folder / _LOCK).open("rb") as file:
            free = _flock(file.fileno(), fcntl.LOCK_SH)
        return free is False or any(_may_live(other, bool(free)) for other in heartbeats(folder))
    except OSError:
        return False


def try_lock(fd: int, kind: int) -> bool:
    """Try to take a `flock`, and return False only if another process holds it.

    On a file system without locks it returns True.
    """
    return _flock(fd, kind) is not False


def _flock(fd: int, kind: int) -> bool | None:
    """Return whether the lock was taken, or None on a file system without locks."""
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
    """Return whether the writer may be alive. With `has_flock`, none on this machine can be."""
    return not (has_flock and writer.on_this_machine) and writer.seems_alive()


def _take_over(writer: Heartbeat, has_flock: bool) -> None:
    """Remove a dead writer's heartbeat, or raise if it is alive.

    A writer whose process cannot be seen from here is watched until it beats or goes stale.
    """
    last, told = writer.last_beat(), False
    while _may_live(writer, has_flock):
        if writer.is_visible or writer.last_beat() not in (last, None):
            raise _refusal(writer.path.parent)
        if not told:
            told = True
            log.info("Waiting to see whether a process elsewhere still has %s.", writer.path.parent)
        time.sleep(0.2)
    _remove(writer)


def _remove(writer: Heartbeat) -> None:
    with contextlib.suppress(OSError):
        writer.path.unlink()
        writer.take_job_stops()
        writer.stop_request().unlink()


def _refusal(folder: Path) -> RequestError:
    return RequestError(f"{folder} is in use by another process. Stop that with `berth stop`.")


def heartbeats(folder: Path) -> list[Heartbeat]:
    """List the heartbeats in the folder, of live writers and of killed ones."""
    names = filter(None, map(_HEARTBEAT_NAME.fullmatch, os.listdir(folder)))
    return [Heartbeat(folder / name[0], name[1], int(name[2]), int(name[3])) for name in names]


def take_job_stops(folder: Path) -> list[int]:
    """Return the jobs that the folder's writer has been asked to stop since the last call."""
    with contextlib.suppress(OSError):
        return [job for writer in heartbeats(folder) for job in writer.take_job_stops()]
    return []


@contextlib.contextmanager
def beating(folder: Path) -> Iterator[Heartbeat]:
    """Keep a heartbeat of this process in the folder until the block ends."""
    who = _machine(), _pid_namespace(), os.getpid()
    name = "-".join(map(str, (".writer", *who, secrets.token_hex(4))))
    own, ended = Heartbeat(folder.absolute() / name, *who), threading.Event()
    own.path.touch()
    followed = Followed(folder)

    def where_now() -> Heartbeat:
        return replace(own, path=followed.path / name)

    thread = threading.Thread(target=_beat, args=[where_now, ended], daemon=True)
    thread.start()
    try:
        yield own
    finally:
        ended.set()
        if os.getpid() == own.pid:  # and not a process that an env has forked
            thread.join()
            _remove(where_now())


def _beat(where_now: Callable[[], Heartbeat], ended: threading.Event) -> None:
    beaten_at, told = time.monotonic(), False
    while not ended.wait(min(_LISTEN_SECONDS, BEAT_SECONDS)):
        own = where_now()
        path = own.path
        if not told and os.path.exists(own.stop_request()):
            told = True
            asked_to_stop.set()
            os.kill(own.pid, signal.SIGTERM)
        if time.monotonic() - beaten_at < BEAT_SECONDS:
            continue
        beaten_at = time.monotonic()
        with contextlib.suppress(OSError):
            if path.exists():
                os.utime(path)
            elif any(other.path.name != path.name for other in heartbeats(path.parent)):
                # It was suspended, and taken for dead. To save now would overwrite the new writer.
                log.error("Another process has taken over %s, so this one ends.", path.parent)
                os._exit(1)


def _machine() -> str:
    """Identify the running kernel, which containers share whatever their host names."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return f"{zlib.crc32(boot.read_bytes() if boot.exists() else platform.node().encode()):08x}"


def _pid_namespace() -> int:
    link = Path("/proc/self/ns/pid")
    return link.stat().st_ino if link.exists() else 0
