"""What a launcher needs to know about a job's task."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.utils import JobReturn
from hydra.types import TaskFunction

from ..devices.gpu import Gpu
from ..devices.inventory import Inventory
from ..devices.variables import variables_for
from ..process.parent import Variables


@dataclass(frozen=True)
class Needs:
    named: tuple[Gpu, ...] = ()
    any_gpu: bool = False
    cores: int = 1

    @property
    def gpu(self) -> bool:
        return self.any_gpu or bool(self.named)


class Task:
    """Any Hydra application's task: it gets one GPU if the node has any.

    A task that knows better has a `work_for(config, inventory, folder)` that returns a subclass.
    """

    values: dict[str, Any] | None = None  # the job's config, for the journal
    may_exit = True  # whether a process that just exits with code 0 has done its work
    grace: float | None = None  # seconds to save in after a signal; None leaves it to the launcher

    def __init__(self, task: TaskFunction, inventory: Inventory) -> None:
        self._task = task
        self.needs = Needs(any_gpu=bool(inventory.usable))

    def accept(self) -> None:
        """Called once the job has been checked, just before it is queued."""

    def prepare(self, slot: Inventory, grace: float) -> tuple[Variables, TaskFunction]:
        """The variables that the job's process is born with, and the function that it runs.

        `grace` is how many seconds it will have to save in, once it is told to stop.
        """
        assert slot.grant is not None
        return variables_for(slot.grant.gpu, slot.cores, slot), self._task

    def record_death(self, status: str, cause: str) -> None:
        """Called when the job's process ended without a word."""


@dataclass(eq=False)
class Job:
    number: int
    overrides: list[str]
    folder: Path
    frozen: bytes  # its composed config
    work: Task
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
