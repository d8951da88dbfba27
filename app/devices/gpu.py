"""A card, or a MIG slice of one."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

MIB = 2**20
GIB = 2**30
UNUSABLE = {
    "prohibited": "in prohibited compute mode",
    "unsliced": "in MIG mode with no slice",
}
MASK = "CUDA_VISIBLE_DEVICES"

_INTEGER = re.compile(r"\s*\+?([0-9]{1,9})")


@dataclass(frozen=True)
class Gpu:
    uuid: str
    index: int  # nvidia-smi's number; for a slice, its card's
    name: str
    total_memory: int = 0  # bytes; 0 where the driver does not say
    used_memory: int = field(default=0, compare=False)
    # Or "exclusive"; or one in which nothing can run, from UNUSABLE.
    mode: str = "shared"
    parent: str | None = None  # for a slice, its card's UUID
    alias: str | None = None  # for a slice, its older name: MIG-GPU-<uuid>/<gi>/<ci>
    capability: tuple[int, int] | None = field(default=None, compare=False)

    @property
    def filled(self) -> float:
        return self.used_memory / self.total_memory if self.total_memory else 0.0

    def __str__(self) -> str:
        where = f"GPU {self.index}" if self.parent is None else f"a slice of GPU {self.index}"
        return f"{where} ({self.name}, {self.uuid})"


def bare(uuid: str) -> str:
    """A UUID's hex digits, which is all that CUDA and EGL report of it."""
    return uuid.removeprefix("MIG-").removeprefix("GPU-").replace("-", "").lower()


def has_integers(mask: str) -> bool:
    return _INTEGER.match(mask) is not None


def apply_mask(mask: str, gpus: Sequence[Gpu], numbered: Sequence[Gpu]) -> list[Gpu]:
    """The GPUs that `mask` shows, in its order. `numbered` is what its integers count through."""
    shown: list[Gpu] = []
    for entry in mask.split(","):
        if has_integers(mask):
            digits = _INTEGER.match(entry)
            matches = numbered[int(digits[1]) :][:1] if digits else []
        else:
            matches = matching(entry, gpus)
        if len(matches) != 1:
            break  # the first invalid entry ends the list
        if matches[0] in shown:
            return []  # and a repeated one voids it
        shown.append(matches[0])
    return shown


def matching(prefix: str, gpus: Sequence[Gpu]) -> list[Gpu]:
    if not prefix.startswith(("GPU-", "MIG-")):
        return []
    return [gpu for gpu in gpus if gpu.uuid.startswith(prefix) or gpu.alias == prefix]
