"""Read what a report needs of each run, whatever state it is in."""

import contextlib
import functools
import json
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..config.files import read_hydras_copy
from ..config.presets import default_values
from ..config.schema import laid_over
from ..errors import BerthError, RequestError, last_line, suggest
from ..runs.checkpoints import Checkpoints
from ..runs.evaluations import Evaluation, read_evaluations
from ..runs.metrics import EVAL_RETURN, METRICS, TRAIN_RETURN
from ..runs.run_status import find_runs_and_sweeps
from .scoring import SECONDS, SUCCESS_RATES, VALUES, Scoring
from .statistics import Floats

_MOST_ROWS = 300  # of each kind, spread over the run
_parsed = functools.lru_cache(4 * _MOST_ROWS)(json.loads)  # several curves read the same rows
_RECORDED = {
    (EVAL_RETURN, "last"): "eval_return",
    (EVAL_RETURN, "best"): "best_return",
    (TRAIN_RETURN, "last"): "train_return",
}


@dataclass(eq=False)
class Run:
    """One run as a report sees it: its status, settings, score and learning curves."""

    folder: str
    name: str  # the part of its path that tells it from the others
    status: str  # or "duplicate", if another run is the same seed of the same experiment
    error: str
    settings: dict[str, Any]  # by dotted key
    record: dict[str, Any]
    curves: dict[str, Floats]  # by metric: a row each of timesteps, seconds and value
    metric: str  # the one that it is scored by
    score: float | None = None
    success_rate: float | None = None
    scored_with: str | None = None  # the hash of the code, if `berth evaluate` gave the score

    @property
    def counts(self) -> bool:
        """Whether its score goes into the statistics."""
        return self.status == "finished" and self.score is not None

    @property
    def seconds(self) -> float | None:
        """The wall time at the end of its curves, if it has any."""
        return max((float(curve[SECONDS, -1]) for curve in self.curves.values()), default=None)


def find_runs(folders: Sequence[Path], scoring: Scoring, notices: list[str]) -> list[Run]:
    """Read and score every run under the folders, sweeps' jobs included, each once."""
    found: dict[Path, dict[str, Any]] = {}
    for top in folders:
        singles, sweeps = find_runs_and_sweeps(top, details=True)
        for entry in (*singles, *(job for sweep in sweeps for job in sweep["jobs"])):
            found.setdefault(Path(entry["folder"]).resolve(), entry)
    if not found:
        raise RequestError(
            f"There are no runs under {', '.join(map(str, folders))}. Check the path."
        )
    common = Path(os.path.commonpath([path.parent for path in found]))
    runs = [_read(p, str(p.relative_to(common)), entry, scoring) for p, entry in found.items()]
    if scoring.which == "unseen":
        notices.append(_score_on_unseen_episodes(runs, scoring))
    elif scoring.asked and all(run.score is None for run in runs):
        raise _unknown_metric(scoring.metric, {key for run in runs[:50] for key in _logged(run)})
    finished = [run for run in runs if run.status == "finished"]
    if unscored := [run for run in finished if run.score is None]:
        notices.append(f"Left out, for want of a score in {scoring.metric}: {listed(unscored)}.")
    if by_training := [run for run in finished if run.counts and run.metric != scoring.metric]:
        notices.append(
            f"Scored by training's return, for want of an evaluation: {listed(by_training)}."
        )
    return runs


def listed(runs: Sequence[Run]) -> str:
    """Name a few runs, and count the rest."""
    more = f" and {len(runs) - 5:,} more" if len(runs) > 5 else ""
    return f"run{'s' if len(runs) > 1 else ''} {', '.join(run.name for run in runs[:5])}{more}"


def _read(folder: Path, name: str, entry: dict[str, Any], scoring: Scoring) -> Run:
    config = entry.get("config") or {}
    with contextlib.suppress(BerthError):
        config = Checkpoints(folder).read_config() or config or read_hydras_copy(folder) or {}
    # A run of an earlier release lacks the later keys, and trained as their defaults would.
    settings = dict(flat(laid_over(default_values(), config))) if config else {}
    lines, record = _lines(folder), entry["record"]
    curves, metric = _curves(lines, scoring.drawn), scoring.metric
    if not scoring.asked and record.get("eval_return") is None and metric not in curves:
        metric = TRAIN_RETURN
    state = entry["folder"], name, str(entry["status"]), last_line(entry["error"])
    run = Run(*state, settings, record, curves, metric)
    score = None if scoring.lower_is_better else record.get(_RECORDED.get((metric, scoring.which)))
    at = math.inf
    if scoring.which == "best" and (points := _points(lines, metric, most=len(lines))):
        at, best = max(points, key=lambda point: (scoring.sign * point[1], point[0]))
        score = best if score is None else score
    elif score is None and metric in curves:
        score = float(curves[metric][VALUES, -1])
    run.score = score if isinstance(score, int | float) and math.isfinite(score) else None
    if (rates := next((curves[key] for key in SUCCESS_RATES if key in curves), None)) is not None:
        # At the moment that the score is from.
        if at < math.inf:
            key = next(key for key in SUCCESS_RATES if key in curves)
            rates = np.array(_points(lines, key, most=len(lines))).T
        run.success_rate = float(np.interp(at, rates[0], rates[-1]))
    return run


def _score_on_unseen_episodes(runs: Sequence[Run], scoring: Scoring) -> str:
    """Take the scores that `berth evaluate` kept, as it was last given. Returns a notice."""
    kept = {run: [e for e in read_evaluations(Path(run.folder)) if e.unseen] for run in runs}
    if not (everything := [evaluation for each in kept.values() for evaluation in each]):
        raise RequestError(
            "None of these runs' models has been scored on unseen episodes. "
            "Give `berth evaluate` the sweep's folder first."
        )
    if scoring.metric not in (known := {key for each in everything for key in each.metrics}):
        raise _unknown_metric(scoring.metric, known)
    conditions = max(everything, key=lambda evaluation: evaluation.time).conditions
    for run, evaluations in kept.items():
        alike: list[Evaluation] = [each for each in evaluations if each.conditions == conditions]
        metrics = alike[-1].metrics if alike else {}
        score = metrics.get(scoring.metric, math.nan)
        run.metric, run.score = scoring.metric, score if math.isfinite(score) else None
        run.success_rate = metrics.get(SUCCESS_RATES[0])
        run.scored_with = alike[-1].code_hash if alike else None
    return f"The scores are from `berth evaluate` with {conditions}. The curves are from training."


def _unknown_metric(metric: str, known: set[str]) -> RequestError:
    names = sorted(known - {"timesteps"})
    ending = [name for name in names if name.endswith(f"/{metric}")]
    hint = f" Did you mean {ending[0]}?" if ending else suggest(metric, names)
    return RequestError(
        f"No run has the metric {metric}.{hint} They have: {', '.join(names) or 'none yet'}."
    )


def _lines(folder: Path) -> list[bytes]:
    try:
        return (folder / METRICS).read_bytes().splitlines()
    except OSError:
        return []


def _logged(run: Run) -> Iterator[str]:
    for line in _lines(Path(run.folder))[-_MOST_ROWS:]:
        with contextlib.suppress(ValueError, TypeError):
            yield from json.loads(line)


def flat(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each setting that has a value, by its dotted key."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from flat(value, f"{prefix}{key}.")
        elif value is not None and (value or key != "wrappers"):  # older runs lack some
            yield f"{prefix}{key}", value


def _curves(lines: list[bytes], metrics: Sequence[str]) -> dict[str, Floats]:
    clock = _points(lines, "time/time_elapsed", "time/fps")
    # The elapsed time is logged in whole seconds; a fast run's speed tells it more finely.
    times = [(0.0, 0.0), *((at, at / fps if fps >= 100 else time) for at, time, fps in clock)]
    curves = {}
    for name in metrics:
        if points := _points(lines, name):
            steps, values = np.array(points).T
            curves[name] = np.array([steps, np.interp(steps, *np.array(times).T), values])
    return curves


def _points(lines: list[bytes], *names: str, most: int = _MOST_ROWS) -> list[tuple[float, ...]]:
    marker = json.dumps(names[0]).encode()
    chosen, points = [line for line in lines if marker in line], []
    for line in chosen[:: -max(1, len(chosen) // max(1, most))]:
        with contextlib.suppress(ValueError, KeyError, TypeError):  # half written, or NaN
            row = _parsed(line)
            points.append(tuple(float(row[name]) for name in ("timesteps", *names)))
    points.reverse()
    return sorted(points, key=lambda point: point[0])  # of two at one step, the later last
