"""Executors run a sweep's jobs: on this node, or wherever a scheduler puts them."""

import contextlib
import importlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ...config.fields import read
from ...devices.allocation import Allocation, Needs
from ...devices.gpu import Gpu
from ...devices.inventory import Inventory
from ...errors import RequestError, check_extra
from ...process.launch import current_launch
from ..job import Job, Task
from .settings import LocalSettings, RaySettings, Settings, SlurmSettings

# For each `hydra/launcher`: its settings, its executor, and the library that its extra installs.
_EXECUTORS: dict[str, tuple[type[Settings], str, str | None]] = {
    "gpu": (LocalSettings, "local.LocalExecutor", None),
    "slurm": (SlurmSettings, "slurm.SlurmExecutor", "submitit"),
    "ray": (RaySettings, "ray.RayExecutor", "ray"),
}


class Attempt:
    """One try at a job. This base class is a try that could not be started."""

    def __init__(self, job: Job, error: str | None = None) -> None:
        self.job, job.error = job, error
        self.signalled = False  # whether it has been told to stop
        self.preempted = False  # whether that was to give way to another job

    def has_begun(self) -> bool:
        """Say whether it has left the scheduler's queue. From then on, the job says where it is."""
        return True

    def has_ended(self) -> bool:
        """Say whether it, and all that it started, has ended."""
        return True

    def stop(self) -> None:
        """Tell it to save and end."""

    def kill(self) -> None:
        """End it at once."""

    def conclude(self) -> bool:
        """Write how it went into the job, and say whether another try might go better."""
        self.job.status = "failed"
        return False


class Executor(ABC):
    """Starts jobs somewhere. Making one starts nothing."""

    settings: Settings
    inventory: Inventory  # what jobs are checked against
    capacity: int  # how many jobs can run at once
    gpus: Sequence[Gpu] | None = None  # those that it hands out, if they are this node's

    def check(self) -> None:  # noqa: B027 (a scheduler's nodes cannot be seen from here)
        """Refuse settings that a new sweep could not use, even if no job needs them."""

    def check_task(self, task: Task) -> None:  # noqa: B027 (most executors run any)
        """Refuse a task that does not go with the settings."""

    @abstractmethod
    def prepare(self, needs: Sequence[Needs]) -> str:
        """Get ready for jobs with these needs, and describe how they will run."""

    @abstractmethod
    def example(self, needs: Needs, number: int) -> Allocation:
        """Return an allocation that such a job might get, for `berth plan`."""

    @contextlib.contextmanager
    def connected(self, sweep: Path) -> Iterator[None]:
        """Reach the scheduler, for as long as the sweep in that folder runs."""
        yield

    @abstractmethod
    def start(self, line: deque[Job], running: Sequence[Attempt]) -> Iterator[Attempt]:
        """Take from `line` the jobs that can go now, and start them. They have the same needs."""

    def keep_places(self, lines: Mapping[Needs, deque[Job]]) -> None:  # noqa: B027
        """Keep the waiting jobs in the node's queue, at every tick. A scheduler has its own."""

    def to_preempt(self, running: Sequence[Attempt]) -> list[Attempt]:
        """Pick the attempts that must now give way to others' jobs."""
        return []

    def why_waiting(self, waiting: Sequence[Needs], running: Sequence[Attempt]) -> str | None:
        """Explain why jobs cannot run, if that is so. Raises `RequestError` if none ever will."""
        return None


def executor_name(launcher: Mapping[str, object]) -> str:
    """Return the `hydra/launcher` option that the values of `hydra.launcher` come from."""
    return str(launcher.get("_scheduler_", "gpu"))


def open_executor(launcher: Mapping[str, object], *, resuming: bool = False) -> Executor:
    """Make the executor that the values of `hydra.launcher` describe."""
    if current_launch():
        raise RequestError(
            "torchrun starts one run, and not a sweep. For jobs on several GPUs, leave torchrun "
            "out and give device.count."
        )
    schema, path, library = _EXECUTORS.get(name := executor_name(launcher), _EXECUTORS["gpu"])
    settings = read(schema, {k: v for k, v in launcher.items() if k[0] != "_"}, "hydra.launcher.")
    if library:
        check_extra(f"hydra/launcher={name}", name, library)
    module, kind = path.split(".")
    executor: Executor = getattr(importlib.import_module(f".{module}", __name__), kind)(settings)
    if not resuming:  # then its jobs may have been moved off GPUs that are gone
        executor.check()
    return executor
