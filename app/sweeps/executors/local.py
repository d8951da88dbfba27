"""`hydra/launcher=gpu`: each job in a fresh process on this node, under a lease."""

import contextlib
import os
import pickle
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from ...devices.allocation import Allocation, Needs
from ...devices.inventory import Inventory, take_inventory
from ...devices.leases import as_holder
from ...errors import BerthError, RequestError, describe
from ...process.child import ChildError
from ...process.job_runner import JobRunner, Outcome
from ...process.parent import Child, ChildLost, Variables, describe_exit
from ...stored.folder import record_death
from ...stored.run_status import run_status
from ..job import Job, Task
from . import Attempt, Executor
from .gpu_slots import GpuSlots, gpu_pool
from .settings import LocalSettings

# How long a process may linger once its task has returned.
_EXIT_SECONDS = 30.0
# How long a job that is told to stop has to save, unless it says otherwise.
GRACE_SECONDS = 120.0
# After that it should end by itself, and is killed this much later.
_KILL_SECONDS = 5.0
# How often a preemptible sweep looks for ordinary jobs that wait.
_LOOK_SECONDS = 0.2


class LocalExecutor(Executor):
    """Runs jobs on this node, as many at once as it has GPU slots and cores for."""

    settings: LocalSettings

    def __init__(self, settings: LocalSettings) -> None:
        self.settings, self.inventory = settings, take_inventory()
        self._were_running, self._looked_at = 0, 0.0

    def check(self) -> None:
        gpu_pool(self.settings, self.inventory)

    def check_task(self, task: Task) -> None:
        if self.settings.preemptible and task.config and task.config.checkpoint.every == 0:
            raise RequestError(
                "A preemptible job goes on from its checkpoint, and checkpoint.every=0 leaves it "
                "none. Leave out that, or hydra.launcher.preemptible."
            )

    def prepare(self, needs: Sequence[Needs]) -> str:
        self._slots = GpuSlots(self.settings, self.inventory, needs)
        self.capacity, self.gpus = self._slots.count, self._slots.pool
        if self.inventory.usable:
            return str(self._slots)
        return f"{self._slots}\nNo job gets a GPU: {self.inventory.why_no_gpu()}."

    def example(self, needs: Needs, number: int) -> Allocation:
        pool = self._slots.pool
        places = range(number * needs.to_choose, (number + 1) * needs.to_choose)
        return self._slots.allocation(needs, tuple(pool[place % len(pool)] for place in places))

    @contextlib.contextmanager
    def connected(self, sweep: Path) -> Iterator[None]:
        self._sweep = sweep
        try:
            yield
        finally:
            self._slots.leave_queue()

    def keep_places(self, lines: Mapping[Needs, deque[Job]]) -> None:
        for needs, line in lines.items():
            self._keep_place(needs, line)

    def to_preempt(self, running: Sequence[Attempt]) -> list[Attempt]:
        if not self.settings.preemptible or time.monotonic() - self._looked_at < _LOOK_SECONDS:
            return []
        self._looked_at = time.monotonic()
        holding = [attempt for attempt in running if attempt.job.gpus and not attempt.signalled]
        leaving = self._slots.giving_way() if holding else ()
        return [attempt for attempt in holding if str(attempt.job.folder) in leaving]

    def _keep_place(self, needs: Needs, line: deque[Job]) -> None:
        # A preemptible sweep's place also shows that it is awake, and so will give way.
        if needs.gpu and (line or self.settings.preemptible):
            self._slots.queue(needs, line[0].folder if line else self._sweep, len(line))
        else:
            self._slots.leave_queue(needs)

    def start(self, line: deque[Job], running: Sequence[Attempt]) -> Iterator[Attempt]:
        if len(running) < self._were_running:
            self._slots.look_again()
        needs = line[0].task.needs
        limit = max(1, self._slots.on_gpus if needs.gpu else self._slots.on_cpu)
        while line and sum(a.job.task.needs.gpu == needs.gpu for a in running) < limit:
            if (leased := self._slots.lease(needs, line[0].folder)) is None:
                break
            job = line.popleft()
            self._keep_place(needs, line)
            yield start_process(job, self.inventory, *leased)
        self._were_running = len(running)

    def why_waiting(self, waiting: Sequence[Needs], running: Sequence[Attempt]) -> str | None:
        wanted = [needs for needs in waiting if needs.gpu]
        if wanted and not any(attempt.job.task.needs.gpu for attempt in running):
            return self._slots.waiting_notice(wanted)
        return None


def start_process(
    job: Job,
    inventory: Inventory,
    allocation: Allocation,
    leases: Sequence[int] = (),
    grace: float = GRACE_SECONDS,
) -> Attempt:
    """Start a job's process, which takes over the `leases`. `grace` is for a task with none."""
    job.gpus = [gpu.uuid for gpu in allocation.gpus]
    job.where = ",".join(map(inventory.label, allocation.gpus)) or "cpu"
    grace = grace if job.task.grace is None else job.task.grace
    try:
        return _Process(job, *job.task.prepare(inventory, allocation, grace), leases, grace)
    except (OSError, BerthError) as error:
        return Attempt(job, f"It could not be started: {describe(error)}")
    finally:
        for lease in leases:
            os.close(lease)


def _has_finished(job: Job) -> bool:
    config = job.task.config
    return config is not None and run_status(job.folder).has_reached(config.total_timesteps)


class _Process(Attempt):
    def __init__(
        self,
        job: Job,
        variables: Variables,
        function: Callable[[], object],
        leases: Sequence[int],
        grace: float,
    ) -> None:
        super().__init__(job)
        self._outcome: Outcome | None = None
        self._unsent: Callable[[], object] | None = function
        self._grace, self._deadline = grace, float("inf")
        variables = {
            **variables,
            **as_holder(leases),
            "WANDB_SERVICE": None,
            "PYTHONUNBUFFERED": "1",
        }
        job.folder.mkdir(parents=True, exist_ok=True)
        with job.log.open("ab") as log:
            name = f"job {job.number}"
            self._child = Child(name, variables, JobRunner, leases, fds=leases, output=log)

    def stop(self) -> None:
        self.signalled = True
        self._deadline = min(self._deadline, time.monotonic() + self._grace + _KILL_SECONDS)
        self._child.terminate()

    def kill(self) -> None:
        self._child.kill()

    def has_ended(self) -> bool:
        ended = self._child.wait(0) is not None
        with contextlib.suppress(ChildLost):
            if self._outcome is None and self._child.channel.ready(0):
                self._listen()
        if ended or time.monotonic() > self._deadline:
            self._child.kill()
            return True
        return False

    def conclude(self) -> bool:
        job, outcome, code = self.job, self._outcome, self._child.wait(0)
        job.killed = outcome.killed if outcome else code == -signal.SIGKILL
        if outcome is None and code == 0 and job.task.config is None:
            job.status = "finished"  # another application may end with `sys.exit(0)`
        elif outcome is None and _has_finished(job):
            job.status = "finished"  # and was only on its way out
        elif outcome is None:
            job.status = "stopped" if self.signalled else "failed"
            job.error = None if self.signalled else f"Its process {describe_exit(code)}."
            if job.task.config:
                record_death(job.folder, job.status, job.error or "")
        elif outcome.result is None:
            job.status, job.error = "failed", outcome.error
            return outcome.worth_retrying
        else:
            try:
                job.status, job.result = "finished", pickle.loads(outcome.result)
            except Exception as error:
                job.status, job.error = "failed", f"Its result is unreadable: {describe(error)}"
        return job.status == "failed"

    def _listen(self) -> None:
        try:
            answer = self._child.result()
        except ChildError as failure:
            answer = Outcome(None, failure.trace)
        if answer is None and self._unsent:
            # Sent only now that it is listening, or a full pipe would hold up the other jobs.
            self._child.request("run", self._unsent)
            self._unsent = None
        else:
            self._outcome = answer
            self._deadline = min(self._deadline, time.monotonic() + _EXIT_SECONDS)
            self._child.request("close")
