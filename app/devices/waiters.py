"""The node's queue for GPUs. It has no daemon: each waiter keeps a locked file beside the leases.

A waiter touches its file each time that it looks for a GPU. So one that has died leaves a file with
no lock, and one that is suspended or stuck leaves a file that grows old. Neither blocks anyone.
"""

import contextlib
import os
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from .fair_order import Waiter, giving_way, has_turn, promised
from .gpu import Gpu
from .inventory import Inventory
from .leases import (
    GARBLED,
    HELD_VARIABLE,
    Holders,
    create_locked,
    lease_folder,
    lease_key,
    locked_files,
    moment,
    read_facts,
    rewrite,
    take_leases_if_unchanged,
    taking_turn,
)

_SUFFIX = ".wait"
_STALE_SECONDS = 1.25
_MOST_JOBS = 10_000
_MOST_SHARERS = 1024


class Place:
    """A place in the queue, which is taken at the first `wait`."""

    def __init__(
        self,
        named: Iterable[Gpu],
        pool: Iterable[Gpu],
        sharers: int = 1,
        preemptible: bool = False,
        count: int = 1,
    ) -> None:
        """Each job needs all of `named`, and `count` of `pool` if that has any."""
        self._me = Waiter(
            name=f"{secrets.token_hex(8)}{_SUFFIX}",
            uid=os.geteuid(),
            named=tuple(map(lease_key, named)),
            pool=tuple(map(lease_key, pool)),
            count=count,
            sharers=sharers,
            preemptible=preemptible,
            since=time.time(),
        )
        self._fd: int | None = None
        self._written: dict[str, object] = {}

    def wait(self, folder: Path, jobs: int = 1, named: Iterable[Gpu] | None = None) -> None:
        """Say how many jobs wait, and which is next. Call it several times a second.

        The first call must be inside `taking_turn`. `named` replaces the GPUs that were named.
        """
        if named is not None:
            self._me = replace(self._me, named=tuple(map(lease_key, named)))
        kept = ("named", "pool", "count", "sharers", "preemptible", "since", "served", "gathering")
        facts = {key: getattr(self._me, key) for key in kept} | {
            "jobs": jobs,
            "folder": str(folder),
        }
        if self._fd is not None and os.fstat(self._fd).st_nlink == 0:  # /tmp has been tidied
            self.close()
        if self._fd is None:
            self._fd = create_locked(self._me.name, folder, facts)
        elif facts != self._written:
            rewrite(self._fd, facts)
        self._written = facts
        os.utime(self._fd)

    @contextlib.contextmanager
    def turn(self, inventory: Inventory) -> Iterator[tuple[Inventory, set[Gpu]]]:
        """Keep all others from leasing within the block. Runs, scripts and sweeps all lease so.

        It yields the node with its present holders, and the GPUs that are left to those ahead.
        """
        with taking_turn() as present:
            inventory = replace(inventory, holders=present)
            waiters, holders = _attentive(present, tidy=True)
            others = [waiter for waiter in waiters if waiter.name != self._me.name]
            filled = {lease_key(gpu) for gpu in inventory.gpus if inventory.is_filled(gpu)}
            keys = promised(self._me, others, holders, filled)
            if self._me.needs_several and has_turn(self._me, holders, filled, keys):
                self._me = replace(self._me, gathering=True)
            yield inventory, {gpu for gpu in inventory.gpus if lease_key(gpu) in keys}

    def take(self, gpus: Sequence[Gpu], inventory: Inventory, folder: Path) -> list[int] | None:
        """Lease GPUs for the next job, or return None if another has got in first."""
        me = self._me
        seen = inventory.holders
        if leases := take_leases_if_unchanged(gpus, seen, folder, me.sharers, me.preemptible):
            self._me = replace(me, served=time.time(), gathering=False)
        return leases

    def close(self) -> None:
        """Give the place up."""
        if self._fd is not None:
            with contextlib.suppress(OSError):
                (lease_folder() / self._me.name).unlink()
            os.close(self._fd)
            self._fd = None


def read_waiters(*, tidy: bool = False) -> list[Waiter]:
    """Read the queue's files. A preemptible sweep keeps one even while it has no `jobs` waiting."""
    waiters = []
    for name, fd in locked_files(_SUFFIX, tidy=tidy):
        with contextlib.suppress(OSError, *GARBLED):
            said, file = read_facts(fd), os.fstat(fd)
            waiter = Waiter(
                name=name,
                uid=file.st_uid,
                user=str(said["user"]),
                pid=int(said["pid"]),
                host=str(said["host"]),
                folder=str(said["folder"]),
                jobs=min(max(0, int(said["jobs"])), _MOST_JOBS),
                named=tuple(map(str, said["named"])),
                pool=tuple(map(str, said["pool"])),
                count=max(1, int(said.get("count", 1))),
                gathering=bool(said.get("gathering")),
                sharers=min(max(1, int(said["sharers"])), _MOST_SHARERS),
                preemptible=bool(said["preemptible"]),
                since=moment(said["since"]),
                served=moment(said["served"]),
                suspended=abs(time.time() - file.st_mtime) > _STALE_SECONDS,
            )
            waiters.append(waiter)
    return waiters


def would_be_given_up(inventory: Inventory) -> set[Gpu]:
    """Return the GPUs whose holders will all give way to an ordinary job."""
    _, holders = _attentive(inventory.holders)
    keys = {key for key, held in holders.items() if all(holder.preemptible for holder in held)}
    return {gpu for gpu in inventory.usable if lease_key(gpu) in keys}


def folders_giving_way(inventory: Inventory) -> set[str]:
    """Return the folders of the preemptible jobs that must free their GPUs now."""
    waiters, holders = _attentive(inventory.holders)
    usable = {lease_key(gpu) for gpu in inventory.gpus if not inventory.is_filled(gpu)}
    unusable = {key for waiter in waiters for key in waiter.pool} - usable
    leases = giving_way(waiters, holders, unusable)
    return {holder.folder for held in holders.values() for holder in held if holder.lease in leases}


def _attentive(holders: Holders, *, tidy: bool = False) -> tuple[list[Waiter], Holders]:
    """Those who wait, and the holders. A job whose launcher is suspended will not give way."""
    everyone = [] if os.environ.get(HELD_VARIABLE) else read_waiters(tidy=tidy)
    awake = [waiter for waiter in everyone if not waiter.suspended]
    launchers = {(waiter.uid, waiter.pid, waiter.host) for waiter in awake}
    return [waiter for waiter in awake if waiter.jobs], {
        key: [
            replace(h, preemptible=h.preemptible and (h.uid, h.pid, h.host) in launchers)
            for h in held
        ]
        for key, held in holders.items()
    }
