"""`hydra/launcher=ray`: a task for each job, on a local or an existing cluster."""

import contextlib
import logging
import os
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import ray

from ...devices.allocation import Needs
from ...devices.gpu import MASK
from ...devices.inventory import take_inventory
from ...errors import RequestError, describe
from ...process.parent import replace_inherited, set_planned_variables
from ..job import Job
from . import Attempt
from .agent import (
    STOP,
    JobOrder,
    RemoteAttempt,
    SchedulerExecutor,
    describe_share,
    ending,
    run_agent,
)
from .settings import RaySettings


class RayExecutor(SchedulerExecutor):
    """Runs each job as a Ray task, which holds its share of a GPU."""

    settings: RaySettings

    def __init__(self, settings: RaySettings) -> None:
        self.settings, self._needs_gpu, self._fewest_ranks = settings, False, 1
        self._address = settings.address or os.environ.get("RAY_ADDRESS") or "local"
        self._here = take_inventory() if self._address == "local" else None
        # A cluster that has no GPU now may grow one.
        possible = self._here is None or bool(self._here.usable)
        super().__init__(possible and settings.num_gpus > 0, settings.num_cpus, None)

    def prepare(self, needs: Sequence[Needs]) -> str:
        self._needs_gpu = all(need.gpu for need in needs)
        self._fewest_ranks = min((need.ranks for need in needs), default=1)
        self._most_ranks = max((need.ranks for need in needs), default=1)
        cards = max((need.cards for need in needs), default=0)
        if cards > 1 and self.settings.num_gpus < 1:
            raise RequestError("Each rank needs a whole GPU. Set hydra.launcher.num_gpus=1.")
        if self._here and cards > self.settings.init.get("num_gpus", len(self._here.usable)):
            raise RequestError(f"A job needs {cards} GPUs, which is more than this node has.")
        return f"on Ray, {describe_share(needs, f'{self.settings.num_gpus:g} GPU', self._cores)}"

    @property
    def capacity(self) -> int:  # type: ignore[override]
        """How many jobs fit the cluster as it is now."""
        found = ray.cluster_resources()
        fitting = [found.get("CPU", 0) / self._cores]
        if self._needs_gpu:
            fitting.append(found.get("GPU", 0) / self.settings.num_gpus)
        # An autoscaler adds nodes only for tasks that are waiting.
        pending = 0 if self._here else self.settings.max_pending
        return max(1, int(min(fitting) / self._fewest_ranks) + pending)

    @contextlib.contextmanager
    def connected(self, sweep: Path) -> Iterator[None]:
        options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
        if here := self._here:
            options |= {
                "num_gpus": len(here.usable),
                "num_cpus": here.cores,
                "include_dashboard": False,
            }
            # Ray hands out the entries of this, so its jobs get the cards that we are allowed.
            set_planned_variables({MASK: ",".join(gpu.uuid for gpu in here.usable)})
        options |= self.settings.init
        if (cores := self._cores * self._most_ranks) > options.get("num_cpus", cores):
            raise RequestError(
                "hydra.launcher.num_cpus is more than this node has for each rank. Lower it."
            )
        try:
            ray.init(self._address, **options)
        except Exception as error:
            raise RequestError(
                f"Ray cannot be started or reached ({describe(error)}). Check "
                "hydra.launcher.address and hydra.launcher.init."
            ) from None
        try:
            yield
        finally:
            ray.shutdown()

    def start(self, line: deque[Job], running: Sequence[Attempt]) -> Iterator[Attempt]:
        needs = line[0].task.needs
        task: Any = ray.remote(
            num_gpus=self.settings.num_gpus * needs.cards,
            num_cpus=self._cores * needs.ranks,
            max_calls=1,
            max_retries=self.settings.max_restarts,
        )(_agent)
        while line:
            job = line.popleft()
            yield _RayAttempt(job, task.remote(self.order(job)))

    def why_waiting(self, waiting: Sequence[Needs], running: Sequence[Attempt]) -> str | None:
        idle = running and all(attempt.job.status == "queued" for attempt in running)
        return "Waiting for Ray to grant a job its share; see `ray status`." if idle else None


class _RayAttempt(RemoteAttempt):
    def __init__(self, job: Job, reference: Any) -> None:
        super().__init__(job)
        self._reference = reference

    def stop(self) -> None:
        self.signalled = True
        (self.job.folder / STOP).touch()
        if not self._begun:
            self.kill()

    def kill(self) -> None:
        ray.cancel(self._reference, force=True)

    def _look(self) -> bytes | str | None:
        if not ray.wait([self._reference], timeout=0)[0]:
            return None
        try:
            return bytes(ray.get(self._reference))
        except ray.exceptions.RayError as error:
            return f"Ray lost it: {describe(error)}"


def _agent(order: JobOrder) -> bytes:
    if order.gpus:  # Ray can be told to leave the mask alone
        granted = ray.get_runtime_context().get_accelerator_ids()["GPU"]
        replace_inherited({MASK: ",".join(granted)})
    job, again = run_agent(order, lambda: False)
    if job.status == "failed" and job.killed:
        os._exit(1)  # as if this worker had been killed too, so that Ray starts it again
    return ending(job, again)
