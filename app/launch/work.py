"""What a launcher needs to know about a job's task."""

from dataclasses import dataclass
from typing import Any

from hydra.types import TaskFunction

from app.devices.gpu import Gpu
from app.devices.inventory import Inventory
from app.devices.process import Variables
from app.devices.variables import variables_for


@dataclass(frozen=True)
class Needs:
    named: tuple[Gpu, ...] = ()
    any_gpu: bool = False
    cores: int = 1

    @property
    def gpu(self) -> bool:
        return self.any_gpu or bool(self.named)


class Work:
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
