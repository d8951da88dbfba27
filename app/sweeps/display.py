"""What a sweep shows: a line for each event, a live table on a terminal, and a summary."""

import contextlib
import numbers
import shlex
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.live import Live
from rich.text import Text

from .. import terminal
from ..errors import last_line
from ..metric_names import CAPPED
from ..stored.folder import progress_cells, read_record
from ..stored.journal import job_names
from ..stored.metrics import CUT_NOTE, last_evaluation
from .job import Job

_REFRESH_SECONDS = 0.5
_HEADER = ("job", "overrides", "GPU", "progress", "return", "state")


class Display:
    """Shows a sweep's progress."""

    def __init__(self) -> None:
        self._jobs: dict[int, Job] = {}  # by number; a later turn replaces the last
        self._live: Live | None = None
        self._refreshed_at = 0.0
        self._waiting_for: str | None = None
        self.has_advised = False

    @contextlib.contextmanager
    def showing(self) -> Iterator[None]:
        """Keep a live table up on a terminal, and print the summary at the end."""
        if terminal.out.is_terminal:
            self._live = Live(console=terminal.out, auto_refresh=False, transient=True)
        try:
            with self._live or contextlib.nullcontext():
                yield
        finally:
            self.say(f"\n{self._table(list(self._jobs.values()))}")
            for job in self._jobs.values():
                if job.status == "failed":
                    self.say(f"Job {job.number}: {last_line(job.error)} Log: {job.log}")

    def add(self, jobs: Sequence[Job]) -> None:
        """Add jobs to the table, each named by the overrides that tell it from the others."""
        self._jobs |= {job.number: job for job in jobs}
        for job, name in zip(jobs, job_names([job.overrides for job in jobs]), strict=True):
            job.name = job.name or name

    def say(self, text: str, *, on_terminal: bool = True) -> None:
        """Print a line, which is also kept in the sweep's log."""
        terminal.keep(text := terminal.printable(text))
        if on_terminal or self._live is None:
            with contextlib.suppress(OSError):  # the terminal may have been closed
                terminal.out.print(text)

    def changed(self, job: Job) -> None:
        """Report that a job's status has changed."""
        self._waiting_for = None
        if job.status == "failed":
            self.say(f"{_subject(job)} failed: {job.error}\n  Log: {job.log}")
        elif job.status == "running":
            tries = job.attempts - job.preemptions
            again = f" (attempt {tries})" if tries > 1 else ""
            self.say(f"{_subject(job)} started on {job.where}{again}", on_terminal=False)
        else:
            self.say(f"{_subject(job)} {job.status}", on_terminal=False)

    def giving_way(self, job: Job) -> None:
        """Report that a preemptible job has been told to free its GPU."""
        self.say(f"{_subject(job)} is saving, and giving way to an ordinary job")

    def gave_way(self, job: Job) -> None:
        """Report that a preemptible job has freed its GPU."""
        self._waiting_for = None
        self.say(f"{_subject(job)} gave way, and is queued again", on_terminal=False)

    def advise(self, advice: str, sweep: Path) -> None:
        """Say, once in a sweep, that its jobs hold GPUs for nothing, and how to free them."""
        self.has_advised, folder = True, shlex.quote(str(sweep))
        self.say(
            f"{advice} If it never does, free the GPUs with device=cpu:\n"
            f"  berth stop {folder} && berth resume {folder} device=cpu"
        )

    def waiting(self, reason: str) -> None:
        """Say why jobs are waiting, unless that has just been said."""
        if reason != self._waiting_for:
            self._waiting_for = reason
            self.say(reason)

    def refresh(self) -> None:
        """Redraw the live table, if it is time to."""
        if self._live is None or time.monotonic() - self._refreshed_at < _REFRESH_SECONDS:
            return
        self._refreshed_at = time.monotonic()
        rank = {"running": 0, "failed": 1, "queued": 2}
        urgent = sorted(self._jobs.values(), key=lambda job: rank.get(job.status, 3))
        fitting = sorted(urgent[: max(1, terminal.out.height - 4)], key=lambda job: job.number)
        table = Text(terminal.printable(self._table(fitting)), no_wrap=True, overflow="ellipsis")
        with contextlib.suppress(OSError):
            self._live.update(table, refresh=True)

    def _table(self, jobs: Sequence[Job]) -> str:
        counts = Counter(job.status for job in self._jobs.values())
        tally = ", ".join(f"{count} {status}" for status, count in counts.items())
        return f"{terminal.columns([_HEADER, *map(self._row, jobs)])}\n{tally}"

    def _row(self, job: Job) -> tuple[str, ...]:
        if not job.attempts and not job.task.until:
            return str(job.number), job.name, "", "", "", job.status
        progress, score = progress_cells(read_record(job.folder))
        is_others = job.result is not None and job.task.config is None
        if is_others and isinstance(value := job.task.score(job.result), numbers.Real):
            score = f"{float(value):.6g}"
        if job.result is not None and last_evaluation(job.folder).get(CAPPED):
            score += f" ({CUT_NOTE})"
        return str(job.number), job.name, job.where, progress, score, job.status


def _subject(job: Job) -> str:
    return f"Job {job.number} ({job.name})".removesuffix(" ()")
