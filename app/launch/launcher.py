"""`hydra/launcher=gpu`: each job in a fresh process, on a GPU of its own."""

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

from app.devices.cards import why_no_gpu
from app.devices.inventory import Inventory, take_inventory
from app.errors import BerthError, RequestError
from app.launch.compose import Composer
from app.launch.display import Display
from app.launch.job import Job
from app.launch.queue import Queue
from app.launch.slots import Settings, Slots, gpu_pool, read_settings
from app.runs.lock import locked
from app.runs.signals import StopRequest, handling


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


class LocalLauncher:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._raw_settings = settings

    @_refusals()
    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self._settings = read_settings(self._raw_settings)
        self._inventory = take_inventory()
        gpu_pool(self._settings, self._inventory)
        self._sweep = Path(str(config.hydra.sweep.dir)).absolute()
        self._hydra = pickled_hydra(hydra_context.callbacks)
        self._composer = Composer(hydra_context.config_loader, config, task_function)

    @_refusals()
    def launch(self, batch: Sequence[Sequence[str]], first_number: int) -> list[JobReturn]:
        jobs = [
            self._composer.job(number, list(overrides), self._inventory)
            for number, overrides in enumerate(batch, first_number)
        ]
        with locked(self._sweep):
            run_jobs(jobs, self._settings, self._inventory, self._sweep, self._hydra)
        return [
            job.result
            or JobReturn(job.overrides, status=JobStatus.FAILED, _return_value=failure(job, jobs))
            for job in jobs
        ]


def pickled_hydra(callbacks: Callbacks | None = None) -> bytes:
    return bytes(cloudpickle.dumps((Singleton.get_state(), callbacks or Callbacks())))


def run_jobs(
    jobs: Sequence[Job], settings: Settings, inventory: Inventory, sweep: Path, hydra: bytes
) -> None:
    slots = Slots(settings, inventory, [job.work.needs for job in jobs])
    display, stop = Display(jobs, inventory), StopRequest()
    display.say(f"{len(jobs)} job(s) in {sweep}: {slots}")
    if not inventory.usable:
        display.say(f"No job gets a GPU: {why_no_gpu(inventory)}.")
    with handling(stop.receive), display.showing():
        Queue(settings, slots, sweep, hydra, display).run(jobs, stop)
    stop.check()


def failure(job: Job, jobs: Sequence[Job]) -> JobFailed:
    unfinished = sum(other.status != "finished" for other in jobs)
    fate = f"failed; its log is {job.log}" if job.status == "failed" else f"was {job.status}"
    return JobFailed(f"{unfinished} of {len(jobs)} jobs did not finish. Job {job.number} {fate}")
