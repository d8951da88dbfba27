"""Place temporaries in one block of memory, so that they take turns and stay in the cache."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..rewriting import view_on
from ..tape import address
from .steps import Access, Loop, Step

_LINE = 64  # bytes of a cache line, to which torch aligns its own memory too


class Arena:
    """The memory of some steps' temporaries, whose `sizes` are in bytes by their storages."""

    def __init__(self, steps: Sequence[Step], sizes: Mapping[int, int]) -> None:
        used = [
            dict.fromkeys(a.storage for a in (*step.reads(), *step.writes()) if a.storage in sizes)
            for step in steps
        ]
        last_use = {storage: place for place, each in enumerate(used) for storage in each}
        self._offsets: dict[int, int] = {}
        free: defaultdict[int, list[int]] = defaultdict(list)  # offsets, by their sizes
        total = 0
        for place, (step, storages) in enumerate(zip(steps, used, strict=True)):
            ending = [each for each in storages if last_use[each] == place]
            for storage in storages:
                if storage in self._offsets:
                    continue
                size = sizes[storage]
                alike = (each for each in ending if each in self._offsets and sizes[each] == size)
                source = next((each for each in alike if _may_overwrite(step, each, storage)), None)
                if source is not None:
                    ending.remove(source)
                    self._offsets[storage] = self._offsets[source]
                elif free[size]:
                    self._offsets[storage] = free[size].pop()
                else:
                    self._offsets[storage] = total
                    total += size + -size % _LINE + _LINE  # apart, or they share the cache's sets
            for storage in ending:
                free[sizes[storage]].append(self._offsets[storage])
        self._memory = torch.zeros(total, dtype=torch.uint8, device="cpu")

    def address_of(self, access: Access) -> int:
        """Return where an access starts in a replay."""
        if access.storage not in self._offsets:
            return access.start
        return (
            self._memory.data_ptr() + self._offsets[access.storage] + access.start - access.storage
        )

    def moved(self, tensor: Tensor) -> Tensor:
        """Return a recorded tensor as it is in a replay.

        It has a storage of its own, which torch cannot resize or take for another tensor's.
        """
        offset = self._offsets.get(address(tensor))
        if offset is None:
            return tensor
        part = self._memory.numpy()[offset : offset + tensor.untyped_storage().nbytes()]
        return view_on(tensor, torch.from_numpy(part).untyped_storage(), 0)


def _may_overwrite(step: Step, source: int, result: int) -> bool:
    """A loop may write each entry of a result where it has just read one of a source."""
    if not isinstance(step, Loop):
        return False
    accesses = (
        each for each in (*step.reads(), *step.writes()) if each.storage in (source, result)
    )
    layouts = {(a.start - a.storage, a.dtype.itemsize, a.strides) for a in accesses}
    is_only_read = all(each.storage != source for each in step.writes())
    return is_only_read and len(layouts) == 1 and all(layouts.pop()[2])
