"""Read what a report needs of each run, whatever state it is in."""

import contextlib
import json
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..config.files import read_hydras_copy
from ..errors import BerthError, last_line
from ..runs.checkpoints import Checkpoints
from ..runs.folder import latest_returns
from ..runs.metrics import EVAL_RETURN, METRICS, TRAIN_RETURN
from ..runs.run_status import find_runs_and_sweeps
from .statistics import Floats

_MOST_ROWS = 300  # of each kind, spread over the run


@dataclass(frozen=True)
class Run:
    """One run as a report sees it: its status, settings and learning curves."""

    folder: str
    name: str  # the part of its path that tells it from the others
    status: str
    error: str
    settings: dict[str, Any]  # by dotted key
    record: dict[str, Any]
    curves: dict[str, Floats]  # by metric: a row each of timesteps, seconds and value

    @property
    def score(self) -> float | None:
        """The return of its latest evaluation, or without one that of recent training episodes."""
        return next(filter(math.isfinite, latest_returns(self.record)), None)

    @property
    def seconds(self) -> float | None:
        """The wall time at the end of its curves, if it has any."""
        return max((float(curve[1, -1]) for curve in self.curves.values()), default=None)


def find_runs(folders: Sequence[Path]) -> list[Run]:
    """Read every run under the folders, sweeps' jobs included, each once."""
    found: dict[Path, dict[str, Any]] = {}
    for top in folders:
        singles, sweeps = find_runs_and_sweeps(top, details=True)
        for entry in (*singles, *(job for sweep in sweeps for job in sweep["jobs"])):
            found.setdefault(Path(entry["folder"]).resolve(), entry)
    common = Path(os.path.commonpath([path.parent for path in found] or [Path()]))
    return [_read(path, str(path.relative_to(common)), entry) for path, entry in found.items()]


def _read(folder: Path, name: str, entry: dict[str, Any]) -> Run:
    config = entry.get("config") or {}
    with contextlib.suppress(BerthError):
        config = Checkpoints(folder).read_config() or config or read_hydras_copy(folder) or {}
    error = last_line(entry["error"])
    settings = dict(_flat(config))
    contents = (settings, entry["record"], _curves(folder))
    return Run(entry["folder"], name, str(entry["status"]), error, *contents)


def _flat(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        elif value is not None and (value or key != "wrappers"):  # older runs lack some
            yield f"{prefix}{key}", value


def _curves(folder: Path) -> dict[str, Floats]:
    try:
        lines = (folder / METRICS).read_bytes().splitlines()
    except OSError:
        return {}
    clock = _points(lines, "time/time_elapsed", "time/fps")
    # The elapsed time is logged in whole seconds; a fast run's speed tells it more finely.
    times = [(0.0, 0.0), *((at, at / fps if fps >= 100 else time) for at, time, fps in clock)]
    curves = {}
    for name in (EVAL_RETURN, TRAIN_RETURN):
        if points := _points(lines, name):
            steps, values = np.array(points).T
            curves[name] = np.array([steps, np.interp(steps, *np.array(times).T), values])
    return curves


def _points(lines: list[bytes], *names: str) -> list[tuple[float, ...]]:
    marker = json.dumps(names[0]).encode()
    chosen, points = [line for line in lines if marker in line], []
    for line in chosen[:: -max(1, len(chosen) // _MOST_ROWS)]:
        with contextlib.suppress(ValueError, KeyError, TypeError):  # half written, or NaN
            row = json.loads(line)
            points.append(tuple(float(row[name]) for name in ("timesteps", *names)))
    return sorted(points)
