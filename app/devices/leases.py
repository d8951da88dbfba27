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
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from ..errors import RequestError
from ..stored.lock import try_lock
from .gpu import Gpu

FOLDER_VARIABLE = "BERTH_LEASE_DIR"
# The leases that a process has from its parent. A script or a job has had its turn, and what it
# starts shares its GPUs.
HELD_VARIABLE = "BERTH_HELD"
# What `use_device` leaves for a script's children: the GPU's name in the script, and its UUID.
PLACED_VARIABLE = "BERTH_PLACED"
# Not TMPDIR, which is often private to a user or a job.
_DEFAULT_FOLDER = "/tmp/berth-leases"
_SUFFIX = ".lease"
_TURN_SECONDS = 0.5
_MOST_BYTES = 2**16
# What reading another's file may raise, whatever is in it.
GARBLED = (ValueError, TypeError, KeyError, OverflowError, RecursionError)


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
    uid: int = -1  # the file's owner, which is what fairness goes by
    lease: str = ""  # the file's name
    since: float = 0.0
    preemptible: bool = False
    timesteps: int | None = None
    total_timesteps: int | None = None
    seconds_left: int | None = None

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
    inherited = os.environ.get(HELD_VARIABLE, "").split()
    for name, fd in locked_files(_SUFFIX, tidy=tidy):
        if name not in inherited:
            holders.setdefault(name.partition(".")[0], []).append(_holder(name, fd))
    return holders


def locked_files(suffix: str, *, tidy: bool) -> Iterator[tuple[str, int]]:
    """Yield the name and descriptor of each such file in the folder that a live process holds."""
    for path in sorted(lease_folder().glob(f"*{suffix}")):
        with contextlib.suppress(OSError):
            fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                if not stat.S_ISREG(os.fstat(fd).st_mode):
                    continue
                if not try_lock(fd, fcntl.LOCK_SH):
                    yield path.name, fd
                elif tidy:
                    path.unlink()
            finally:
                os.close(fd)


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
        # A turn takes a millisecond. Give up on the lock in case its holder was suspended:
        # `take_leases_if_unchanged` does not depend on it.
        deadline = time.monotonic() + _TURN_SECONDS
        while not try_lock(fd, fcntl.LOCK_EX) and time.monotonic() < deadline:
            time.sleep(0.002)
        yield read_holders(tidy=True)
    finally:
        os.close(fd)


def take_lease(gpu: Gpu, folder: Path, sharers: int = 1, preemptible: bool = False) -> int:
    """Lease a GPU for the run or sweep in `folder`. Call this inside `taking_turn`.

    Returns a file descriptor. The lease lasts while any process has it open.
    """
    name = f"{lease_key(gpu)}.{secrets.token_hex(8)}{_SUFFIX}"
    facts = {"name": name, "sharers": sharers, "since": time.time(), "preemptible": preemptible}
    return create_locked(name, folder, facts)


def lease_names(leases: Iterable[int]) -> list[str]:
    """Return the file names of leases that this process has taken."""
    return [read_facts(lease)["name"] for lease in leases]


def as_holder(leases: Sequence[int]) -> dict[str, str]:
    """Return the variables with which a process counts these leases as its own."""
    if not leases:
        return {}
    names = [*os.environ.get(HELD_VARIABLE, "").split(), *lease_names(leases)]
    return {HELD_VARIABLE: " ".join(names)}


def take_leases_if_unchanged(
    gpus: Sequence[Gpu], seen: Holders, folder: Path, sharers: int, preemptible: bool
) -> list[int] | None:
    """Lease the GPUs, unless someone else has leased one of them since the holders were `seen`.

    Of two who do so at once, at least one sees the other, since each looks after it has written.
    """
    leases = [take_lease(gpu, folder, sharers, preemptible) for gpu in gpus]
    before = {holder.lease for holders in seen.values() for holder in holders}
    now = [name for name, _ in locked_files(_SUFFIX, tidy=False) if name not in before]
    added = [name.partition(".")[0] for name in now]
    if os.environ.get(HELD_VARIABLE) or all(added.count(lease_key(gpu)) == 1 for gpu in gpus):
        return leases
    for lease in leases:
        os.close(lease)
    return None


def show_progress(lease: int, timesteps: int, total: int, seconds_left: int | None) -> None:
    """Write a run's progress into its lease, since other users may not read its folder."""
    with contextlib.suppress(OSError, *GARBLED):
        facts = {"timesteps": timesteps, "total_timesteps": total, "seconds_left": seconds_left}
        rewrite(lease, facts)


def create_locked(name: str, folder: Path, facts: Mapping[str, object]) -> int:
    """Create and lock a file that says who made it, for which run's `folder`, and the `facts`."""
    who = {"user": psutil.Process().username(), "pid": os.getpid(), "host": platform.node()}
    with _explained():
        fd = os.open(lease_folder() / name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        fcntl.flock(fd, fcntl.LOCK_EX)
        os.write(fd, json.dumps({"format": 1, **who, "folder": str(folder), **facts}).encode())
        os.fchmod(fd, 0o644)
    return fd


def rewrite(fd: int, changes: Mapping[str, object]) -> None:
    """Change what a file from `create_locked` says. It is padded, so that one write does it."""
    os.pwrite(
        fd, json.dumps(read_facts(fd) | dict(changes)).encode().ljust(os.fstat(fd).st_size), 0
    )


def read_facts(fd: int) -> dict[str, Any]:
    """Read what a file from `create_locked` says. It may raise anything in `GARBLED`."""
    return dict(json.loads(os.pread(fd, _MOST_BYTES, 0)))


def moment(value: Any) -> float:
    """Read a time from another's file, as a number that can be compared and shown."""
    return min(max(0.0, float(value)), time.time())


def _holder(name: str, fd: int) -> Holder:
    uid = os.fstat(fd).st_uid
    try:
        said = read_facts(fd)
        user, host, folder = (str(said[key]) for key in ("user", "host", "folder"))
        numbers = ("timesteps", "total_timesteps", "seconds_left")
        progress = (None if said.get(k) is None else int(said[k]) % 2**63 for k in numbers)
        terms = max(1, int(said["sharers"])), uid, name, moment(said.get("since", 0))
        return Holder(
            user, int(said["pid"]), host, folder, *terms, bool(said.get("preemptible")), *progress
        )
    except GARBLED:
        return Holder(f"user {uid}", 0, "unknown", "unknown", uid=uid, lease=name)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LeaseError(
            f"Cannot keep GPU leases in {lease_folder()}: {error.strerror}. Make it a real folder "
            f"that everyone may write to (chmod 1777), or name another in {FOLDER_VARIABLE}."
        ) from None
