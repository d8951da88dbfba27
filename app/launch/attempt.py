"""One run of a job, in a fresh process."""

import contextlib
import os
import pickle
import time

import cloudpickle
from hydra.core.utils import JobReturn, JobStatus

from app.devices.child import Failure
from app.devices.process import Child, ChildLost, describe_exit
from app.errors import describe
from app.launch.compose import thaw
from app.launch.entry import Entry, Outcome
from app.launch.job import Job
from app.launch.slots import Slot

# How long a process may linger once its task has returned.
_EXIT_SECONDS = 30.0


class Attempt:
    def __init__(self, job: Job, slot: Slot, hydra: bytes) -> None:
        """`hydra` is Hydra's pickled state. The slot's leases pass to the new process."""
        self.job = job
        self._outcome: Outcome | None = None
        self._deadline = float("inf")
        self.signalled = False
        try:
            variables, task = job.work.prepare(slot.inventory)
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

    def stop(self, seconds: float) -> None:
        self.signalled = True
        self._deadline = min(self._deadline, time.monotonic() + seconds)
        self._child.terminate()

    def kill(self) -> None:
        self._child.kill()

    def poll(self) -> bool:
        """Whether the process, and all that it started, has ended."""
        ended = self._child.wait(0) is not None
        with contextlib.suppress(ChildLost):
            if self._outcome is None and self._child.channel.ready(0):
                self._listen()
        if ended or time.monotonic() > self._deadline:
            self._child.kill()
            return True
        return False

    def conclude(self) -> bool:
        """Write how it went into the job. Returns whether another try might go better."""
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
        except Failure as failure:
            answer = Outcome(None, failure.trace)
        if answer is None and self._call:
            # Sent only now that it is listening, or a full pipe would hold up the other jobs.
            call, self._call = self._call, None
            self._child.request("run", *call)
        else:
            self._outcome = answer
            self._deadline = min(self._deadline, time.monotonic() + _EXIT_SECONDS)
            self._child.request("close")
