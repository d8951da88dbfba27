"""One job of a sweep, as the launcher follows it."""

from dataclasses import dataclass
from pathlib import Path

from hydra.core.utils import JobReturn

from app.devices.gpu import Gpu
from app.launch.work import Work


@dataclass(eq=False)
class Job:
    number: int
    overrides: list[str]
    folder: Path
    frozen: bytes  # its composed config
    work: Work
    status: str = "queued"  # then "running", and "finished", "failed", "stopped" or "cancelled"
    attempts: int = 0
    gpus: tuple[Gpu, ...] = ()
    error: str | None = None
    result: JobReturn | None = None

    @property
    def log(self) -> Path:
        return self.folder / "output.log"
