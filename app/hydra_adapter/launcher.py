"""Hydra's launcher: compose and check every job, then run them where the settings say."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import cloudpickle
from hydra._internal.callbacks import Callbacks
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import CompactHydraException
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from ..errors import BerthError, RequestError, check_extra
from ..process.signals import StopRequest, handling
from ..runs.lock import locked
from ..sweep.display import Display
from ..sweep.executors import Executor
from ..sweep.executors.gpu_slots import gpu_pool
from ..sweep.executors.local import LocalExecutor
from ..sweep.executors.settings import LocalSettings, RaySettings, SlurmSettings, read_settings
from ..sweep.job import Job, Needs
from ..sweep.queue import Feeder, Queue
from .grid import Composer

_SETTLED = ("finished", "pruned")


# Hydra shows a CompactHydraException without a traceback, in other applications too.
class JobFailed(BerthError, CompactHydraException):
    pass


class SweepRefused(RequestError, CompactHydraException):
    pass


@contextlib.contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise SweepRefused(str(error)) from None


class Launcher:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings

    @_refusals()
    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self._site = open_executor(self._settings)
        self._sweep = Path(str(config.hydra.sweep.dir)).absolute()
        self._hydra = pickled_hydra(hydra_context.callbacks)
        self._composer = Composer(hydra_context.config_loader, config, task_function)

    @_refusals()
    def launch(self, batch: Sequence[Sequence[str]], first_number: int) -> list[JobReturn]:
        jobs = [
            self._composer.job(number, list(overrides), self._site.inventory)
            for number, overrides in enumerate(batch, first_number)
        ]
        with locked(self._sweep):
            for job in jobs:
                job.work.accept()
            run_jobs(jobs, self._site, self._sweep, self._hydra)
        return [
            job.result
            or JobReturn(job.overrides, status=JobStatus.FAILED, _return_value=_failure(job, jobs))
            for job in jobs
        ]


def open_executor(values: dict[str, Any], *, resuming: bool = False) -> Executor:
    """From `hydra.launcher`. It starts nothing yet."""
    settings = read_settings(values)
    if isinstance(settings, SlurmSettings):
        check_extra("hydra/launcher=slurm", "slurm", "submitit")
        from ..sweep.executors.slurm import SlurmExecutor

        return SlurmExecutor(settings)
    if isinstance(settings, RaySettings):
        check_extra("hydra/launcher=ray", "ray")
        from ..sweep.executors.ray import RayExecutor

        return RayExecutor(settings)
    assert isinstance(settings, LocalSettings)
    node = LocalExecutor(settings)
    if not resuming:  # then its jobs may have been moved off GPUs that are gone
        gpu_pool(settings, node.inventory)
    return node


def pickled_hydra(callbacks: Callbacks | None = None) -> bytes:
    return bytes(cloudpickle.dumps((Singleton.get_state(), callbacks or Callbacks())))


def run_jobs(
    jobs: Sequence[Job],
    site: Executor,
    sweep: Path,
    hydra: bytes,
    to_come: tuple[str, Sequence[Needs], Feeder] | None = None,
) -> None:
    """A search has its jobs `to_come`: a title for them, what they may need, and their source."""
    known = (f"{len(jobs)} job(s)", [job.work.needs for job in jobs], lambda _: None)
    title, needs, feed = to_come or known
    display, stop = Display(), StopRequest()
    display.say(f"{title} in {sweep}: {site.divide(needs)}")
    with site.serving(sweep, hydra), handling(stop.receive), display.showing():
        queue = Queue(site, sweep, display)
        queue.add(jobs)
        queue.run(stop, feed)
    stop.check()


def raise_if_unfinished(jobs: Sequence[Job]) -> None:
    for job in jobs:
        if job.status not in _SETTLED:
            raise _failure(job, jobs)


def _failure(job: Job, jobs: Sequence[Job]) -> JobFailed:
    unfinished = sum(other.status not in _SETTLED for other in jobs)
    fate = f"failed; its log is {job.log}" if job.status == "failed" else f"was {job.status}"
    return JobFailed(f"{unfinished} of {len(jobs)} jobs did not finish. Job {job.number} {fate}")
