"""What a run has logged in metrics.jsonl: each metric's curve, its last value and its best."""

import contextlib
import functools
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ..metric_names import CAPPED, EVAL_RETURN
from ..stored.metrics import METRICS
from ..stored.origin import PARENT_METRICS
from .intervals import Floats

Row = dict[str, float]  # NaN stands for a value that was logged and was not finite

_MOST_ROWS = 300  # of each kind, spread over the run


class History:
    """The rows of one run. They are parsed only as they are needed, since there may be millions."""

    def __init__(self, folder: Path, *, with_ancestors: bool = False) -> None:
        """`with_ancestors` puts first the rows that were logged before the run was forked."""
        self._lines: list[bytes] = []
        for name in (PARENT_METRICS, METRICS) if with_ancestors else (METRICS,):
            with contextlib.suppress(OSError):
                self._lines += (folder / name).read_bytes().splitlines()
        self._by_metric: dict[str, list[bytes]] = {}

    def names(self) -> set[str]:
        """Return the metrics of the latest rows."""
        return {name for line in self._lines[-_MOST_ROWS:] for name in _parsed(line)}

    def latest(self, metric: str) -> Row:
        """Return the latest row that has the metric, or an empty one."""
        return next(self._backwards(metric), {})

    def last(self, metric: str) -> Row:
        """Return the row with the metric's last value, or an empty one if the run went on without.

        An evaluation's metric must be in the last evaluation. Another may be logged only now and
        then, and is missing once it is overdue.
        """
        row = self.latest(metric)
        if not row or metric == EVAL_RETURN:
            return row
        if EVAL_RETURN in row:
            overdue = row["timesteps"] < self.latest(EVAL_RETURN)["timesteps"]
        else:
            training = (each for each in self._backwards("timesteps") if CAPPED not in each)
            since = next(training, row)["timesteps"] - row["timesteps"]
            overdue = since > 0 and since >= self._longest_wait(metric)
        return {} if overdue else row

    def best(self, metric: str, sign: int) -> Row:
        """Return the latest of the rows with the metric's best finite value, or an empty one."""
        finite = (row for row in self._backwards(metric) if math.isfinite(row[metric]))
        return max(finite, key=lambda row: sign * row[metric], default={})

    def cut_evaluations(self) -> list[Row]:
        """Return the evaluations in which an episode was cut short."""
        none_cut = tuple(f'"{CAPPED}": 0{end}'.encode() for end in ",}")
        lines = (line for line in self._with(CAPPED) if not any(map(line.__contains__, none_cut)))
        return [row for row in map(_parsed, lines) if row.get(CAPPED, 0) > 0]

    def curves(self, metrics: Sequence[str]) -> dict[str, Floats]:
        """Return a row each of timesteps, seconds and value, for the metrics that it has."""
        clock = self.points("time/time_elapsed", "time/fps")
        # The elapsed time is logged in whole seconds; a fast run's speed tells it more finely.
        times = [(0.0, 0.0), *((at, at / fps if fps >= 100 else time) for at, time, fps in clock)]
        curves = {}
        for name in metrics:
            if points := self.points(name):
                steps, values = np.array(points).T
                curves[name] = np.array([steps, np.interp(steps, *np.array(times).T), values])
        return curves

    def points(self, *names: str, thinned: bool = True) -> list[tuple[float, ...]]:
        """Return the timesteps and the values of the rows in which all these are finite."""
        lines = self._with(names[0])
        stride = max(1, len(lines) // _MOST_ROWS) if thinned else 1
        points = []
        for row in map(_parsed, lines[::-stride]):
            point = tuple(row.get(name, math.nan) for name in ("timesteps", *names))
            if all(map(math.isfinite, point)):
                points.append(point)
        points.reverse()
        return sorted(points, key=lambda point: point[0])  # of two at one step, the later last

    def _longest_wait(self, metric: str) -> float:
        steps = [row["timesteps"] for row in self._backwards(metric)]
        return float(np.abs(np.diff(steps)).max(initial=0))

    def _backwards(self, metric: str) -> Iterator[Row]:
        return (row for row in map(_parsed, reversed(self._with(metric))) if metric in row)

    def _with(self, metric: str) -> list[bytes]:
        if metric not in self._by_metric:
            marker = json.dumps(metric).encode()
            self._by_metric[metric] = [line for line in self._lines if marker in line]
        return self._by_metric[metric]


@functools.lru_cache(4 * _MOST_ROWS)  # several curves read the same rows
def _parsed(line: bytes) -> Row:
    """The row of a line, or an empty one if the line is half written."""
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
        row = json.loads(line)
        if None in row.values():
            row = {name: math.nan if value is None else value for name, value in row.items()}
        if math.isfinite(row["timesteps"]):
            return dict(row)
    return {}
