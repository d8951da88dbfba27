"""Leases on GPUs, shared by every run and sweep on the node.

A lease is a small file, named after its GPU's UUID, that its holder keeps locked. The kernel drops
the lock when the last process that has the file open ends, so a file with no lock means nothing.

Other users write to the folder too. Nothing here follows a link or writes to a file that it did not
create, and what others' files say is only ever shown as text.
"""

import contextlib
import fcntl
import json
import os
import platform
import secrets
import stat
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from ..errors import RequestError
from ..runs.lock import try_lock
from .gpu import Gpu

FOLDER_VARIABLE = "BERTH_LEASE_DIR"
# What `use_device` leaves for a script's children: its pid, the GPU's name there, and its UUID.
PLACED_VARIABLE = "BERTH_PLACED"
# Not TMPDIR, which is often private to a user or a job.
_DEFAULT_FOLDER = "/tmp/berth-leases"
_SUFFIX = ".lease"
_TURN_SECONDS = 2.0


class LeaseError(RequestError):
    """The lease folder cannot be created, opened or written to."""


@dataclass(frozen=True)
class Holder:
    """The run or sweep that holds a lease, as its lease file describes it."""

    user: str
    pid: int  # of the command that was typed
    host: str
    folder: str
    sharers: int = 1  # how many such holders fit on the GPU

    def __str__(self) -> str:
        return f"{self.user} (pid {self.pid}, {self.folder})"


Holders = dict[str, list[Holder]]  # by `lease_key`


def lease_key(gpu: Gpu) -> str:
    """Return the GPU's UUID in the form that starts the names of its lease files."""
    return gpu.uuid.replace("/", "_")


def has_room(holders: Iterable[Holder], sharers: int) -> bool:
    """Say whether a GPU with these holders has room for a job that takes 1/`sharers` of it."""
    return sum(1 / holder.sharers for holder in holders) + 1 / sharers < 1 + 1e-9


def lease_folder() -> Path:
    """Return the folder that holds the node's lease files."""
    return Path(os.environ.get(FOLDER_VARIABLE) or _DEFAULT_FOLDER)


def read_holders(*, tidy: bool = False) -> Holders:
    """Read who holds a lease on each GPU now.

    `tidy` also removes the files of ended leases, which is only safe inside `taking_turn`.
    """
    holders: Holders = {}
    # A script that has placed itself shares its GPU with its children, which must not wait.
    placed_by = os.environ.get(PLACED_VARIABLE, "").partition(" ")[0]
    for path in sorted(lease_folder().glob(f"*{_SUFFIX}")):
        with contextlib.suppress(OSError):
            fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                if not stat.S_ISREG(os.fstat(fd).st_mode):
                    continue
                if not try_lock(fd, fcntl.LOCK_SH):
                    if str((holder := _holder(fd)).pid) != placed_by:
                        holders.setdefault(path.name.partition(".")[0], []).append(holder)
                elif tidy:
                    path.unlink()
            finally:
                os.close(fd)
    return holders


@contextlib.contextmanager
def taking_turn() -> Iterator[Holders]:
    """Lock the lease folder and yield the holders, so that nobody else takes a lease meanwhile."""
    folder = lease_folder()
    with _explained():
        with contextlib.suppress(FileExistsError):
            folder.mkdir(parents=True)
            folder.chmod(0o1777)
        no_link = os.O_NOFOLLOW if str(folder) == _DEFAULT_FOLDER else 0
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | no_link)
    try:
        # A turn takes a millisecond. Give up on the lock in case its holder was suspended.
        deadline = time.monotonic() + _TURN_SECONDS
        while not try_lock(fd, fcntl.LOCK_EX) and time.monotonic() < deadline:
            time.sleep(0.002)
        yield read_holders(tidy=True)
    finally:
        os.close(fd)


def take_lease(gpu: Gpu, folder: Path, sharers: int = 1) -> int:
    """Lease a GPU for the run or sweep in `folder`. Call this inside `taking_turn`.

    Returns a file descriptor. The lease lasts while any process has it open.
    """
    holder = Holder(psutil.Process().username(), os.getpid(), platform.node(), str(folder), sharers)
    path = lease_folder() / f"{lease_key(gpu)}.{secrets.token_hex(8)}{_SUFFIX}"
    with _explained():
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        fcntl.flock(fd, fcntl.LOCK_EX)
        os.write(fd, json.dumps({"format": 1, **asdict(holder)}).encode())
        os.fchmod(fd, 0o644)
    return fd


def _holder(fd: int) -> Holder:
    try:
        said = json.loads(os.read(fd, 8192))
        user, host, folder = (str(said[key]) for key in ("user", "host", "folder"))
        return Holder(user, int(said["pid"]), host, folder, max(1, int(said["sharers"])))
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return Holder(f"user {os.fstat(fd).st_uid}", 0, "unknown", "unknown")


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LeaseError(
            f"Cannot keep GPU leases in {lease_folder()}: {error.strerror}. Make it a real folder "
            f"that everyone may write to (chmod 1777), or name another in {FOLDER_VARIABLE}."
        ) from None
