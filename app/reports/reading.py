"""Read what a report needs of each run, whatever state it is in."""

import contextlib
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..config.files import read_hydras_copy
from ..config.presets import default_values
from ..config.schema import laid_over
from ..config.spelling import flat, written
from ..errors import BerthError, RequestError, last_line, suggest
from ..metric_names import CAPPED, EVAL_RETURN, TRAIN_RETURN
from ..stored.checkpoints import Checkpoints
from ..stored.evaluations import Evaluation, read_evaluations
from ..stored.metrics import finite
from ..stored.run_status import find_runs_and_sweeps
from .history import History, Row
from .run import ReportedRun, listed
from .scoring import SUCCESS_RATES, Scoring

_RECORDED = {EVAL_RETURN: "eval_return", TRAIN_RETURN: "train_return"}


def find_runs(folders: Sequence[Path], scoring: Scoring, notices: list[str]) -> list[ReportedRun]:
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
    elif scoring.asked and not any(scoring.metric in run.curves for run in runs):
        logged = {key for run in runs[:50] for key in History(Path(run.folder)).names()}
        if scoring.metric not in logged and all(run.score is None for run in runs):
            raise _unknown_metric(scoring.metric, logged)
    if unscored := [run for run in runs if run.outcome == "unscored"]:
        notices.append(
            f"Left out, for want of a score in {scoring.metric}: {listed(unscored)}. "
            "A group that lacks a score ranks after those that have all of theirs."
        )
    if not scoring.asked and (others := [run for run in runs if not _chooses_by_return(run)]):
        notices.append(
            f"This ranks by the highest return, and eval.metric asks for something else in "
            f"{listed(others)}. To rank by that, give --metric, and --lower-is-better for a cost."
        )
    if by_training := [run for run in runs if run.counts and run.metric != scoring.metric]:
        notices.append(
            f"Scored by training's return, for want of an evaluation: {listed(by_training)}."
        )
    return runs


def _read(folder: Path, name: str, entry: dict[str, Any], scoring: Scoring) -> ReportedRun:
    config = entry.get("config") or {}
    with contextlib.suppress(BerthError):
        config = Checkpoints(folder).read_config() or config or read_hydras_copy(folder) or {}
    # A run of an earlier release lacks the later keys, and trained as their defaults would.
    settings = dict(flat(laid_over(default_values(), config))) if config else {}
    history = History(folder)
    record = entry["record"]
    whole = History(folder, with_ancestors=True) if record.get("parent") else history
    evaluated = record.get("eval_return") is not None or history.latest(EVAL_RETURN)
    own_return = EVAL_RETURN if evaluated else TRAIN_RETURN
    run = ReportedRun(
        folder=entry["folder"],
        name=name,
        status=str(entry["status"]),
        error=last_line(entry["error"]),
        settings=settings,
        record=record,
        curves=whole.curves(scoring.drawn),
        metric=scoring.asked or own_return,
    )
    for cut in history.cut_evaluations():
        run.capped_at[int(cut["timesteps"])] = int(cut[CAPPED])
        run.best_is_capped |= cut.get(EVAL_RETURN) == record.get("best_return")
    if scoring.which == "unseen":
        return run
    if scoring.which == "best":
        row = _best(run, history, scoring)
        rate = _success_rate_at(row, history)
    else:
        row = _last(run.metric, history, entry)
        rate = _last_success_rate(history, entry)
    _score(run, row, _last(own_return, history, entry).get(own_return))
    run.success_rate = finite(rate)
    return run


def _last(metric: str, history: History, entry: Mapping[str, Any]) -> Row:
    """The row of the metric's last value. For a return, run.json has the say if it is finite."""
    row = history.last(metric)
    outdated = entry["eval_return"] is None and entry["record"].get("eval_return") is not None
    if outdated and CAPPED in row:  # the run has trained on since, without evaluating
        return {}
    recorded = entry.get(_RECORDED.get(metric, ""))
    if isinstance(recorded, int | float) and math.isfinite(row.get(metric, 0)):
        return row | {metric: recorded}
    return row


def _best(run: ReportedRun, history: History, scoring: Scoring) -> Row:
    row = history.best(run.metric, scoring.sign)
    # best/ may be from an evaluation whose row a resume has dropped.
    recorded = finite(run.record.get("best_return"))
    if (
        run.metric == EVAL_RETURN
        and not scoring.lower_is_better
        and recorded is not None
        and _chooses_by_return(run)
    ):
        return row | {EVAL_RETURN: recorded}
    return row or history.last(run.metric)


def _chooses_by_return(run: ReportedRun) -> bool:
    is_lower = str(run.settings.get("eval.lower_is_better")).lower() == "true"
    return run.record.get("metric", EVAL_RETURN) == EVAL_RETURN and not is_lower


def _last_success_rate(history: History, entry: Mapping[str, Any]) -> float | None:
    for key in SUCCESS_RATES:
        if history.latest(key):
            return _last(key, history, entry).get(key)
    return None


def _success_rate_at(row: Row, history: History) -> float | None:
    """The success rate at the moment that a row is from."""
    key = next((key for key in SUCCESS_RATES if history.latest(key)), None)
    if key is None or "timesteps" not in row:
        return None
    if key in row or (key == SUCCESS_RATES[0] and EVAL_RETURN in row):
        return row.get(key)
    points = history.points(key, thinned=False)
    if not points:
        return None
    return float(np.interp(row["timesteps"], *np.array(points).T))


def _score(run: ReportedRun, metrics: Mapping[str, float], last_return: float | None) -> None:
    """Score a run from one row or evaluation, unless it has diverged."""
    score = metrics.get(run.metric)
    for value in (score, last_return):
        run.diverged |= value is not None and not math.isfinite(value)
    if run.diverged:
        run.error = run.error or "Its score or its last return is NaN or infinite."
        return
    run.score = score
    if score is not None:
        run.capped_episodes = int(metrics.get(CAPPED, 0))


def _score_on_unseen_episodes(runs: Sequence[ReportedRun], scoring: Scoring) -> str:
    """Take the scores that `berth evaluate` kept, as it was last given. Returns a notice."""
    kept = {run: [e for e in read_evaluations(Path(run.folder)) if e.unseen] for run in runs}
    if not (everything := [evaluation for each in kept.values() for evaluation in each]):
        raise RequestError(
            "None of these runs' models has been scored on unseen episodes. "
            "Give `berth evaluate` the sweep's folder first."
        )
    if scoring.metric not in (known := {key for each in everything for key in each.metrics}):
        raise _unknown_metric(scoring.metric, known)
    latest = max(everything, key=lambda evaluation: evaluation.time)
    for run, evaluations in kept.items():
        run.metric = scoring.metric
        alike = [each for each in evaluations if _conditions(each) == _conditions(latest)]
        if not alike:
            continue
        logged = alike[-1].metrics
        metrics = {name: math.nan if value is None else value for name, value in logged.items()}
        _score(run, metrics, metrics.get(EVAL_RETURN))
        run.success_rate = finite(metrics.get(SUCCESS_RATES[0]))
        run.scored_with = alike[-1].code_hash
    return (
        f"The scores are from `berth evaluate` with {latest.conditions}. "
        "The curves are from training."
    )


def _conditions(evaluation: Evaluation) -> tuple[str, str]:
    """Its own `conditions` are text, in which 1 is "1"."""
    return evaluation.model, written(sorted(evaluation.changes.items()))


def _unknown_metric(metric: str, known: set[str]) -> RequestError:
    names = sorted(known - {"timesteps"})
    ending = [name for name in names if name.endswith(f"/{metric}")]
    hint = f" Did you mean {ending[0]}?" if ending else suggest(metric, names)
    return RequestError(
        f"No run has the metric {metric}.{hint} They have: {', '.join(names) or 'none yet'}."
    )
