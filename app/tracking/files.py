"""The files that are always written: metrics.jsonl, and the progress in run.json."""

import contextlib
import json
import math
import time
from dataclasses import replace
from pathlib import Path

from app.runs.folder import RunFolder
from app.runs.metrics import METRICS, TRAIN_RETURN
from app.tracking.base import Ending, Row, Tracker

_PROGRESS_SECONDS = 2.0


class MetricsFile(Tracker):
    format = "json"

    def __init__(self, folder: Path, keep: int) -> None:
        """It goes on after the first `keep` bytes: later rows are about to be written again."""
        self._file = (folder / METRICS).open("a", buffering=1)
        self._file.truncate(min(keep, self._file.tell()))

    def log(self, row: Row) -> None:
        # JSON has no NaN, and SB3 does log it: the explained variance of a constant return, say.
        valid = {name: value if math.isfinite(value) else None for name, value in row.items()}
        self._file.write(json.dumps(valid) + "\n")

    def close(self, ending: Ending) -> None:
        with contextlib.suppress(OSError):  # a row that did not fit has been reported already
            self._file.close()


class RunProgress(Tracker):
    """Keeps run.json recent enough for `status` and for a sweep's table."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._written_at = 0.0

    def log(self, row: Row) -> None:
        if TRAIN_RETURN in row:  # it is written with the record's next change
            self._folder.record = replace(self._folder.record, train_return=row[TRAIN_RETURN])

    def progress(self, timesteps: int) -> None:
        if time.monotonic() - self._written_at >= _PROGRESS_SECONDS:
            self._written_at = time.monotonic()
            self._folder.update(timesteps=timesteps)
