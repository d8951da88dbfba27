"""Divide a node into slots for a sweep's jobs, and queue for and lease their GPUs."""

import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from ...devices.allocation import Allocation, Needs, choose_gpus, waiting_notice
from ...devices.gpu import Gpu
from ...devices.inventory import Inventory, named_gpus, no_gpu
from ...devices.leases import Holder, has_room, lease_names, read_holders, taking_turn
from ...devices.waiters import Place, folders_giving_way, read_waiters
from ...errors import RequestError
from .settings import LocalSettings

# Reading NVML can be slow, so a card that another program has filled is not asked about often.
_RECHECK_SECONDS = 0.5
_BEAT_SECONDS = 0.2


def gpu_pool(settings: LocalSettings, inventory: Inventory) -> list[Gpu]:
    """Return the GPUs that `hydra.launcher.gpus` allows the sweep."""
    key = "hydra.launcher.gpus"
    if settings.gpus is None:
        return inventory.usable
    if not settings.gpus:
        raise RequestError(f"{key} is empty. List some GPUs, or keep off them with device=cpu.")
    if not inventory.usable:
        raise no_gpu(key, settings.gpus[0], inventory)
    return list(
        dict.fromkeys(g for name in settings.gpus for g in named_gpus(key, name, inventory))
    )


class GpuSlots:
    """How many jobs run at once, on GPUs and on the CPU, and each one's share of the node."""

    def __init__(
        self, settings: LocalSettings, inventory: Inventory, needs: Sequence[Needs]
    ) -> None:
        self._inventory, self._sharers = inventory, settings.jobs_per_gpu
        self._preemptible = settings.preemptible
        self._recheck_at: dict[Needs, float] = {}
        self._taken: set[str] = set()  # the names of this sweep's leases
        self._places: dict[Needs, Place] = {}
        self._shown: dict[Needs, tuple[Path, int, float]] = {}  # what each place said, and when
        pool = gpu_pool(settings, inventory) if any(need.gpu for need in needs) else []
        named = {gpu for need in needs for gpu in need.named}
        if outside := named - set(pool):
            raise RequestError(f"A job asks for {outside.pop()}. Add it to hydra.launcher.gpus.")
        any_gpu = any(need.any_gpu for need in needs)
        self.pool = [gpu for gpu in pool if any_gpu or gpu in named]
        widths = [need.cards for need in needs if need.gpu]
        if (widest := max(widths, default=0)) > len(self.pool):
            raise RequestError(
                f"A job needs {widest} GPUs at once, and hydra.launcher.gpus has {len(self.pool)}."
            )
        places = min(len(self.pool) * self._sharers, sum(widths))  # each for one rank
        self.on_gpus = min(places // min(widths, default=1), len(widths))
        on_cpu = [need.cores for need in needs if not need.gpu]
        fit = (inventory.cores - places) // max(on_cpu, default=1)
        self.on_cpu = min(len(on_cpu), max(1, fit))
        self.count = max(1, self.on_gpus + self.on_cpu)
        self._shares = max(1, places + self.on_cpu)
        self.cores = max(1, inventory.cores // self._shares)
        self._each = "a card" if widest > 1 else "each"

    def __str__(self) -> str:
        parts = []
        if self.on_gpus:
            parts.append(f"{self.on_gpus} on {', '.join(map(self._inventory.label, self.pool))}")
        if self.on_cpu:
            parts.append(f"{self.on_cpu} on the CPU")
        return f"{' and '.join(parts)} at a time, with {self.cores} core(s) {self._each}"

    def allocation(self, needs: Needs, chosen: tuple[Gpu, ...] = ()) -> Allocation:
        """Return one job's share of the node, with `chosen` as the GPUs that it did not name."""
        shares = needs.cards or 1
        memory = self._inventory.memory // self._shares * shares
        cores = self.cores * shares
        return Allocation(cores, memory, needs.named, chosen, self.count, in_sweep=True)

    def queue(self, needs: Needs, folder: Path, jobs: int) -> None:
        """Keep a place in the node's queue for that many jobs, of which `folder` is the next."""
        if needs not in self._places:
            pool = self.pool if needs.any_gpu else ()
            self._places[needs] = Place(
                needs.named, pool, self._sharers, self._preemptible, needs.ranks
            )
            with taking_turn():
                self._places[needs].wait(folder, jobs)
        else:
            *said, at = self._shown[needs]
            if said == [folder, jobs] and time.monotonic() - at < _BEAT_SECONDS:
                return
            self._places[needs].wait(folder, jobs)
        self._shown[needs] = folder, jobs, time.monotonic()

    def leave_queue(self, needs: Needs | None = None) -> None:
        """Give up the place of the jobs with these needs, or by default every place."""
        for leaving in self._places.keys() & ({needs} if needs else self._places.keys()):
            self._places.pop(leaving).close()

    def lease(self, needs: Needs, folder: Path) -> tuple[Allocation, list[int]] | None:
        """Lease the GPUs that a queued job needs, if it is its turn. The leases are open files."""
        if not needs.gpu:
            return self.allocation(needs), []
        self._inventory = replace(self._inventory, holders=read_holders())
        gathers = needs.to_choose + len(needs.named) > 1  # so it needs its turn for each GPU
        may_take = gathers or self._choose(needs)
        if not may_take or time.monotonic() < self._recheck_at.get(needs, 0):
            return None
        place = self._places[needs]
        with place.turn(self._inventory.refreshed()) as (self._inventory, promised):
            allocation = self._choose(needs, promised)
            if allocation and (leases := place.take(allocation.gpus, self._inventory, folder)):
                self._taken.update(lease_names(leases))
                return allocation, leases
        self._recheck_at[needs] = time.monotonic() + _RECHECK_SECONDS
        return None

    def look_again(self) -> None:
        """Look at the GPUs' memory again at the next lease, since a job has ended."""
        self._recheck_at.clear()

    def giving_way(self) -> set[str]:
        """Return the folders of the preemptible jobs that an ordinary job is waiting for."""
        if all(waiter.preemptible or waiter.suspended for waiter in read_waiters()):
            return set()
        inventory = self._inventory.refreshed()
        with taking_turn() as holders:
            return folders_giving_way(replace(inventory, holders=holders))

    def waiting_notice(self, needs: Sequence[Needs]) -> str:
        """Describe who is using the GPUs that these jobs wait for."""
        return waiting_notice(needs, self._inventory, self.pool)

    def _in_the_way(self, needs: Needs, gpu: Gpu) -> list[Holder]:
        """Jobs that share other people's cards still keep off each other's."""
        holders = self._inventory.holders_of(gpu)
        return [holder for holder in holders if not needs.shares or holder.lease in self._taken]

    def _choose(self, needs: Needs, promised: Collection[Gpu] | None = None) -> Allocation | None:
        """Without `promised`, it is a quick look that heeds neither the queue nor memory."""
        inventory = self._inventory
        left = [gpu for gpu in promised or () if not (needs.shares and inventory.holders_of(gpu))]
        ours = (gpu for gpu in self.pool if gpu not in left)
        roomy = [gpu for gpu in ours if has_room(self._in_the_way(needs, gpu), self._sharers)]
        if not set(needs.named) <= set(roomy):
            return None
        if not needs.any_gpu:
            return self.allocation(needs)
        # On a leased card, the memory in use is taken to be that of the jobs that agreed to share.
        if promised is not None:
            roomy = [g for g in roomy if inventory.holders_of(g) or not inventory.is_filled(g)]
        chosen = choose_gpus(roomy, inventory, needs.to_choose)
        return self.allocation(needs, chosen) if chosen else None
