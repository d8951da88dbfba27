"""Keep every slot busy until the jobs are done."""

import os
import signal
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from app.devices.inventory import DriverLost
from app.errors import BerthError, describe
from app.launch.attempt import Attempt
from app.launch.display import Display
from app.launch.job import Job
from app.launch.slots import Settings, Slots
from app.launch.work import Needs
from app.runs.journal import append_event
from app.runs.signals import StopRequest

_TICK_SECONDS = 0.02
# A job that has been told to stop is killed after this long.
_STOP_SECONDS = 120.0


class Queue:
    def __init__(
        self, settings: Settings, slots: Slots, sweep: Path, hydra: bytes, display: Display
    ) -> None:
        self._settings, self._slots, self._sweep = settings, slots, sweep
        self._hydra, self._display = hydra, display
        # A line for each kind of need, so that a job waiting for its card holds up no other.
        self._lines: dict[Needs, deque[Job]] = {}
        self._running: list[Attempt] = []
        self.halted: str | None = None  # why no more jobs are started

    def run(self, jobs: Sequence[Job], stop: StopRequest) -> None:
        for job in jobs:
            self._lines.setdefault(job.work.needs, deque()).append(job)
            folder = os.path.relpath(job.folder, self._sweep)
            self._note(job, overrides=job.overrides, folder=folder, config=job.work.values)
        try:
            while self._running or any(self._lines.values()):
                if stop.number is not None:
                    self._halt(f"{signal.Signals(stop.number).name} arrived", stop_running=True)
                for attempt in [attempt for attempt in self._running if attempt.poll()]:
                    self._conclude(attempt)
                self._start_what_fits()
                self._display.refresh()
                time.sleep(_TICK_SECONDS)
        finally:
            for attempt in self._running:
                attempt.signalled = True
                attempt.kill()
            while self._running:
                self._conclude(self._running[0])

    def _start_what_fits(self) -> None:
        # Jobs that name their card go first: the others can make do with any.
        for needs, line in sorted(self._lines.items(), key=lambda item: item[0].any_gpu):
            limit = self._slots.on_gpus if needs.gpu else self._slots.on_cpu
            while line and self._count(needs.gpu) < limit and self._start(line):
                pass
        waiting = [needs for needs, line in self._lines.items() if line and needs.gpu]
        if waiting and not self._count(on_gpu=True):
            self._display.waiting(self._slots.who_has(waiting))

    def _count(self, on_gpu: bool) -> int:
        return sum(attempt.job.work.needs.gpu == on_gpu for attempt in self._running)

    def _start(self, line: deque[Job]) -> bool:
        job = line[0]
        try:
            slot = self._slots.lease(job.work.needs, job.folder)
        except DriverLost as error:
            self._halt(str(error).rstrip("."))
            return False
        if slot is None:
            return False
        line.popleft()
        job.status, job.gpus, job.error = "running", slot.gpus, None
        job.attempts += 1
        try:
            self._running.append(Attempt(job, slot, self._hydra))
        except (OSError, BerthError) as error:
            job.status, job.error = "failed", f"It could not be started: {describe(error)}"
        self._note(job, gpus=[gpu.uuid for gpu in job.gpus], error=job.error)
        self._display.changed(job)
        return True

    def _conclude(self, attempt: Attempt) -> None:
        self._running.remove(attempt)
        self._slots.look_again()
        job = attempt.job
        retry = attempt.conclude() and job.attempts <= self._settings.retries and not self.halted
        self._display.changed(job)
        self._note(job, error=job.error)
        if retry:
            job.status = "queued"
            self._lines[job.work.needs].appendleft(job)
            self._note(job)
        elif job.status == "failed" and self._settings.fail_fast:
            self._halt(f"job {job.number} failed, and fail_fast is on", stop_running=True)

    def _halt(self, why: str, stop_running: bool = False) -> None:
        if self.halted is None:
            self.halted = why
            self._display.say(f"No more jobs will start: {why}.")
        for line in self._lines.values():
            while line:
                job = line.popleft()
                job.status = "cancelled"
                self._note(job)
        for attempt in self._running:
            if stop_running and not attempt.signalled:
                attempt.stop(_STOP_SECONDS)

    def _note(self, job: Job, **changes: object) -> None:
        append_event(self._sweep, job.number, status=job.status, **changes)
