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
from ..process import output
from ..process.signals import StopRequest, handling
from ..stored.folder import read_record
from ..stored.followed import Followed
from ..stored.journal import append_event
from ..stored.lock import take_job_stops
from .display import Display
from .executors import Attempt, Executor
from .job import Job, Status

_TICK_SECONDS = 0.02
_STOPS_SECONDS = 0.2
_ADVICE_SECONDS = 30.0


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
    how = executor.prepare(source.needs)
    with output.kept_in(folder):
        display.say(f"{source.title} in {folder}: {how}")
        with executor.connected(folder), handling(stop.receive), display.showing():
            Queue(executor, folder, display).run(stop, source)
    stop.check()


class Queue:
    """Starts waiting jobs as the executor has room, retries failed ones, and keeps the journal."""

    def __init__(self, executor: Executor, sweep: Path, display: Display) -> None:
        self._executor, self.display = executor, display
        self._started_in, self._folder = sweep, Followed(sweep)
        # A line for each kind of need, so that a job waiting for its card holds up no other.
        self._lines: dict[Needs, deque[Job]] = {}
        self._attempts: list[Attempt] = []
        self._jobs: dict[int, Job] = {}
        self._held: dict[int, Job] = {}  # between two turns, until their source adds the next
        self._pruned: set[Job] = set()
        self._stopped: set[Job] = set()  # by `berth stop`
        self._stops_at, self._advice_at = 0.0, time.monotonic() + _ADVICE_SECONDS
        self.halted: str | None = None  # why no more jobs are started

    @property
    def _sweep(self) -> Path:
        return self._folder.path

    @property
    def room(self) -> int:
        """How many more jobs could start now."""
        waiting = sum(map(len, self._lines.values()))
        return 0 if self.halted else self._executor.capacity - len(self._attempts) - waiting

    def holds(self, job: Job) -> bool:
        """Say whether a job waits for its source to give it another turn."""
        return self._held.get(job.number) is job

    def add(self, jobs: Sequence[Job], *, held: bool = False) -> None:
        """Queue jobs, and write them into the journal. Each replaces any held one of its number."""
        self.display.add(jobs)
        for job in jobs:
            job.task.accept(self._sweep)
            self._jobs[job.number] = job
            if held:
                self._held[job.number] = job
            else:
                self._held.pop(job.number, None)
                self._lines.setdefault(job.task.needs, deque()).append(job)
            folder = os.path.relpath(job.folder, self._started_in)
            self._note(
                job,
                overrides=job.overrides,
                folder=folder,
                config=job.task.config and job.task.config.written,
            )

    def prune(self, job: Job) -> None:
        """Drop a job for good, stopping it if it is running."""
        self._pruned.add(job)
        self._withdraw(job, "pruned")

    def run(self, stop: StopRequest, source: JobSource) -> None:
        """Run until no job is waiting or running."""
        try:
            take_job_stops(self._sweep)  # those that an earlier launcher never answered
            source.feed(self)  # before any signal is heeded, so that a resume knows every job
            while True:
                if stop.number is not None:
                    self._halt(f"{signal.Signals(stop.number).name} arrived", stop_running=True)
                if self._sweep != self._started_in.absolute():
                    self._halt(f"its folder has moved. To go on: berth resume {self._sweep}")
                self._heed_stops()
                for attempt in list(self._attempts):
                    self._follow(attempt)
                source.feed(self)
                self._start_what_fits()
                output.detach(self._sweep)  # every job now has its place
                if not self._attempts and not any(self._lines.values()):
                    return
                if time.monotonic() >= self._advice_at:
                    self._advice_at = time.monotonic() + _ADVICE_SECONDS
                    self._advise([a.job for a in self._attempts if a.job.status == "running"][:1])
                self.display.refresh()
                time.sleep(_TICK_SECONDS)
        finally:
            for attempt in self._attempts:
                attempt.signalled = True
                attempt.kill()
            while self._attempts:
                self._conclude(self._attempts[0])

    def _heed_stops(self) -> None:
        if time.monotonic() >= self._stops_at:
            self._stops_at = time.monotonic() + _STOPS_SECONDS
            for job in filter(None, map(self._jobs.get, take_job_stops(self._sweep))):
                self._stopped.add(job)
                self._withdraw(job, "cancelled")

    def _withdraw(self, job: Job, status: Status) -> None:
        """Take a waiting job out of its line, with that status, or tell a running one to stop."""
        if job in (line := self._lines.get(job.task.needs, deque())):
            line.remove(job)
            job.status = status
            self._note(job)
            self.display.changed(job)
        if self.holds(job):
            self._release(job)
        for attempt in self._attempts:
            if attempt.job is job and not attempt.signalled:
                attempt.stop()

    def _release(self, job: Job) -> None:
        """End a held job, which has saved and gets no further turn for now."""
        del self._held[job.number]
        job.status = "stopped"
        self._note(job)

    def _advise(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            if job.gpus and not self.display.has_advised and (said := job.task.advice(job.folder)):
                self.display.advise(said, self._sweep)

    def _start_what_fits(self) -> None:
        # Jobs that name their card, or need several, go first: the others can make do with any.
        lines = dict(sorted(self._lines.items(), key=lambda it: (it[0].any_gpu, -it[0].ranks)))
        try:
            self._executor.keep_places(lines)
            for attempt in self._executor.to_preempt(self._attempts):
                attempt.preempted = True
                attempt.stop()
                self.display.giving_way(attempt.job)
            for line in lines.values():
                for attempt in self._executor.start(line, self._attempts) if line else ():
                    attempt.job.attempts += 1
                    self._attempts.append(attempt)
                    self._show_whether_begun(attempt)
        except DriverLost as error:
            self._halt(str(error).rstrip("."))
        waiting = [needs for needs, line in self._lines.items() if line]
        if reason := self._executor.why_waiting(waiting, self._attempts):
            self.display.waiting(reason)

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
        again = attempt.conclude() and job.attempts - job.preemptions <= settings.retries
        if gave_way := attempt.preempted and job.status == "stopped":
            job.preemptions += 1
        again = (again or gave_way) and not self.halted and job not in self._stopped
        if job in self._pruned and job.status != "finished":
            job.status, again = "pruned", False
        if job.status == "finished" and job.task.until and not _has_finished_run(job):
            self._hold(job)
            return
        if again and gave_way:
            self.display.gave_way(job)
        else:
            self.display.changed(job)
        if job.status == "finished":
            self._advise([job])
        if again:
            # In one event, or `berth stop` could take the job to have ended for good.
            job.status = "queued"
            self._lines[job.task.needs].appendleft(job)
        changes: dict[str, object] = {"gpus": []} if again else {}
        changes |= {"preemptions": job.preemptions} if gave_way else {}
        self._note(job, error=job.error, **changes)
        if not again and job.status == "failed" and settings.fail_fast:
            self._halt(f"job {job.number} failed, and fail_fast is on", stop_running=True)

    def _hold(self, job: Job) -> None:
        self._held[job.number] = job
        job.status = "queued"
        self._note(job, gpus=[], error=None)
        if self.halted or job in self._stopped:
            self._release(job)

    def _halt(self, why: str, stop_running: bool = False) -> None:
        if self.halted is None:
            self.halted = why
            self.display.say(f"No more jobs will start: {why}.")
        for line in self._lines.values():
            while line:
                job = line.popleft()
                job.status = "cancelled"
                self._note(job)
        for job in list(self._held.values()):
            self._release(job)
        for attempt in self._attempts:
            if stop_running and not attempt.signalled:
                attempt.stop()

    def _note(self, job: Job, **changes: object) -> None:
        append_event(self._sweep, job.number, status=job.status, **changes)


def _has_finished_run(job: Job) -> bool:
    return read_record(job.folder).get("status") == "finished"
