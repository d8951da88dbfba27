"""How a node is divided among a sweep's jobs, and the leasing of those parts."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ...devices.gpu import Gpu
from ...devices.inventory import Grant, Inventory, is_filled, named_gpus, no_gpu, refreshed, who_has
from ...devices.leases import has_room, read_holders, take_lease, taking_turn
from ...errors import RequestError
from ..job import Needs
from .settings import LocalSettings

# Reading NVML can be slow, so a card that another program has filled is not asked about often.
_RECHECK_SECONDS = 1.0


@dataclass(frozen=True)
class Slot:
    inventory: Inventory  # as the job is to see it
    gpus: tuple[Gpu, ...] = ()
    leases: tuple[int, ...] = ()


def gpu_pool(settings: LocalSettings, inventory: Inventory) -> list[Gpu]:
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

    def view(self, gpu: Gpu | None) -> Inventory:
        """The node as a job sees it, with `gpu` for what it did not name."""
        return replace(
            self._inventory,
            grant=Grant(gpu, self.count),
            holders={},
            cores=self.cores,
            memory=self._inventory.memory // self.count,
        )

    def lease(self, needs: Needs, folder: Path) -> Slot | None:
        """A slot with the GPUs that `needs` calls for, if they are free now."""
        if not needs.gpu:
            return Slot(self.view(None))
        self._inventory = replace(self._inventory, holders=read_holders())
        unleased = self._choose(needs, mind_memory=False)
        if unleased is None or (needs.any_gpu and time.monotonic() < self._recheck_at):
            return None
        self._inventory = refreshed(self._inventory)
        with taking_turn() as holders:
            self._inventory = replace(self._inventory, holders=holders)
            chosen = self._choose(needs, mind_memory=True)
            if chosen is None:
                self._recheck_at = time.monotonic() + _RECHECK_SECONDS
                return None
            gpus = tuple(dict.fromkeys(chosen))
            leases = tuple(take_lease(gpu, folder, self._sharers) for gpu in gpus)
        return Slot(self.view(chosen[0] if needs.any_gpu else None), gpus, leases)

    def look_again(self) -> None:
        """A job has ended, so its card may be free at once."""
        self._recheck_at = 0.0

    def who_has(self, needs: Sequence[Needs]) -> str:
        wanted = [g for g in self.pool if any(n.any_gpu or g in n.named for n in needs)]
        return who_has(wanted, self._inventory)

    def _choose(self, needs: Needs, mind_memory: bool) -> list[Gpu] | None:
        inventory = self._inventory
        roomy = [gpu for gpu in self.pool if has_room(inventory.holders_of(gpu), self._sharers)]
        if not set(needs.named) <= set(roomy):
            return None
        if not needs.any_gpu:
            return list(needs.named)
        # On a leased card, the memory in use is taken to be that of the jobs that agreed to share.
        free = [
            gpu
            for gpu in roomy
            if not mind_memory or inventory.holders_of(gpu) or not is_filled(gpu, inventory)
        ]
        if not free:
            return None
        return [min(free, key=lambda gpu: len(inventory.holders_of(gpu))), *needs.named]
