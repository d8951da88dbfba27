"""`hydra/launcher=gpu`: each job in a fresh process on this node, under a lease."""

import contextlib
import os
import pickle
import time
from collections import deque
from collections.abc import Iterator, Sequence

import cloudpickle
from hydra.core.utils import JobReturn, JobStatus

from ...devices.inventory import Inventory, take_inventory, why_no_gpu
from ...errors import BerthError, describe
from ...hydra_adapter.entry import Entry, Outcome
from ...hydra_adapter.grid import thaw
from ...process.child import ChildError
from ...process.parent import Child, ChildLost, describe_exit
from ..job import Job, Needs
from . import Attempt, Executor
from .gpu_slots import GpuSlots, Slot
from .settings import LocalSettings

# How long a process may linger once its task has returned.
_EXIT_SECONDS = 30.0
# How long a job that is told to stop has to save, unless it says otherwise.
GRACE_SECONDS = 120.0
# After that it should end by itself, and is killed this much later.
_KILL_SECONDS = 5.0


class LocalExecutor(Executor):
    settings: LocalSettings

    def __init__(self, settings: LocalSettings) -> None:
        self.settings, self.inventory = settings, take_inventory()
        self._were_running = 0

    def divide(self, needs: Sequence[Needs]) -> str:
        self.slots = GpuSlots(self.settings, self.inventory, needs)
        self.capacity = self.slots.count
        if self.inventory.usable:
            return str(self.slots)
        return f"{self.slots}\nNo job gets a GPU: {why_no_gpu(self.inventory)}."

    def view(self, needs: Needs, number: int) -> Inventory:
        pool = self.slots.pool
        return self.slots.view(pool[number % len(pool)] if needs.any_gpu else None)

    def start(self, line: deque[Job], running: Sequence[Attempt]) -> Iterator[Attempt]:
        if len(running) < self._were_running:
            self.slots.look_again()
        needs = line[0].work.needs
        limit = max(1, self.slots.on_gpus if needs.gpu else self.slots.on_cpu)
        while line and sum(a.job.work.needs.gpu == needs.gpu for a in running) < limit:
            if (slot := self.slots.lease(needs, line[0].folder)) is None:
                break
            yield begin(line.popleft(), slot, self._hydra)
        self._were_running = len(running)

    def obstacle(self, waiting: Sequence[Needs], running: Sequence[Attempt]) -> str | None:
        wanted = [needs for needs in waiting if needs.gpu]
        if wanted and not any(attempt.job.work.needs.gpu for attempt in running):
            return f"Waiting for a free GPU:\n{self.slots.who_has(wanted)}"
        return None


def begin(job: Job, slot: Slot, hydra: bytes, grace: float = GRACE_SECONDS) -> Attempt:
    """`hydra` is Hydra's pickled state. The slot's leases pass to the new process.

    `grace` is for a job that has none of its own.
    """
    job.gpus = [gpu.uuid for gpu in slot.gpus]
    job.where = ",".join(map(slot.inventory.label, slot.gpus)) or "cpu"
    try:
        return _Process(job, slot, hydra, grace if job.work.grace is None else job.work.grace)
    except (OSError, BerthError) as error:
        return Attempt(job, f"It could not be started: {describe(error)}")


class _Process(Attempt):
    def __init__(self, job: Job, slot: Slot, hydra: bytes, grace: float) -> None:
        super().__init__(job)
        self._outcome: Outcome | None = None
        self._grace, self._deadline = grace, float("inf")
        try:
            variables, task = job.work.prepare(slot.inventory, grace)
            call = (hydra, cloudpickle.dumps(task), thaw(job.frozen), job.number, job.folder)
            job.folder.mkdir(parents=True, exist_ok=True)
            with job.log.open("ab") as log:
                self._child = Child(
                    f"job {job.number}",
                    {**variables, "WANDB_SERVICE": None, "PYTHONUNBUFFERED": "1"},
                    Entry,
                    slot.leases,
                    fds=slot.leases,
                    output=log,
                )
        finally:
            for lease in slot.leases:
                os.close(lease)
        self._call: tuple[object, ...] | None = call

    def stop(self) -> None:
        self.signalled = True
        self._deadline = min(self._deadline, time.monotonic() + self._grace + _KILL_SECONDS)
        self._child.terminate()

    def kill(self) -> None:
        self._child.kill()

    def has_ended(self) -> bool:
        """With all that it started."""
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
        if outcome is None and code == 0 and job.work.may_exit:
            job.status, job.result = (
                "finished",
                JobReturn(job.overrides, status=JobStatus.COMPLETED),
            )
        elif outcome is None:
            job.status = "stopped" if self.signalled else "failed"
            job.error = None if self.signalled else f"Its process {describe_exit(code)}."
            job.work.record_death(job.status, job.error or "")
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
        if answer is None and self._call:
            # Sent only now that it is listening, or a full pipe would hold up the other jobs.
            call, self._call = self._call, None
            self._child.request("run", *call)
        else:
            self._outcome = answer
            self._deadline = min(self._deadline, time.monotonic() + _EXIT_SECONDS)
            self._child.request("close")
