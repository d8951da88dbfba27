"""`hydra/launcher=slurm`: job arrays, through submitit."""

import contextlib
import io
import logging
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import submitit

from ...devices.allocation import Needs
from ...devices.gpu import GIB
from ...errors import BerthError, RequestError
from ...process.launch import Launch
from ...ranks.meeting import serve
from ...ranks.orders import dismiss
from ...stored.journal import JOURNAL, append_event, read_jobs
from ..job import Job
from . import Attempt
from .agent import (
    BEGUN,
    LATE_SECONDS,
    JobOrder,
    RemoteAttempt,
    SchedulerExecutor,
    describe_share,
    ending,
    granted,
    run_agent,
)
from .settings import SlurmSettings

log = logging.getLogger(__name__)

_WARNING = signal.SIGUSR2  # what submitit has Slurm send before the time limit
_SQUEUE_SECONDS = 10.0
_LONGEST_PAUSE = 60.0  # between tries at jobs that were refused
_PASSED_ON = ("partition", "account", "qos", "constraint", "cpus_per_task", "array_parallelism")
# A site may give these defaults as SBATCH_ variables, which sbatch prefers to a script's options.
_SITE_DEFAULTS = ("partition", "account", "qos", "constraint", "reservation")
# sbatch's words for a full queue, and for a controller that is out of reach.
_FULL = re.compile(r"Submit\w*Limit|temporarily una")
_UNREACHABLE = re.compile(r"Unable to contact|Socket timed out")
_ARRAY_SIZE = 1000  # within Slurm's default limit
_ANSWER_SECONDS = 120.0
# These say which Slurm to talk to.
_CONNECTION = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


class SlurmError(Exception):
    """A Slurm command failed, and this is what it said."""


@contextlib.contextmanager
def clean_environment(keep: Sequence[str] = ()) -> Iterator[None]:
    """Hide the variables that would change what a command does, or that a job would inherit."""
    kept = {name: os.environ[name] for name in (*_CONNECTION, *keep) if name in os.environ}
    more = [name for name in os.environ if name.startswith(("SQUEUE_", "SCANCEL_", "SCONTROL_"))]
    with submitit.helpers.clean_env(more):
        os.environ.update(kept)
        yield


def run_command(*command: str) -> str:
    """Run a Slurm command, and return its output. Raises `SlurmError` if it fails."""
    try:
        with clean_environment():
            answer = subprocess.run(
                command, capture_output=True, errors="replace", timeout=_ANSWER_SECONDS
            )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmError(str(error)) from None
    if answer.returncode:
        raise SlurmError(answer.stderr.strip() or f"{command[0]} exited with {answer.returncode}")
    return answer.stdout


def max_array_size() -> int:
    """Return how many jobs one array may have here. It is 1 where arrays are turned off."""
    try:
        config = run_command("scontrol", "show", "config")
    except SlurmError:
        return _ARRAY_SIZE  # an array that is refused is tried again at half the size
    limits = re.findall(r"\b(?:MaxArraySize|max_array_tasks) *= *(\d+)", config)
    return max(1, min([_ARRAY_SIZE, *map(int, limits)]))


def cancel_left_behind(sweep: Path, ids: Collection[str]) -> list[str]:
    """Cancel those of these jobs that Slurm still has for the sweep, and wait until they end."""

    def living() -> list[str]:
        # By its script, since Slurm uses an id again after a reset.
        listed = (line.partition(" ") for line in _squeue("%i %o").splitlines())
        ours = (sweep / "slurm").resolve()
        return [name for name, _, path in listed if name in ids and Path(path).parent == ours]

    try:
        if cancelled := living():
            run_command("scancel", *cancelled)
        while living():
            time.sleep(1)
    except SlurmError as error:
        raise RequestError(
            f"Cannot stop the jobs that {sweep} has on Slurm: {error}\nTry again on a login node."
        ) from None
    return cancelled


def _squeue(columns: str) -> str:
    options = ("--noheader", "--all", "--array", f"--user={os.getuid()}")
    return run_command("squeue", *options, f"-o{columns}")


class Listing:
    """The user's jobs, as squeue last listed them. sacct would need a site's accounting."""

    def __init__(self) -> None:
        self.jobs: set[str] = set()
        self.count = 0  # of the times that squeue has answered
        self.error: str | None = None  # why it did not, the last time
        self._asked_at = float("-inf")

    def refresh(self, older_than: float = 0) -> None:
        """Ask again. A failure changes only `error`: a restarting controller has lost no job."""
        if time.monotonic() - self._asked_at < older_than:
            return
        try:
            listed = _squeue("%i")
            self.jobs, self.count, self.error = set(listed.split()), self.count + 1, None
        except SlurmError as error:
            self.error = str(error)
        self._asked_at = time.monotonic()


@dataclass(frozen=True)
class _Refusal:
    message: str
    final: bool  # whether waiting cannot help
    queued: int  # how many of the sweep's jobs Slurm had then
    pause: float
    until: float


class SlurmExecutor(SchedulerExecutor):
    """Submits jobs as Slurm arrays, within the cluster's limits."""

    settings: SlurmSettings

    def __init__(self, settings: SlurmSettings) -> None:
        memory = int(settings.mem_gb * GIB) if settings.mem_gb else None
        super().__init__(bool(settings.gres), settings.cpus_per_task, memory, settings.nodes)
        self.settings, self.capacity = settings, settings.array_parallelism
        self._grace = settings.signal_delay_s
        self._listing = Listing()
        self._submitted: set[str] = set()
        self._refusals: dict[Needs, _Refusal] = {}
        self._warned_of_grace = False
        key, limit = settings.time_limit()
        if limit <= settings.signal_delay_s:
            raise RequestError(
                f"hydra.launcher.{key} gives a job {limit:g} seconds, but it is told to save and "
                f"requeue {settings.signal_delay_s} seconds before its end, so it would never "
                "train. Raise that limit, or lower hydra.launcher.signal_delay_s."
            )

    def prepare(self, needs: Sequence[Needs]) -> str:
        nodes = self.settings.nodes
        if uneven := [need.ranks for need in needs if need.ranks % nodes]:
            raise RequestError(
                f"hydra.launcher.nodes={nodes} cannot share {uneven[0]} rank(s) equally. Make "
                "device.count a multiple of it."
            )
        return f"on Slurm, {describe_share(needs, str(self.settings.gres), self._cores)}"

    @contextlib.contextmanager
    def connected(self, sweep: Path) -> Iterator[None]:
        if not shutil.which("sbatch"):
            raise RequestError("hydra/launcher=slurm needs sbatch. Run it on a login node.")
        if not str(sweep).isprintable() or "%" in str(sweep):
            raise RequestError(f"Slurm would misread the path {sweep}. Change hydra.sweep.dir.")
        self._check_none_queued(sweep)
        self._max_array = max_array_size()
        logging.getLogger("submitit").setLevel(logging.ERROR)
        self._sweep = sweep
        yield

    def start(self, line: deque[Job], running: Sequence[Attempt]) -> Iterator[Attempt]:
        needs, queued = line[0].task.needs, len(running)
        refusal = self._refusals.get(needs)
        if refusal and queued >= refusal.queued and time.monotonic() < refusal.until:
            return
        size = 1 if refusal else self._max_array
        # Slurm throttles each array by itself, so only one that is alone may be over the limit.
        while line and (room := self.capacity - queued if queued else len(line)) > 0:
            jobs = [line[index] for index in range(min(size, room, len(line)))]
            try:
                handles = self._submit(jobs)
            except SlurmError as error:
                # MaxSubmitJobs counts all of a user's jobs, so only sbatch knows how many fit.
                if len(jobs) > 1 and not _UNREACHABLE.search(str(error)):
                    size = len(jobs) // 2
                    continue
                self._note_refusal(needs, str(error), queued)
                return
            if self._refusals.pop(needs, None):
                size = self._max_array
            queued += len(jobs)
            for job, handle in zip(jobs, handles, strict=True):
                self._submitted.add(handle.job_id)
                append_event(self._sweep, job.number, slurm_id=handle.job_id)
            yield from (_SlurmAttempt(line.popleft(), handle, self._listing) for handle in handles)

    def why_waiting(self, waiting: Sequence[Needs], running: Sequence[Attempt]) -> str | None:
        refusals = [self._refusals[needs] for needs in waiting if needs in self._refusals]
        if waiting and not running and sum(r.final for r in refusals) == len(waiting):
            raise RequestError(
                f"Slurm refused the jobs: {refusals[0].message}\nCorrect hydra.launcher's keys "
                f"in: berth resume {shlex.quote(str(self._sweep))} hydra.launcher.KEY=VALUE"
            )
        if refusals:
            return f"Some jobs wait, and will be submitted again: {refusals[0].message}"
        if self._listing.error:
            return f"Waiting for squeue to answer: {self._listing.error}"
        return None

    def _check_none_queued(self, sweep: Path) -> None:
        """A launcher that was killed leaves its jobs in the queue."""
        jobs = read_jobs(sweep) if (sweep / JOURNAL).exists() else []
        if not (earlier := {job["slurm_id"] for job in jobs if job.get("slurm_id")}):
            return
        self._listing.refresh()
        if self._listing.error:
            raise RequestError(
                f"Cannot tell whether Slurm still has jobs of {sweep}: {self._listing.error}\n"
                "Try again once squeue answers."
            )
        if earlier & self._listing.jobs:
            raise RequestError(
                f"Slurm still has jobs of {sweep}. Let them finish, or stop them first with: "
                f"berth stop {shlex.quote(str(sweep))}"
            )

    def _note_refusal(self, needs: Needs, message: str, queued: int) -> None:
        final = not (queued or _FULL.search(message) or _UNREACHABLE.search(message))
        if final and self._submitted:  # a job counts against limits for a while after its result
            self._listing.refresh()
            final = not self._listing.error and not self._submitted & self._listing.jobs
        earlier = self._refusals.get(needs)
        pause = 1.0
        if earlier and queued >= earlier.queued:  # no job has ended since, to make room
            pause = min(2 * earlier.pause, _LONGEST_PAUSE)
        self._refusals[needs] = _Refusal(message, final, queued, pause, time.monotonic() + pause)

    def _submit(self, jobs: Sequence[Job]) -> list[Any]:
        """Submit one array, and return submitit's handles. Raises `SlurmError` if it is refused."""
        settings = self.settings
        grace = max(job.task.grace or 0 for job in jobs)
        if grace > settings.signal_delay_s and not self._warned_of_grace:
            self._warned_of_grace = True
            log.warning(
                "checkpoint.grace is %g, but a job is warned only %d seconds before its time "
                "limit. Raise hydra.launcher.signal_delay_s.",
                grace,
                settings.signal_delay_s,
            )
        calls = [self.order(job) for job in jobs], [settings.max_requeues] * len(jobs)
        given = {key: getattr(settings, key) for key in _PASSED_ON} | settings.additional_parameters
        defaults = [f"SBATCH_{key.upper()}" for key in _SITE_DEFAULTS if given.get(key) is None]
        try:
            # submitit prints a refusal as well as raising it.
            with (
                clean_environment(defaults),
                contextlib.redirect_stderr(io.StringIO()),
            ):
                return list(self._executor(jobs[0].task.needs).map_array(_agent, *calls))
        except submitit.core.utils.FailedJobError as error:
            # It names its files after a job only once that has been accepted.
            for path in (self._sweep / "slurm").iterdir():
                if re.fullmatch(r"\w{32}\.pkl|\.submission.*", path.name) and not path.is_symlink():
                    path.unlink()
            raise SlurmError(str(error).strip()) from None

    def _executor(self, needs: Needs) -> Any:
        settings = self.settings
        executor = submitit.SlurmExecutor(self._sweep / "slurm")
        # On one node rank 0 starts the others. On several, each rank is a task.
        per_node = needs.ranks // settings.nodes
        tasks = 1 if settings.nodes == 1 else needs.ranks
        cores = settings.cpus_per_task * needs.ranks // tasks
        given = {key: getattr(settings, key) for key in _PASSED_ON} | {"cpus_per_task": cores}
        if tasks > 1:
            given |= {"nodes": settings.nodes, "ntasks_per_node": per_node}
        executor.update_parameters(
            **given,
            job_name="berth",
            time=settings.timeout_min,
            mem=f"{round(settings.mem_gb * 1024)}M" if settings.mem_gb else None,
            gres=_times(str(settings.gres), per_node) if needs.gpu else None,
            signal_delay_s=settings.signal_delay_s,
            stderr_to_stdout=True,
            # srun starts a copy for each task of the allocation, and does not inherit its cores.
            srun_args=[
                f"--nodes={settings.nodes}",
                f"--ntasks={tasks}",
                f"--cpus-per-task={cores}",
            ],
            additional_parameters={"requeue": True, **settings.additional_parameters},
        )
        return executor


def _times(gres: str, ranks: int) -> str:
    """Ask for the GPUs of one rank's `gres` that many times."""

    def multiplied(entry: str) -> str:
        match = re.fullmatch(r"(gpu(?::.*?)??)(?::(\d+))?", entry)
        return f"{match[1]}:{int(match[2] or 1) * ranks}" if match else entry

    return gres if ranks == 1 else ",".join(map(multiplied, gres.split(",")))


class _SlurmAttempt(RemoteAttempt):
    def __init__(self, job: Job, handle: Any, listing: Listing) -> None:
        super().__init__(job)
        self._handle, self._listing = handle, listing
        self._last_seen = self._last_checked = listing.count
        self._missing_since: float | None = None
        self._cancelled = False

    def stop(self) -> None:
        self.signalled = True
        with contextlib.suppress(SlurmError):
            run_command("scancel", self._handle.job_id)
            self._cancelled = True

    kill = stop

    def _look(self) -> bytes | str | None:
        handle, listing = self._handle, self._listing
        with contextlib.suppress(OSError):
            _, result = submitit.core.utils.pickle_load(handle.paths.result_pickle)
            return result if isinstance(result, bytes) else str(result)  # the agent's traceback
        listing.refresh(older_than=1 if self.signalled else _SQUEUE_SECONDS)
        if listing.count == self._last_checked:
            return None
        self._last_checked = listing.count
        if handle.job_id in listing.jobs:
            self._last_seen, self._missing_since = listing.count, None
            if self.signalled and not self._cancelled:
                self.stop()
            return None
        # A job that was cancelled writes no result, so there is none to wait for.
        self._missing_since = self._missing_since or time.monotonic()
        waited = self.signalled or time.monotonic() - self._missing_since >= LATE_SECONDS
        if waited and listing.count - self._last_seen >= 2:
            return f"Slurm ended its job {handle.job_id}. See {handle.paths.stdout}"
        return None


def _launch() -> Launch | None:
    """Return this task's place, if the job has several."""
    if submitit.JobEnvironment().num_tasks == 1:
        return None
    task = submitit.helpers.TorchDistributedEnvironment()
    place = task.rank, task.world_size, task.local_rank, task.local_world_size
    return Launch(*place, task.master_addr, task.master_port, scheduled=True)


def _agent(order: JobOrder, max_requeues: int) -> bytes:
    heard: set[int] = set()
    for number in (_WARNING, signal.SIGTERM):
        signal.signal(number, lambda number, _: heard.add(number))
    # Slurm sends the warning to every process of the job. All inherit this, and so outlive it.
    signal.pthread_sigmask(signal.SIG_BLOCK, {_WARNING})

    def interrupted() -> bool:
        heard.update(signal.sigpending() & {_WARNING})
        return bool(heard)

    launch = _launch()
    if launch and launch.rank:
        from ...training.team import serve_rank_0

        with contextlib.suppress(BerthError):  # which rank 0 reports
            serve_rank_0(launch, lambda *_: granted(order, launch))
        return b""
    if launch:
        serve(launch)
    job, again = run_agent(order, interrupted, launch and replace(launch, has_store=True))
    if launch:
        dismiss(launch, 0)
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
