"""What a sweep shows: a line for each event, a live table on a terminal, and a summary."""

import contextlib
import numbers
import time
from collections import Counter
from collections.abc import Iterator, Sequence

from rich.live import Live
from rich.text import Text

from app import terminal
from app.devices.inventory import Inventory
from app.launch.job import Job
from app.runs.folder import progress_cells, read_record
from app.runs.journal import job_names

_REFRESH_SECONDS = 0.5
_HEADER = ("job", "overrides", "GPU", "progress", "return", "state")


class Display:
    def __init__(self, jobs: Sequence[Job], inventory: Inventory) -> None:
        self._jobs, self._inventory = jobs, inventory
        self._names = dict(zip(jobs, job_names([job.overrides for job in jobs]), strict=True))
        self._live: Live | None = None
        self._refreshed_at = 0.0
        self._waiting_for: str | None = None

    @contextlib.contextmanager
    def showing(self) -> Iterator[None]:
        if terminal.out.is_terminal:
            self._live = Live(console=terminal.out, auto_refresh=False, transient=True)
        try:
            with self._live or contextlib.nullcontext():
                yield
        finally:
            self.say(f"\n{self._table(self._jobs)}")
            for job in self._jobs:
                if job.status == "failed":
                    self.say(f"Job {job.number}: {_last_line(job.error)} Log: {job.log}")

    def say(self, text: str) -> None:
        with contextlib.suppress(OSError):  # the terminal may have been closed
            terminal.out.print(terminal.printable(text))

    def changed(self, job: Job) -> None:
        self._waiting_for = None
        subject = f"Job {job.number} ({self._names[job]})".removesuffix(" ()")
        if job.status == "failed":
            self.say(f"{subject} failed: {job.error}\n  Log: {job.log}")
        elif self._live is None and job.status == "running":
            again = f" (attempt {job.attempts})" if job.attempts > 1 else ""
            self.say(f"{subject} started on {self._where(job)}{again}")
        elif self._live is None:
            self.say(f"{subject} {job.status}")

    def waiting(self, holders: str) -> None:
        if holders != self._waiting_for:
            self._waiting_for = holders
            self.say(f"Waiting for a free GPU:\n{holders}")

    def refresh(self) -> None:
        if self._live is None or time.monotonic() - self._refreshed_at < _REFRESH_SECONDS:
            return
        self._refreshed_at = time.monotonic()
        rank = {"running": 0, "failed": 1, "queued": 2}
        urgent = sorted(self._jobs, key=lambda job: rank.get(job.status, 3))
        fitting = sorted(urgent[: max(1, terminal.out.height - 4)], key=lambda job: job.number)
        table = Text(terminal.printable(self._table(fitting)), no_wrap=True, overflow="ellipsis")
        with contextlib.suppress(OSError):
            self._live.update(table, refresh=True)

    def _table(self, jobs: Sequence[Job]) -> str:
        counts = Counter(job.status for job in self._jobs)
        tally = ", ".join(f"{count} {status}" for status, count in counts.items())
        return f"{terminal.columns([_HEADER, *map(self._row, jobs)])}\n{tally}"

    def _row(self, job: Job) -> tuple[str, ...]:
        if not job.attempts:
            return str(job.number), self._names[job], "", "", "", job.status
        progress, score = progress_cells(read_record(job.folder))
        if job.result is not None and isinstance(job.result.return_value, numbers.Real):
            score = f"{float(job.result.return_value):.6g}"
        return str(job.number), self._names[job], self._where(job), progress, score, job.status

    def _where(self, job: Job) -> str:
        return ",".join(map(self._inventory.label, job.gpus)) or "cpu"


def _last_line(text: str | None) -> str:
    return (text or "").strip().rpartition("\n")[2]
