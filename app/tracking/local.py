"""The trackers that every run has: metrics.jsonl, the progress in run.json, and the console."""

import contextlib
import json
import logging
import math
import time
from dataclasses import replace
from datetime import timedelta

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from .. import terminal
from ..devices.leases import show_progress
from ..metric_names import EVAL_RETURN, TRAIN_RETURN
from ..process.parent import kept_open
from ..stored.checkpoints import State
from ..stored.folder import RunFolder
from ..stored.metrics import METRICS, cut_metrics, sync_metrics
from .tracker import Ending, Row, Tracker

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 2.0
_LINE_SECONDS = 10.0


class MetricsFile(Tracker):
    """Appends each row of metrics to metrics.jsonl."""

    format = "json"

    def __init__(self, folder: RunFolder, *, resuming: bool) -> None:
        self._folder, self._file = folder, (folder.path / METRICS).open("a", buffering=1)
        if not resuming:
            self._file.truncate(0)

    def state_dict(self) -> State:
        return {"metrics_size": sync_metrics(self._file)}

    def load_state_dict(self, state: State) -> None:
        cut_metrics(self._folder.path, state["metrics_size"])  # later rows will be written again

    def log(self, row: Row) -> None:
        # JSON has no NaN, and SB3 does log it: the explained variance of a constant return, say.
        valid = {name: value if math.isfinite(value) else None for name, value in row.items()}
        self._file.write(json.dumps(valid) + "\n")

    def close(self, ending: Ending) -> None:
        with contextlib.suppress(OSError):  # a row that did not fit has been reported already
            self._file.close()


class RunProgress(Tracker):
    """Keeps run.json and the run's leases recent enough for `status` and for a sweep's table."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._written_at = 0.0
        self._pace = _Pace(folder.record.total_timesteps)

    def log(self, row: Row) -> None:
        if TRAIN_RETURN in row:  # it is written with the record's next change
            self._folder.record = replace(self._folder.record, train_return=row[TRAIN_RETURN])

    def progress(self, timesteps: int) -> None:
        if time.monotonic() - self._written_at >= _PROGRESS_SECONDS:
            self._written_at = time.monotonic()
            self._folder.update(timesteps=timesteps)
            _, left = self._pace.at(timesteps) or (None, None)
            for lease in kept_open():
                show_progress(lease, timesteps, self._folder.record.total_timesteps, left)


class _Pace:
    def __init__(self, total: int) -> None:
        self._total = total
        self._first: tuple[float, int] | None = None

    def at(self, timesteps: int) -> tuple[float, int] | None:
        """The steps a second since the first call, and the seconds that are left."""
        now = time.monotonic()
        self._first = since, start = self._first or (now, timesteps)
        if timesteps <= start:
            return None
        rate = (timesteps - start) / (now - since)
        return rate, round(min(max(self._total - timesteps, 0) / rate, 1e10))


def console_tracker(total: int) -> Tracker:
    """Return a progress bar on a terminal, and a writer of plain lines anywhere else."""
    return _Bar(total) if terminal.out.is_terminal else _Lines(total)


class _Lines(Tracker):
    def __init__(self, total: int) -> None:
        self._total = total
        self._return: float | None = None
        self._pace = _Pace(total)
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
        parts = [f"{timesteps:,}/{self._total:,} steps"]
        if self._return is not None:
            parts.append(f"return {self._return:.1f}")
        if pace := self._pace.at(timesteps):
            parts += [f"{pace[0]:,.0f} steps/s", f"{timedelta(seconds=pace[1])} left"]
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
