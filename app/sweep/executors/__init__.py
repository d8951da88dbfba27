"""Where a sweep's jobs run: on this node, or wherever a scheduler puts them."""

import contextlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...devices.inventory import Inventory
from ..job import Job, Needs
from .settings import Settings


class Attempt:
    """One try at a job. As it stands, one that could not be started."""

    def __init__(self, job: Job, error: str | None = None) -> None:
        self.job, job.error = job, error
        self.signalled = False  # whether it has been told to stop

    def has_begun(self) -> bool:
        """False while it waits for a scheduler. Once true, the job says where it is."""
        return True

    def has_ended(self) -> bool:
        return True

    def stop(self) -> None:
        """Have it save and end."""

    def kill(self) -> None:
        pass

    def conclude(self) -> bool:
        """Write how it went into the job. Returns whether another try might go better."""
        self.job.status = "failed"
        return False


class Executor(ABC):
    settings: Settings
    inventory: Inventory  # what jobs are checked against
    capacity: int  # how many jobs can run at once

    @abstractmethod
    def divide(self, needs: Sequence[Needs]) -> str:
        """Get ready for jobs with these needs, and say how they will run."""

    @abstractmethod
    def view(self, needs: Needs, number: int) -> Inventory:
        """An example of the node as such a job would see it."""

    @contextlib.contextmanager
    def serving(self, sweep: Path, hydra: bytes) -> Iterator[None]:
        """`hydra` is Hydra's pickled state."""
        self._sweep, self._hydra = sweep, hydra
        yield

    @abstractmethod
    def start(self, line: deque[Job], running: Sequence[Attempt]) -> Iterator[Attempt]:
        """Take from `line` the jobs that can go now. They all have the same needs."""

    def obstacle(self, waiting: Sequence[Needs], running: Sequence[Attempt]) -> str | None:
        """Why jobs cannot run, if that is so. Raises `RequestError` if none ever will."""
        return None
