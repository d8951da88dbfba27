"""`hydra/launcher=slurm`: a job array, through submitit."""

import contextlib
import logging
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import submitit

from app.devices.gpu import GIB
from app.errors import RequestError
from app.launch.granted import (
    BEGUN,
    Order,
    RemoteAttempt,
    Scheduler,
    describe_share,
    ending,
    run_granted,
)
from app.launch.job import Job
from app.launch.settings import SlurmSettings
from app.launch.site import Attempt
from app.launch.work import Needs
from app.runs.journal import JOURNAL, append_event, read_jobs

_ARRAY_SIZE = 1000  # Slurm's default limit
_WARNING = signal.SIGUSR2  # what submitit has Slurm send before the time limit
_SQUEUE_SECONDS = 10.0
_PASSED_ON = ("partition", "account", "qos", "constraint", "cpus_per_task", "array_parallelism")


class Slurm(Scheduler):
    settings: SlurmSettings

    def __init__(self, settings: SlurmSettings) -> None:
        memory = int(settings.mem_gb * GIB) if settings.mem_gb else None
        super().__init__(bool(settings.gres), settings.cpus_per_task, memory)
        self.settings, self.capacity = settings, settings.array_parallelism
        self._listed: set[str] = set()
        self._listed_at, self.listings = 0.0, 0

    def divide(self, needs: Sequence[Needs]) -> str:
        return f"on Slurm, {describe_share(needs, str(self.settings.gres), self._cores)}"

    @contextlib.contextmanager
    def serving(self, sweep: Path, hydra: bytes) -> Iterator[None]:
        if not shutil.which("sbatch"):
            raise RequestError("hydra/launcher=slurm needs sbatch. Run it on a login node.")
        if not str(sweep).isprintable() or "%" in str(sweep):
            raise RequestError(f"Slurm would misread the path {sweep}. Change hydra.sweep.dir.")
        earlier = (
            [job.get("slurm_id") for job in read_jobs(sweep)] if (sweep / JOURNAL).exists() else []
        )
        if living := [name for name in earlier if name and self.lists(name)]:
            raise RequestError(
                f"Slurm still has jobs of {sweep}. Let them finish, or stop them first with: "
                f"scancel {' '.join(sorted({name.partition('_')[0] for name in living}))}"
            )
        logging.getLogger("submitit").setLevel(logging.ERROR)
        with super().serving(sweep, hydra):
            yield

    def start(self, line: deque[Job], running: Sequence[Attempt]) -> Iterator[Attempt]:
        while line:
            jobs = [line.popleft() for _ in range(min(len(line), _ARRAY_SIZE))]
            calls = [self.order(job) for job in jobs], [self.settings.max_requeues] * len(jobs)
            try:
                handles = self._executor(jobs[0].work.needs).map_array(_agent, *calls)
            except submitit.core.utils.FailedJobError as error:
                line.extendleft(reversed(jobs))
                raise RequestError(
                    f"Slurm refused the jobs: {str(error).strip()}\nCorrect hydra.launcher's keys "
                    f"in: berth resume {self._sweep} hydra.launcher.KEY=VALUE"
                ) from None
            for job, handle in zip(jobs, handles, strict=True):
                append_event(self._sweep, job.number, slurm_id=handle.job_id)
            yield from (_Task(job, handle, self) for job, handle in zip(jobs, handles, strict=True))

    def lists(self, name: str, within: float = _SQUEUE_SECONDS) -> bool:
        """Whether that job is in the queue. sacct needs accounting, which a site may lack."""
        if time.monotonic() - self._listed_at >= within:
            command = ["squeue", "--noheader", "--all", "--array", f"--user={os.getuid()}", "-o%i"]
            answer = subprocess.run(command, capture_output=True, text=True)
            self._listed_at = time.monotonic()
            if answer.returncode == 0:  # a controller that is restarting has lost nothing
                self._listed, self.listings = set(answer.stdout.split()), self.listings + 1
        return name in self._listed

    def _executor(self, needs: Needs) -> Any:
        settings = self.settings
        executor = submitit.SlurmExecutor(self._sweep / "slurm")
        executor.update_parameters(
            **{key: getattr(settings, key) for key in _PASSED_ON},
            job_name="berth",
            time=settings.timeout_min,
            mem=f"{round(settings.mem_gb * 1024)}M" if settings.mem_gb else None,
            gres=settings.gres if needs.gpu else None,
            signal_delay_s=settings.signal_delay_s,
            stderr_to_stdout=True,
            srun_args=[f"--cpus-per-task={settings.cpus_per_task}"],  # srun does not inherit it
            additional_parameters={"requeue": True, **settings.additional_parameters},
        )
        return executor


class _Task(RemoteAttempt):
    def __init__(self, job: Job, handle: Any, slurm: Slurm) -> None:
        super().__init__(job)
        self._handle, self._slurm, self._last_seen = handle, slurm, slurm.listings

    def stop(self) -> None:
        self.signalled = True
        subprocess.run(["scancel", self._handle.job_id], capture_output=True)

    kill = stop

    def _look(self) -> bytes | str | None:
        handle = self._handle
        if handle.paths.result_pickle.exists():
            _, result = submitit.core.utils.pickle_load(handle.paths.result_pickle)
            return result if isinstance(result, bytes) else str(result)  # the agent's traceback
        if self._slurm.lists(handle.job_id, 1 if self.signalled else _SQUEUE_SECONDS):
            self._last_seen = self._slurm.listings
        # Missing twice, since a file can take a while to show on shared storage.
        if self._slurm.listings - self._last_seen < 2:
            return None
        return f"Slurm ended its job {handle.job_id}. See {handle.paths.stdout}"


def _agent(order: Order, max_requeues: int) -> bytes:
    heard: set[int] = set()
    for number in (_WARNING, signal.SIGTERM):
        signal.signal(number, lambda number, _: heard.add(number))
    # Slurm sends the warning to every process of the job. All inherit this, and so outlive it.
    signal.pthread_sigmask(signal.SIG_BLOCK, {_WARNING})

    def interrupted() -> bool:
        heard.update(signal.sigpending() & {_WARNING})
        return bool(heard)

    job, again = run_granted(order, interrupted)
    if job.status == "finished" or not interrupted():
        return ending(job, again)
    (job.folder / BEGUN).unlink(missing_ok=True)
    # After a SIGTERM alone, Slurm itself requeues a preempted job, and not a cancelled one.
    if _WARNING in heard:
        if int(os.environ.get("SLURM_RESTART_COUNT", 0)) >= max_requeues:
            job.status = "failed"
            job.error = "It ran out of time and of hydra.launcher.max_requeues. Use `berth resume`."
            return ending(job, again=False)
        subprocess.run(["scontrol", "requeue", submitit.JobEnvironment().job_id], check=True)
    sys.exit(128 + max(heard))  # which leaves no result
