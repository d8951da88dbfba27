"""Put a report together: each env's ranking, the aggregate over envs, and what to beware of."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..config.fields import is_under
from ..errors import RequestError, suggest
from .aggregate import STATISTICS, Aggregate, Result, observed_ranges
from .baselines import read_baselines
from .groups import Group, Section, sections
from .methods import Method, find_methods
from .pooling import pool
from .reading import find_runs
from .scoring import AXES, Scoring, metric_name
from .statistics import Floats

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
    found = sections(pool(find_runs(folders, scoring, notices), merge, notices), scoring)
    groups = [group for section in found for group in section.groups]
    keys = {key for group in groups for key in group.settings}
    for name in per_env:
        if not any(is_under(key, [name]) for key in keys):
            raise RequestError(f"--per-env {name}: no run has that key.{suggest(name, keys)}")
    ranges, by = observed_ranges(found, scoring), "each env's observed range"
    if baselines:
        ranges = read_baselines(baselines, ranges, scoring.lower_is_better)
        by = f"the baselines in {baselines.name}"
    methods = find_methods(groups, per_env, notices)
    names = _rename(labels or {}, methods, found, scoring)
    aggregate = Aggregate(methods, ranges, scoring, by)
    shown = bool(ranges) and (len(ranges) > 1 or baselines is not None)
    notices += [n for n in aggregate.notices() if shown or n.startswith("Too few")]
    return Report(scoring, found, aggregate, shown, notices, names)


def _rename(
    labels: Mapping[str, str], methods: Sequence[Method], found: Sequence[Section], scoring: Scoring
) -> dict[str, str]:
    """Apply the user's labels, and return those that are for metrics."""

    def plain(label: str) -> str:
        return " ".join(label.split())

    new = {plain(old): label for old, label in labels.items()}
    groups = [group for section in found for group in section.groups]
    shown = [*(method.label for method in methods), *(group.label for group in groups)]
    known = dict.fromkeys([*map(plain, shown), *(section.env for section in found)])
    for old in new.keys() - known.keys() - set(scoring.drawn):
        raise RequestError(
            f"--label: nothing is called '{old}'.{suggest(old, known)} There are: "
            f"{', '.join(map(repr, [*known, scoring.metric][:20]))}."
        )
    for group in groups:
        group.label = new.get(plain(group.label), group.label)
    for method in methods:
        if (label := new.get(plain(method.label))) is not None:
            method.label = label
            for group in method.groups.values():
                group.label = label
    for label, count in Counter(method.label for method in methods).items():
        if count > 1 and label in new.values():
            raise RequestError(
                f"--label: two methods would be called '{label}'. Give each its own."
            )
    for section in found:
        section.title = new.get(section.env, section.env)
    return new


def _group(group: Group) -> dict[str, Any]:
    shown = ("label", "rank", "iqm", "mean", "mean_interval", "success_rate")
    runs = [
        {"folder": r.folder, "seed": r.settings.get("seed"), "status": r.status, "score": r.score}
        for r in group.runs
    ]
    return {key: getattr(group, key) for key in shown} | {
        "interval": group.iqm_interval,
        "runs": runs,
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
        "scores": {env: scores.tolist() for env, scores in result.scores.items()},
    }


def _curves(curves: Mapping[Result, Floats], x: str, y: str) -> list[dict[str, Any]]:
    return [
        {
            "label": result.method.label,
            **dict(zip((x, y, "low", "high"), rows.tolist(), strict=False)),
        }
        for result, rows in curves.items()
    ]
