"""Run a sweep: keep its executor busy until the jobs are done."""

import os
import signal
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from ..devices.allocation import Needs
from ..devices.inventory import DriverLost
from ..errors import BerthError
from ..process.signals import StopRequest, handling
from ..runs.journal import append_event
from .display import Display
from .executors import Attempt, Executor
from .job import Job, Status

_TICK_SECONDS = 0.02


class JobSource:
    """Where a sweep's jobs come from. This one has them all at the start, as a grid does."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.jobs = list(jobs)  # those made so far
        self.title = f"{len(jobs)} job(s)"
        self.needs = [job.task.needs for job in jobs]  # of every job that may come
        self._unqueued = list(jobs)

    def feed(self, queue: "Queue") -> None:
        """Add or prune jobs. It is called at every tick; the sweep ends when none is left."""
        if self._unqueued:
            queue.add(self._unqueued)
            self._unqueued = []

    def check_finished(self) -> None:
        """Raise if the sweep has ended with work undone."""
        for job in self.jobs:
            if not job.settled:
                raise BerthError(self.describe_failure(job))

    def describe_failure(self, job: Job) -> str:
        """Describe how many jobs did not finish, and what became of one of them."""
        unfinished = sum(not other.settled for other in self.jobs)
        fate = f"failed; its log is {job.log}" if job.status == "failed" else f"was {job.status}"
        return f"{unfinished} of {len(self.jobs)} jobs did not finish. Job {job.number} {fate}"


def run_sweep(source: JobSource, executor: Executor, folder: Path) -> None:
    """Run a source's jobs on an executor. Grids, searches and resumes all come through here."""
    display, stop = Display(), StopRequest()
    display.say(f"{source.title} in {folder}: {executor.prepare(source.needs)}")
    with executor.connected(folder), handling(stop.receive), display.showing():
        Queue(executor, folder, display).run(stop, source)
    stop.check()


class Queue:
    """Starts waiting jobs as the executor has room, retries failed ones, and keeps the journal."""

    def __init__(self, executor: Executor, sweep: Path, display: Display) -> None:
        self._executor, self._sweep, self.display = executor, sweep, display
        # A line for each kind of need, so that a job waiting for its card holds up no other.
        self._lines: dict[Needs, deque[Job]] = {}
        self._attempts: list[Attempt] = []
        self._pruned: set[Job] = set()
        self.halted: str | None = None  # why no more jobs are started

    @property
    def room(self) -> int:
        """How many more jobs could start now."""
        waiting = sum(map(len, self._lines.values()))
        return 0 if self.halted else self._executor.capacity - len(self._attempts) - waiting

    def add(self, jobs: Sequence[Job]) -> None:
        """Queue jobs, and write them into the journal."""
        self.display.add(jobs)
        for job in jobs:
            job.task.accept()
            self._lines.setdefault(job.task.needs, deque()).append(job)
            folder = os.path.relpath(job.folder, self._sweep)
            self._note(
                job,
                overrides=job.overrides,
                folder=folder,
                config=job.task.config and job.task.config.written,
            )

    def prune(self, job: Job) -> None:
        """Drop a job for good, stopping it if it is running."""
        self._pruned.add(job)
        if job in (line := self._lines.get(job.task.needs, deque())):
            line.remove(job)
            job.status = "pruned"
            self._note(job)
        for attempt in self._attempts:
            if attempt.job is job and not attempt.signalled:
                attempt.stop()

    def run(self, stop: StopRequest, source: JobSource) -> None:
        """Run until no job is waiting or running."""
        try:
            source.feed(self)  # before any signal is heeded, so that a resume knows every job
            while True:
                if stop.number is not None:
                    self._halt(f"{signal.Signals(stop.number).name} arrived", stop_running=True)
                for attempt in list(self._attempts):
                    self._follow(attempt)
                source.feed(self)
                self._start_what_fits()
                if not self._attempts and not any(self._lines.values()):
                    return
                self.display.refresh()
                time.sleep(_TICK_SECONDS)
        finally:
            for attempt in self._attempts:
                attempt.signalled = True
                attempt.kill()
            while self._attempts:
                self._conclude(self._attempts[0])

    def _start_what_fits(self) -> None:
        try:
            # Jobs that name their card go first: the others can make do with any.
            for _, line in sorted(self._lines.items(), key=lambda item: item[0].any_gpu):
                for attempt in self._executor.start(line, self._attempts) if line else ():
                    attempt.job.attempts += 1
                    self._attempts.append(attempt)
                    self._show_whether_begun(attempt)
        except DriverLost as error:
            self._halt(str(error).rstrip("."))
        waiting = [needs for needs, line in self._lines.items() if line]
        if obstacle := self._executor.why_waiting(waiting, self._attempts):
            self.display.waiting(obstacle)

    def _follow(self, attempt: Attempt) -> None:
        self._show_whether_begun(attempt)
        if attempt.has_ended():
            self._conclude(attempt)

    def _show_whether_begun(self, attempt: Attempt) -> None:
        job = attempt.job
        status: Status = "running" if attempt.has_begun() else "queued"
        if job.status != status:
            job.status = status
            self._note(job, gpus=job.gpus, error=None)
            self.display.changed(job)

    def _conclude(self, attempt: Attempt) -> None:
        self._attempts.remove(attempt)
        job, settings = attempt.job, self._executor.settings
        retry = attempt.conclude() and job.attempts <= settings.retries and not self.halted
        if job in self._pruned and job.status != "finished":
            job.status, retry = "pruned", False
        self.display.changed(job)
        self._note(job, error=job.error)
        if retry:
            job.status = "queued"
            self._lines[job.task.needs].appendleft(job)
            self._note(job)
        elif job.status == "failed" and settings.fail_fast:
            self._halt(f"job {job.number} failed, and fail_fast is on", stop_running=True)

    def _halt(self, why: str, stop_running: bool = False) -> None:
        if self.halted is None:
            self.halted = why
            self.display.say(f"No more jobs will start: {why}.")
        for line in self._lines.values():
            while line:
                job = line.popleft()
                job.status = "cancelled"
                self._note(job)
        for attempt in self._attempts:
            if stop_running and not attempt.signalled:
                attempt.stop()

    def _note(self, job: Job, **changes: object) -> None:
        append_event(self._sweep, job.number, status=job.status, **changes)
