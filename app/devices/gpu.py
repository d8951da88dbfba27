"""A card, or a MIG slice of one."""

from dataclasses import dataclass, field

MIB = 2**20
GIB = 2**30
UNUSABLE = {
    "prohibited": "in prohibited compute mode",
    "unsliced": "in MIG mode with no slice",
}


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
