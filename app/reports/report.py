"""Put a report together: each env's ranking, the aggregate over envs, and what to beware of."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..config.fields import is_under
from ..config.spelling import as_seen
from ..errors import RequestError, suggest
from .aggregate import STATISTICS, Aggregate, Result, observed_ranges
from .baselines import read_baselines
from .groups import Group, Section, sections
from .intervals import Floats
from .methods import Method, find_methods
from .pooling import pool
from .reading import find_runs
from .run import ReportedRun, listed, note_on
from .scoring import AXES, Scoring, metric_name

FORMAT = 1


@dataclass(frozen=True)
class Report:
    """Everything that a report's tables and figures show."""

    scoring: Scoring
    sections: list[Section]
    aggregate: Aggregate
    shows_aggregate: bool  # which adds nothing to a single env's ranking, without baselines
    notices: list[str]
    names: Mapping[str, str]  # the user's, for metrics

    def name_of(self, metric: str) -> str:
        """Return what to call a metric."""
        return self.names.get(metric) or metric_name(metric)

    @property
    def scored_by(self) -> str:
        """What a run's score is, as a phrase."""
        which = (
            "on unseen episodes"
            if self.scoring.which == "unseen"
            else f"{self.scoring.which} value"
        )
        lower = "; lower is better" if self.scoring.lower_is_better else ""
        return f"{self.name_of(self.scoring.metric)} ({which}{lower})"

    def as_json(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        aggregate = self.aggregate
        return {
            "format": FORMAT,
            "metric": self.scoring.metric,
            "score": self.scoring.which,
            "envs": [{"env": s.env, "groups": list(map(_group, s.groups))} for s in self.sections],
            "normalisation": {"by": aggregate.normalised_by, "ranges": aggregate.ranges},
            "aggregate": list(map(_result, aggregate.results)),
            "improvement": [
                {
                    "label": x.method.label,
                    "over": y.method.label,
                    "probability": p.value,
                    "interval": p.interval,
                    "note": x.method.note,
                    "over_note": y.method.note,
                }
                for x, y, p in aggregate.improvements
            ],
            "profiles": _curves(aggregate.profiles, "score", "share_above"),
            "efficiency": _curves(
                aggregate.efficiency, AXES[self.scoring.axis].replace(" ", "_"), "iqm"
            ),
            "notices": self.notices,
        }


def make_report(
    folders: Sequence[Path],
    scoring: Scoring,
    *,
    baselines: Path | None = None,
    merge: bool = False,
    per_env: Collection[str] = (),
    labels: Mapping[str, str] | None = None,
) -> Report:
    """Read the runs under the folders, and compare them. `labels` renames what is shown."""
    notices: list[str] = []
    pooled = pool(find_runs(folders, scoring, notices), merge, notices)
    keys = {key for settings, _ in pooled for key in settings}
    for name in per_env:
        if not any(is_under(key, [name]) for key in keys):
            raise RequestError(f"--per-env {name}: no run has that key.{suggest(name, keys)}")
    ranges = observed_ranges(pooled, scoring)
    by = "each env's observed range"
    worst = {env: low for env, (low, _) in ranges.items()}
    if baselines:
        ranges = read_baselines(baselines, ranges, scoring.lower_is_better)
        by = f"the baselines in {baselines.name}"
        for env, (low, _) in ranges.items():
            worst[env] = min(worst[env], low, key=lambda score: scoring.sign * score)
    found = sections(pooled, scoring, worst)
    groups = [group for section in found for group in section.groups]
    notices += _notices([run for group in groups for run in group.runs])
    methods = find_methods(groups, per_env, notices)
    names = _rename(labels or {}, methods, found, scoring)
    aggregate = Aggregate(methods, ranges, scoring, by)
    shown = bool(ranges) and (len(ranges) > 1 or baselines is not None)
    if shown:
        notices += aggregate.notices()
    return Report(scoring, found, aggregate, shown, notices, names)


def _notices(runs: Sequence[ReportedRun]) -> list[str]:
    said = []
    if failed := [run for run in runs if run.failed]:
        said.append(
            f"Failed or diverged: {listed(failed)}. Each counts as the worst score on its env, and "
            "its group ranks after those that lost fewer. Resume it or run its seed again."
        )
    if cut := [run for run in runs if run.counts and run.capped_episodes]:
        said.append(
            f"These scores hold episodes that were cut at eval.max_steps: {listed(cut)}. For whole "
            "episodes, give `berth evaluate` a higher eval.max_steps, and use --score unseen."
        )
    return said


def _rename(
    labels: Mapping[str, str], methods: Sequence[Method], found: Sequence[Section], scoring: Scoring
) -> dict[str, str]:
    """Apply the user's labels, and return those that are for metrics."""
    new = {as_seen(old): label for old, label in labels.items()}
    groups = [group for section in found for group in section.groups]
    shown = [*(method.label for method in methods), *(group.label for group in groups)]
    known = dict.fromkeys([*map(as_seen, shown), *(section.env for section in found)])
    for old in new.keys() - known.keys() - set(scoring.drawn):
        raise RequestError(
            f"--label: nothing is called '{old}'.{suggest(old, known)} There are: "
            f"{', '.join(map(repr, [*known, scoring.metric][:20]))}."
        )
    for group in groups:
        group.label = new.get(as_seen(group.label), group.label)
    for method in methods:
        if (label := new.get(as_seen(method.label))) is not None:
            method.label = label
            for group in method.groups.values():
                group.label = label
    _check_distinct("methods", [method.label for method in methods])
    for section in found:
        section.title = new.get(section.env, section.env)
        _check_distinct(f"groups on {section.env}", [group.label for group in section.groups])
    _check_distinct("envs", [section.title for section in found])
    return new


def _check_distinct(what: str, labels: Iterable[str]) -> None:
    for label, count in Counter(map(as_seen, labels)).items():
        if count > 1:
            raise RequestError(f"--label: two {what} would be called '{label}'. Give each its own.")


def _group(group: Group) -> dict[str, Any]:
    shown = ("label", "rank", "iqm", "mean", "mean_interval", "success_rate")
    return {key: getattr(group, key) for key in shown} | {
        "interval": group.iqm_interval,
        **_caveats(group.runs),
        "runs": list(map(_run, group.runs)),
    }


def _run(run: ReportedRun) -> dict[str, Any]:
    return {
        "folder": run.folder,
        "seed": run.settings.get("seed"),
        "status": run.status,
        "outcome": run.outcome,
        "score": run.score,
        "timesteps": run.record.get("timesteps"),
        "capped_episodes": run.capped_episodes,
    }


def _caveats(runs: Sequence[ReportedRun]) -> dict[str, Any]:
    return {
        "failed": sum(run.failed for run in runs),
        "capped_episodes": sum(run.capped_episodes for run in runs if run.counts),
        "note": note_on(runs),
    }


def _result(result: Result) -> dict[str, Any]:
    estimates = {key: result.estimates.get(key) for key in STATISTICS}
    intervals = {key: estimate and estimate.interval for key, estimate in estimates.items()}
    return {
        "label": result.method.label,
        "interval": intervals["iqm"],
        **{key: estimate and estimate.value for key, estimate in estimates.items()},
        "intervals": intervals,
        "missing": result.missing,
        **_caveats(result.method.runs),
        "scores": {env: scores.tolist() for env, scores in result.scores.items()},
    }


def _curves(curves: Mapping[Result, Floats], x: str, y: str) -> list[dict[str, Any]]:
    return [
        {
            "label": result.method.label,
            "note": result.method.note,
            **dict(zip((x, y, "low", "high"), map(_without_nan, rows), strict=False)),
        }
        for result, rows in curves.items()
    ]


def _without_nan(values: Floats) -> list[float | None]:
    return [None if math.isnan(value) else value for value in values.tolist()]
