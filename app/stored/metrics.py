"""metrics.jsonl: one row a line, each with `timesteps`."""

import contextlib
import json
import math
import os
from pathlib import Path
from typing import TextIO

from ..metric_names import EVAL_RETURN, SCORE

METRICS = "metrics.jsonl"
CUT_NOTE = "cut episodes"  # what a score that holds any is marked with
_CHUNK = 2**13


def finite(value: object) -> float | None:
    """Return a stored score, or None if it is missing, NaN or infinite."""
    if isinstance(value, int | float) and math.isfinite(value):
        return value
    return None


def sync_metrics(file: TextIO) -> int:
    """Flush the rows so far to the disk, and return their size in bytes."""
    os.fsync(file.fileno())
    return os.fstat(file.fileno()).st_size


def cut_metrics(folder: Path, size: int) -> None:
    """Truncate the file to `size` bytes, dropping the rows that were logged after that."""
    with (folder / METRICS).open("ab") as file:
        file.truncate(min(size, file.tell()))


class Evaluations:
    """Reads the evaluations of a run from its metrics file while the run is under way."""

    def __init__(self, folder: Path) -> None:
        self._path, self._read = folder / METRICS, 0

    def new(self) -> list[tuple[int, float]]:
        """Return the timesteps and score of each evaluation since the last call.

        After a resume has truncated the file, some are returned again.
        """
        found = []
        with contextlib.suppress(OSError), self._path.open("rb") as file:
            file.seek(self._read if self._read <= os.fstat(file.fileno()).st_size else 0)
            whole, _, rest = file.read().rpartition(b"\n")
            self._read = file.tell() - len(rest)
            for line in whole.splitlines():
                with contextlib.suppress(ValueError, KeyError, TypeError):
                    row = json.loads(line) if EVAL_RETURN.encode() in line else {}
                    found.append((int(row["timesteps"]), float(row.get(SCORE, row[EVAL_RETURN]))))
        return found


def last_evaluation(folder: Path) -> dict[str, float | None]:
    """Return the last row that holds an evaluation, or an empty one. It reads from the end."""
    marker = json.dumps(EVAL_RETURN).encode()
    with contextlib.suppress(OSError), (folder / METRICS).open("rb") as file:
        start = file.seek(0, os.SEEK_END)
        unread = b""  # the end of a line that starts before `start`
        while start:
            size = min(start, _CHUNK)
            start = file.seek(start - size)
            lines = (file.read(size) + unread).split(b"\n")
            if start:
                unread = lines.pop(0)
            for line in (line for line in reversed(lines) if marker in line):
                with contextlib.suppress(ValueError, TypeError):  # it may be half written
                    return dict(json.loads(line))
    return {}
