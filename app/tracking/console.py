"""A progress bar on a terminal, and plain lines anywhere else."""

import logging
import time
from datetime import timedelta

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from app import terminal
from app.runs.metrics import EVAL_RETURN, TRAIN_RETURN
from app.tracking.base import Ending, Row, Tracker

log = logging.getLogger(__name__)

_LINE_SECONDS = 10.0


def console_tracker(total: int) -> Tracker:
    return _Bar(total) if terminal.out.is_terminal else _Lines(total)


class _Lines(Tracker):
    def __init__(self, total: int) -> None:
        self._total = total
        self._return: float | None = None
        self._first: tuple[float, int] | None = None
        self._shown_at = time.monotonic()

    def log(self, row: Row) -> None:
        self._return = row.get(TRAIN_RETURN, self._return)
        if "eval/capped_episodes" in row:  # which a callback's own evaluation does not log
            capped = row["eval/capped_episodes"]
            log.info(
                "%s steps: evaluation return %.1f +/- %.1f%s",
                f"{row['timesteps']:,}",
                row[EVAL_RETURN],
                row["eval/std_reward"],
                f" ({capped} episodes were cut at eval.max_steps)" if capped else "",
            )

    def progress(self, timesteps: int) -> None:
        now = time.monotonic()
        self._first = since, start = self._first or (now, timesteps)
        parts = [f"{timesteps:,}/{self._total:,} steps"]
        if self._return is not None:
            parts.append(f"return {self._return:.1f}")
        if timesteps > start:
            rate = (timesteps - start) / (now - since)
            left = timedelta(seconds=round(min(max(self._total - timesteps, 0) / rate, 1e10)))
            parts += [f"{rate:,.0f} steps/s", f"{left} left"]
        self._show(timesteps, "  ".join(parts))

    def _show(self, timesteps: int, line: str) -> None:
        if time.monotonic() - self._shown_at >= _LINE_SECONDS or timesteps == self._total:
            self._shown_at = time.monotonic()
            log.info("%s", line)


class _Bar(_Lines):
    def __init__(self, total: int) -> None:
        super().__init__(total)
        self._bar = Progress(
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.description}", markup=False),
            console=terminal.out,
            auto_refresh=False,
        )
        self._task = self._bar.add_task("", total=total)
        self._bar.start()

    def _show(self, timesteps: int, line: str) -> None:
        self._bar.update(self._task, completed=timesteps, description=line, refresh=True)

    def close(self, ending: Ending) -> None:
        self._bar.stop()
