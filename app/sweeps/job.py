"""One job of a sweep: the task that it runs, and how it has gone so far."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ..config.schema import Config
from ..devices.allocation import Allocation, Needs
from ..devices.inventory import Inventory
from ..process.output import OUTPUT
from ..process.parent import Variables

Status = Literal["queued", "running", "finished", "failed", "stopped", "cancelled", "pruned"]


class Task(ABC):
    """What a job does, and what an executor must know to start it. It is pickled."""

    needs: Needs
    config: Config | None = None  # if it is a run of Berth's, and not another application's
    grace: float | None = None  # seconds to save in after a signal; None leaves it to the executor
    until: int | None = None  # the timestep at which its turn ends, if its run goes on after that

    @abstractmethod
    def prepare(
        self, inventory: Inventory, allocation: Allocation, grace: float
    ) -> tuple[Variables, Callable[[], object]]:
        """Return the variables that the job's process is born with, and the function that it runs.

        `grace` is how many seconds it will have to save in, once it is told to stop.
        """

    @abstractmethod
    def score(self, result: object) -> object:
        """Pick from that function's result the value to show in the sweep's table."""

    def accept(self, sweep: Path) -> None:  # noqa: B027 (most tasks have nothing to do here)
        """Write what must outlast the sweep's process. Called as the job is queued."""

    def advice(self, folder: Path) -> str | None:
        """Say what the job in `folder` has shown that the user should know, if anything."""
        return None


@dataclass(eq=False)
class Job:
    """A task in a sweep's queue."""

    number: int
    overrides: list[str]
    folder: Path
    task: Task
    name: str = ""  # what tells it from the others
    status: Status = "queued"
    attempts: int = 0
    preemptions: int = 0  # attempts that ended by giving way, which use up no retry
    gpus: list[str] = field(default_factory=list)  # by UUID
    where: str = ""  # the same, for people
    error: str | None = None
    killed: bool = False  # whether it failed because a process of its own got a SIGKILL
    result: object = None

    @property
    def log(self) -> Path:
        """The file that its process writes its output to."""
        return self.folder / OUTPUT

    @property
    def settled(self) -> bool:
        """Whether nothing more is expected of it."""
        return self.status in ("finished", "pruned")
