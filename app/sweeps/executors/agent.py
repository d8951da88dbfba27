"""The scheduler agent: it runs on the node that Slurm or Ray grants, and starts the job there.

The sweep and the agent see the same job folder, and signal each other by two files in it.
"""

import json
import os
import pickle
import platform
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ...devices import host
from ...devices.allocation import Allocation, Needs
from ...devices.gpu import GIB, MASK, Gpu
from ...devices.inventory import Inventory, take_inventory
from ...devices.planner import THREADS
from ...errors import RequestError
from ...process.launch import Launch
from ...process.parent import replace_inherited
from ...process.pickling import dumps
from ...stored.atomic import atomic_files
from ...stored.folder import read_record, record_death
from ..job import Job
from . import Attempt, Executor
from .local import GRACE_SECONDS, start_process

BEGUN, STOP = ".begun", ".stop"
_POLL_SECONDS = 0.5
# NFS may show an old file, or none, for a minute after another node has written it.
LATE_SECONDS = 75.0


@dataclass(frozen=True)
class JobOrder:
    """Everything that an agent needs to run a job on another node."""

    job: bytes
    working_dir: str
    path: list[str]
    threads: dict[str, str | None]  # as the user has them, since schedulers set their own
    gpus: int  # on each node
    cores: int
    memory: int | None
    grace: float


class SchedulerExecutor(Executor):
    """An executor whose nodes cannot be seen from here, so jobs are checked against a stand-in."""

    def __init__(self, gpu: bool, cores: int, memory: int | None, nodes: int = 1) -> None:
        """`cores` are for each rank, and a job's ranks are spread over that many `nodes`."""
        self._nodes = nodes
        cards = (Gpu("GPU-granted", 0, "the one that is granted", 80 * GIB),) if gpu else ()
        self._cores, self._memory, self._grace = cores, memory, GRACE_SECONDS
        self.inventory = Inventory(
            gpus=cards,
            allowed=dict(enumerate(cards)),
            cores=cores,
            memory=memory or host.usable_memory(),
            torch_cuda=bool(host.torch_cuda_version()),
            trouble=None if gpu else "the launcher has none to ask its scheduler for",
            scheduled=True,
        )

    def example(self, needs: Needs, number: int) -> Allocation:
        chosen = self.inventory.gpus * needs.cards
        cores = self._cores * needs.ranks
        return Allocation(cores, self.inventory.memory, chosen=chosen, in_sweep=True)

    def order(self, job: Job) -> JobOrder:
        """Clear a job's signal files, and pack it for an agent."""
        job.folder.mkdir(parents=True, exist_ok=True)
        for name in (BEGUN, STOP):
            (job.folder / name).unlink(missing_ok=True)
        needs = job.task.needs
        return JobOrder(
            job=dumps(job),
            working_dir=os.getcwd(),
            path=sys.path,
            threads={name: os.environ.get(name) for name in THREADS},
            gpus=needs.cards // self._nodes,
            cores=self._cores * (needs.ranks if self._nodes == 1 else 1),
            memory=self._memory,
            grace=self._grace,
        )


def describe_share(needs: Sequence[Needs], gpu: str, cores: int) -> str:
    """Describe what the scheduler will be asked to give each job."""
    wanting = sum(need.gpu for need in needs)
    text = f"{wanting} with {gpu} and {len(needs) - wanting} with no GPU, on {cores} core(s) each"
    return f"{text}; that is for each rank" if any(need.ranks > 1 for need in needs) else text


class RemoteAttempt(Attempt):
    """A try at a job that has been handed to a scheduler."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._ending: bytes | str | None = None
        self._ended_at: float | None = None
        self._ended = False
        self._begun, self._looked_at = False, 0.0

    def has_begun(self) -> bool:
        # The folder is on shared storage, and a sweep may have thousands.
        if not self._ended and time.monotonic() - self._looked_at >= _POLL_SECONDS:
            self._looked_at = time.monotonic()
            if self._ending is None:
                self._ending = self._look()
            if self._ending is not None:
                self._ended_at = self._ended_at or time.monotonic()
                overdue = time.monotonic() - self._ended_at >= LATE_SECONDS
                self._ended = overdue or not self._record_lags()
            try:
                self.job.where, self.job.gpus = json.loads((self.job.folder / BEGUN).read_bytes())
                self._begun = True
            except (OSError, ValueError):
                self._begun = False
        return self._begun

    def has_ended(self) -> bool:
        return self._ended

    def conclude(self) -> bool:
        job = self.job
        if isinstance(self._ending, bytes):
            job.status, job.error, job.result, again = pickle.loads(self._ending)
        else:
            job.status, job.error, again = "failed", self._ending, True
        if self.signalled and (job.status == "stopped" or not isinstance(self._ending, bytes)):
            job.status, job.error, again = "stopped", None, False
        if job.task.config:
            record_death(job.folder, job.status, job.error or "")
        return bool(again)

    def _record_lags(self) -> bool:
        """Whether a run has finished, but its run.json, which holds its score, is still old."""
        if self.job.task.config is None or not isinstance(self._ending, bytes):
            return False
        finished = pickle.loads(self._ending)[0] == "finished"
        record, until = read_record(self.job.folder), self.job.task.until
        if until and record.get("status") == "stopped" and record["saved_timesteps"] >= until:
            return False
        return finished and record.get("status") != "finished"

    def _look(self) -> bytes | str | None:
        """Once it has ended, return its agent's `ending`, or else the cause."""
        raise NotImplementedError


def run_agent(
    order: JobOrder, interrupted: Callable[[], bool], launch: Launch | None = None
) -> tuple[Job, bool]:
    """Run a job on this node. Returns it as it ended, and whether another try might go better.

    With a `launch` the job is rank 0, and the scheduler has started the other ranks.
    """
    os.chdir(order.working_dir)
    sys.path[:0] = [folder for folder in order.path if folder not in sys.path]
    job: Job = pickle.loads(order.job)
    try:
        inventory, allocation = granted(order, launch)
    except RequestError as error:
        attempt = Attempt(job, str(error))
    else:
        attempt = start_process(job, inventory, allocation, grace=order.grace)
        indices = ",".join(str(gpu.index) for gpu in allocation.chosen)
        device = f"GPU {indices}" if indices else "cpu"
        with atomic_files(job.folder / BEGUN) as [file]:
            file.write(json.dumps([f"{platform.node()} {device}", job.gpus]).encode())
    ticks = 0
    while not attempt.has_ended():
        ticks += 1
        told = ticks % 10 == 0 and (job.folder / STOP).exists()
        if not attempt.signalled and (told or interrupted()):
            attempt.stop()
        time.sleep(0.05)
    return job, attempt.conclude()


def ending(job: Job, again: bool) -> bytes:
    """Pack how a job ended, for the agent to return to the sweep."""
    return dumps((job.status, job.error, job.result, again))


def granted(order: JobOrder, launch: Launch | None) -> tuple[Inventory, Allocation]:
    """Read what the scheduler has granted this process."""
    # A scheduler leaves the mask alone for a job with no GPU, which would then see them all.
    replace_inherited(order.threads | ({} if order.gpus else {MASK: ""}))
    inventory = replace(take_inventory(), launch=launch)
    usable = inventory.usable
    if order.gpus and not usable:
        raise RequestError(
            f"It was granted a GPU on {platform.node()}, but {inventory.why_no_gpu()}."
        )
    if len(usable) < order.gpus:
        raise RequestError(
            f"It asked for {order.gpus} GPUs on {platform.node()}, and sees {len(usable)}."
        )
    if MASK not in inventory.environ and len(usable) > order.gpus:
        raise RequestError(
            f"The scheduler set no {MASK} on {platform.node()}, so there is no telling which GPU "
            "it granted. Check how it hands out GPUs (Slurm's gres.conf)."
        )
    memory = min(inventory.memory, order.memory or inventory.memory)
    chosen = tuple(usable[launch.local_rank :][:1] if launch else usable[: order.gpus])
    cores = min(inventory.cores, order.cores)
    return inventory, Allocation(cores, memory, chosen=chosen, in_sweep=True)
