"""Describe a GPU, and work out which GPUs a mask (CUDA_VISIBLE_DEVICES) makes visible."""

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
    """A card, or a MIG slice of one, as NVML describes it."""

    uuid: str
    index: int  # nvidia-smi's number; for a slice, its card's
    name: str
    total_memory: int = 0  # bytes; 0 where the driver does not say
    used_memory: int = field(default=0, compare=False)
    # "shared", "exclusive", or a key of UNUSABLE if nothing can run on it.
    mode: str = "shared"
    parent: str | None = None  # for a slice, its card's UUID
    alias: str | None = None  # for a slice, its older name: MIG-GPU-<uuid>/<gi>/<ci>
    capability: tuple[int, int] | None = field(default=None, compare=False)

    @property
    def filled(self) -> float:
        """The fraction of its memory that is in use, or 0 if the driver does not say."""
        return self.used_memory / self.total_memory if self.total_memory else 0.0

    def __str__(self) -> str:
        where = f"GPU {self.index}" if self.parent is None else f"a slice of GPU {self.index}"
        return f"{where} ({self.name}, {self.uuid})"


def bare(uuid: str) -> str:
    """Reduce a UUID to its hex digits, which is all that CUDA and EGL report of it."""
    return uuid.removeprefix("MIG-").removeprefix("GPU-").replace("-", "").lower()


def has_integers(mask: str) -> bool:
    """Say whether a mask lists GPUs by number rather than by UUID. Its first entry decides."""
    return _INTEGER.match(mask) is not None


def apply_mask(mask: str, gpus: Sequence[Gpu], numbered: Sequence[Gpu]) -> list[Gpu]:
    """List the GPUs that CUDA would show under `mask`, in the mask's order.

    A UUID in the mask is looked for in `gpus`, and a number is an index into `numbered`.
    """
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
    """List the GPUs whose UUID starts with `prefix`, or whose older MIG name is `prefix`."""
    if not prefix.startswith(("GPU-", "MIG-")):
        return []
    return [gpu for gpu in gpus if gpu.uuid.startswith(prefix) or gpu.alias == prefix]
