"""An empty file that a folder's writer keeps touching, to show that it lives without `flock`.

Its name says who the writer is, so it is never half written and needs no room on the disk.
"""

import contextlib
import logging
import os
import platform
import re
import secrets
import threading
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

log = logging.getLogger(__name__)

BEAT_SECONDS = 5.0
# Well past the minute for which NFS may show an old time.
STALE_SECONDS = 120.0
_NAME = re.compile(r"\.writer-(\w+)-(\d+)-(\d{1,9})-\w+")


@dataclass(frozen=True)
class Heartbeat:
    path: Path
    machine: str
    namespace: int  # of its process id
    pid: int

    @property
    def on_this_machine(self) -> bool:
        return self.machine == _machine()

    @property
    def is_visible(self) -> bool:
        """Whether its process can be looked up from here."""
        return self.on_this_machine and self.namespace == _pid_namespace()

    def last_beat(self) -> float | None:
        """When it was last touched, or None if it is gone."""
        try:
            with self.path.open("rb") as file:  # opening makes NFS ask its server
                return os.fstat(file.fileno()).st_mtime
        except OSError:
            return None

    def seems_alive(self) -> bool:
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


def heartbeats(folder: Path) -> list[Heartbeat]:
    """Those in the folder, of live writers and of killed ones."""
    names = filter(None, map(_NAME.fullmatch, os.listdir(folder)))
    return [Heartbeat(folder / name[0], name[1], int(name[2]), int(name[3])) for name in names]


@contextlib.contextmanager
def beating(folder: Path) -> Iterator[Heartbeat]:
    """Keep a heartbeat of this process in the folder until the block ends."""
    who = _machine(), _pid_namespace(), os.getpid()
    name = "-".join(map(str, (".writer", *who, secrets.token_hex(4))))
    own, ended = Heartbeat(folder.absolute() / name, *who), threading.Event()
    own.path.touch()
    thread = threading.Thread(target=_beat, args=[own.path, ended], daemon=True)
    thread.start()
    try:
        yield own
    finally:
        ended.set()
        if os.getpid() == own.pid:  # and not a process that an env has forked
            thread.join()
            with contextlib.suppress(OSError):
                own.path.unlink()


def _beat(path: Path, ended: threading.Event) -> None:
    while not ended.wait(BEAT_SECONDS):
        with contextlib.suppress(OSError):
            if path.exists():
                os.utime(path)
            elif any(other.path != path for other in heartbeats(path.parent)):
                # It was suspended, and taken for dead. To save now would overwrite the new writer.
                log.error("Another process has taken over %s, so this one ends.", path.parent)
                os._exit(1)


def _machine() -> str:
    """Names the running kernel, which containers share whatever their host names."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return f"{zlib.crc32(boot.read_bytes() if boot.exists() else platform.node().encode()):08x}"


def _pid_namespace() -> int:
    link = Path("/proc/self/ns/pid")
    return link.stat().st_ino if link.exists() else 0
