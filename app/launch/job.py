"""One job of a sweep, as the launcher follows it."""

from dataclasses import dataclass, field
from pathlib import Path

from hydra.core.utils import JobReturn

from app.launch.work import Work


@dataclass(eq=False)
class Job:
    number: int
    overrides: list[str]
    folder: Path
    frozen: bytes  # its composed config
    work: Work
    name: str = ""  # what tells it from the others
    status: str = "queued"  # "running"; "finished", "failed", "stopped", "cancelled" or "pruned"
    attempts: int = 0
    gpus: list[str] = field(default_factory=list)  # by UUID
    where: str = ""  # the same, for people
    error: str | None = None
    result: JobReturn | None = None

    @property
    def log(self) -> Path:
        return self.folder / "output.log"
