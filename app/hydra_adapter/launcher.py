"""Berth's executors as a Hydra launcher, for other applications and other sweepers."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import CompactHydraException
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from ..devices.inventory import Inventory
from ..errors import BerthError, RequestError
from ..snapshots.choice import submitted_code
from ..stored.lock import locked
from ..sweeps.executors import open_executor
from ..sweeps.job import Job, Task
from ..sweeps.queue import JobSource, run_sweep
from .jobs import HydraJob
from .sweeps import Composer, Sweep, TrainingTasks
from .tasks import ApplicationTask
from .templates import Template


class JobFailed(BerthError, CompactHydraException):
    """A job did not finish. Hydra shows this without a traceback, in other applications too."""


class SweepRefused(RequestError, CompactHydraException):
    """A sweep cannot be run as asked. Hydra shows this without a traceback."""


@contextlib.contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise SweepRefused(str(error)) from None


class Launcher:
    """What the plugin in hydra_plugins/ hands its calls to."""

    def __init__(self, settings: Mapping[str, object]) -> None:
        self._settings = settings

    @_refusals()
    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        """Get ready for a sweep of `task_function`."""

        def application(job: HydraJob, _: Template, inventory: Inventory) -> Task:
            return ApplicationTask(job, task_function, inventory)

        ours = task_function if isinstance(task_function, TrainingTasks) else None
        executor = open_executor(self._settings)
        code = ours.code if ours else submitted_code(config.get("snapshot") is not False)
        self._sweep = Sweep(config, executor, hydra_context.callbacks, code)
        self._composer = Composer(hydra_context.config_loader, self._sweep, ours or application)

    @_refusals()
    def launch(self, batch: Sequence[Sequence[str]], first_number: int) -> list[JobReturn]:
        """Run one batch of the sweeper's jobs. Hydra itself calls the sweep's callbacks."""
        jobs = [self._composer.job(n, list(each)) for n, each in enumerate(batch, first_number)]
        with locked(self._sweep.folder), self._sweep.code.frozen(self._sweep.folder):
            run_sweep(source := JobSource(jobs), self._sweep.executor, self._sweep.folder)
        return [_job_return(job, source) for job in jobs]


def _job_return(job: Job, source: JobSource) -> JobReturn:
    if isinstance(job.result, JobReturn):
        return job.result
    if job.status == "finished":
        return JobReturn(job.overrides, status=JobStatus.COMPLETED)
    failure = JobFailed(source.describe_failure(job))
    return JobReturn(job.overrides, status=JobStatus.FAILED, _return_value=failure)
