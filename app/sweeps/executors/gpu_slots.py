"""Divide a node into slots for a sweep's jobs, and lease their GPUs."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...devices.allocation import Allocation, Needs, choose_gpu
from ...devices.gpu import Gpu
from ...devices.inventory import Inventory, named_gpus, no_gpu
from ...devices.leases import has_room, read_holders, take_lease, taking_turn
from ...errors import RequestError
from .settings import LocalSettings

# Reading NVML can be slow, so a card that another program has filled is not asked about often.
_RECHECK_SECONDS = 1.0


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
        self._recheck_at = 0.0
        pool = gpu_pool(settings, inventory) if any(need.gpu for need in needs) else []
        named = {gpu for need in needs for gpu in need.named}
        if outside := named - set(pool):
            raise RequestError(f"A job asks for {outside.pop()}. Add it to hydra.launcher.gpus.")
        any_gpu = any(need.any_gpu for need in needs)
        self.pool = [gpu for gpu in pool if any_gpu or gpu in named]
        self.on_gpus = min(len(self.pool) * self._sharers, sum(need.gpu for need in needs))
        on_cpu = [need.cores for need in needs if not need.gpu]
        fit = (inventory.cores - self.on_gpus) // max(on_cpu, default=1)
        self.on_cpu = min(len(on_cpu), max(1, fit))
        self.count = max(1, self.on_gpus + self.on_cpu)
        self.cores = max(1, inventory.cores // self.count)

    def __str__(self) -> str:
        parts = []
        if self.on_gpus:
            parts.append(f"{self.on_gpus} on {', '.join(map(self._inventory.label, self.pool))}")
        if self.on_cpu:
            parts.append(f"{self.on_cpu} on the CPU")
        return f"{' and '.join(parts)} at a time, with {self.cores} core(s) each"

    def allocation(self, needs: Needs, chosen: Gpu | None) -> Allocation:
        """Return one job's share of the node, with `chosen` as the GPU that it did not name."""
        memory = self._inventory.memory // self.count
        return Allocation(self.cores, memory, needs.named, chosen, self.count, in_sweep=True)

    def lease(self, needs: Needs, folder: Path) -> tuple[Allocation, list[int]] | None:
        """Lease the GPUs that a job needs, if they have room now. The leases are open files."""
        if not needs.gpu:
            return self.allocation(needs, None), []
        self._inventory = replace(self._inventory, holders=read_holders())
        if not self._choose(needs) or (needs.any_gpu and time.monotonic() < self._recheck_at):
            return None
        self._inventory = self._inventory.refreshed()
        with taking_turn() as holders:
            self._inventory = replace(self._inventory, holders=holders)
            if allocation := self._choose(needs, mind_memory=True):
                return allocation, [take_lease(g, folder, self._sharers) for g in allocation.gpus]
        self._recheck_at = time.monotonic() + _RECHECK_SECONDS
        return None

    def look_again(self) -> None:
        """Look at the GPUs' memory again at the next lease, since a job has ended."""
        self._recheck_at = 0.0

    def who_has(self, needs: Sequence[Needs]) -> str:
        """Describe who is using the GPUs that these jobs wait for."""
        wanted = [g for g in self.pool if any(n.any_gpu or g in n.named for n in needs)]
        return self._inventory.who_has(wanted)

    def _choose(self, needs: Needs, mind_memory: bool = False) -> Allocation | None:
        inventory = self._inventory
        roomy = [gpu for gpu in self.pool if has_room(inventory.holders_of(gpu), self._sharers)]
        if not set(needs.named) <= set(roomy):
            return None
        if not needs.any_gpu:
            return self.allocation(needs, None)
        # On a leased card, the memory in use is taken to be that of the jobs that agreed to share.
        if mind_memory:
            roomy = [g for g in roomy if inventory.holders_of(g) or not inventory.is_filled(g)]
        chosen = choose_gpu(roomy, inventory)
        return self.allocation(needs, chosen) if chosen else None
