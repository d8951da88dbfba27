"""metrics.jsonl: one JSON object a line."""

import json
import math
from pathlib import Path

from app.tracking.base import Row, Tracker

METRICS = "metrics.jsonl"


class MetricsFile(Tracker):
    def __init__(self, folder: Path) -> None:
        self._file = (folder / METRICS).open("w", buffering=1)

    def log(self, row: Row) -> None:
        # JSON has no NaN, and SB3 does log it: the explained variance of a constant return, say.
        valid = {name: value if math.isfinite(value) else None for name, value in row.items()}
        self._file.write(json.dumps(valid) + "\n")

    def close(self, failed: bool) -> None:
        self._file.close()
