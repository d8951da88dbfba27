"""The files that are always written: metrics.jsonl, and the progress in run.json."""

import json
import math
import time
from pathlib import Path

from app.runs.folder import RunFolder
from app.tracking.base import Row, Tracker

METRICS = "metrics.jsonl"
_PROGRESS_SECONDS = 2.0


class MetricsFile(Tracker):
    def __init__(self, folder: Path) -> None:
        self._file = (folder / METRICS).open("w", buffering=1)

    def log(self, row: Row) -> None:
        # JSON has no NaN, and SB3 does log it: the explained variance of a constant return, say.
        valid = {name: value if math.isfinite(value) else None for name, value in row.items()}
        self._file.write(json.dumps(valid) + "\n")

    def close(self, failed: bool) -> None:
        self._file.close()


class RunProgress(Tracker):
    """Keeps run.json recent enough for `status` and for a sweep's table."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._return: float | None = None
        self._written_at = 0.0

    def log(self, row: Row) -> None:
        self._return = row.get("rollout/ep_rew_mean", self._return)

    def progress(self, timesteps: int) -> None:
        if time.monotonic() - self._written_at >= _PROGRESS_SECONDS:
            self._written_at = time.monotonic()
            self._folder.update(timesteps=timesteps, train_return=self._return)
