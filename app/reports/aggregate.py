"""Compare methods over all envs at once, on normalised scores."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from . import statistics
from .baselines import Range
from .groups import POINTS, Section
from .methods import Method
from .scoring import VALUES, Scoring
from .statistics import ByEnv, Floats, stratified_interval

LEADING = 8  # methods, which get curves and are compared pair by pair
STATISTICS: dict[str, tuple[str, Callable[[ByEnv], Floats]]] = {
    "iqm": ("IQM", statistics.overall_iqm),
    "mean": ("Mean", statistics.overall_mean),
    "median": ("Median", statistics.overall_median),
    "optimality_gap": ("Optimality gap", statistics.optimality_gap),
}
_ENOUGH_SEEDS = 5
_RESAMPLES = 5000
_BAND_RESAMPLES = 1000


@dataclass(frozen=True)
class Estimate:
    """A statistic, and its 95% interval unless there is only one run on each env."""

    value: float
    interval: list[float] | None


@dataclass(frozen=True, eq=False)
class Result:
    """How one method did. It has no estimates if it is `missing` an env."""

    method: Method
    scores: dict[str, Floats]  # normalised, by env
    missing: list[str]
    estimates: dict[str, Estimate]  # by the keys of STATISTICS

    @property
    def seeds(self) -> str:
        """How many runs it has on an env, such as "3" or "3 to 5"."""
        counts = [len(each) for each in self.scores.values()]
        return " to ".join(map(str, dict.fromkeys([min(counts), max(counts)])))


class Aggregate:
    """The methods' results, the best first, and the curves of the leading ones."""

    def __init__(
        self,
        methods: Sequence[Method],
        ranges: dict[str, Range],
        scoring: Scoring,
        normalised_by: str,
    ) -> None:
        """`ranges` has the scores that count as 0 and 1 on each env, and `normalised_by` why."""
        self.ranges, self.normalised_by, self._scoring = ranges, normalised_by, scoring
        results = list(map(self._result, methods))
        complete = [result for result in results if not result.missing]
        complete.sort(key=lambda result: -result.estimates["iqm"].value)
        self.results = [*complete, *(result for result in results if result.missing)]
        self.leading = complete[:LEADING]

    def notices(self) -> list[str]:
        """Say what a reader must know before trusting the estimates."""
        said = [
            f"{r.method.label} has no score on {', '.join(r.missing)}, so it has no aggregate."
            for r in self.results
            if r.missing
        ]
        said[LEADING:] = [f"So it is with {len(said) - LEADING:,} more."] if said[LEADING:] else []
        if said and not self.leading:
            said.append("If a key is meant to differ from env to env, name it with --per-env.")
        counts = [[len(s) for s in r.scores.values()] for r in self.results if not r.missing]
        if (fewest := min(map(min, counts), default=_ENOUGH_SEEDS)) < _ENOUGH_SEEDS:
            said.append(
                f"Too few seeds: with {fewest} on an env, the intervals are too narrow. Use at "
                f"least {_ENOUGH_SEEDS}, and better 10. `berth resume SWEEP seed=...` adds more."
            )
        if any(len(set(each)) > 1 for each in counts):
            said.append("Some envs have more seeds than others. Each env still weighs the same.")
        if tied := [env for env, (low, high) in self.ranges.items() if low == high]:
            said.append(f"On {', '.join(tied)} all runs tie, and count as 1. Give --baselines.")
        return said

    @functools.cached_property
    def improvements(self) -> list[tuple[Result, Result, Estimate]]:
        """For each pair of leading methods, the probability that the better beats the other."""
        chance = statistics.probability_of_improvement
        return [
            (x, y, _estimate([*x.scores.values(), *y.scores.values()], chance, _BAND_RESAMPLES * 2))
            for x, y in itertools.combinations(self.leading, 2)
        ]

    @functools.cached_property
    def profiles(self) -> dict[Result, Floats]:
        """Rows of a normalised score, the share of runs above it, and the band's ends."""
        scores = np.concatenate([[0, 1], *(s for r in self.leading for s in r.scores.values())])
        room = 0.02 * np.ptp(scores)
        marks = np.linspace(scores.min() - room, scores.max() + room, 2 * POINTS)
        return {
            r: _banded(
                marks, statistics.above(list(r.scores.values()), marks), statistics.overall_mean
            )
            for r in self.leading
        }

    @functools.cached_property
    def efficiency(self) -> dict[Result, Floats]:
        """Rows of steps or seconds, the IQM so far, and the band's ends.

        A run that has ended keeps its last value, since envs differ in how long they train.
        """
        found, axis = {}, self._scoring.axis
        for result in self.leading:
            groups = {env: result.method.groups[env] for env in self.ranges}
            curves = {
                env: [run.curves[run.metric] for run in group.finished if run.metric in run.curves]
                for env, group in groups.items()
            }
            if any(len(curves[env]) < len(group.finished) for env, group in groups.items()):
                continue
            spans = np.array([curve[axis, [0, -1]] for each in curves.values() for curve in each])
            xs = np.linspace(spans[:, 0].max(), spans[:, 1].max(), POINTS)
            values = [
                self._normalised(env, np.array([np.interp(xs, c[axis], c[VALUES]) for c in each]).T)
                for env, each in curves.items()
            ]
            found[result] = _banded(xs, values, statistics.overall_iqm)
        return found

    def _result(self, method: Method) -> Result:
        present = [env for env in self.ranges if env in method.groups]
        scores = {env: self._normalised(env, method.groups[env].scores) for env in present}
        if missing := [env for env in self.ranges if env not in present]:
            return Result(method, scores, missing, {})
        strata = list(scores.values())
        estimates = {
            key: _estimate(strata, how, _RESAMPLES) for key, (_, how) in STATISTICS.items()
        }
        return Result(method, scores, [], estimates)

    def _normalised(self, env: str, scores: Floats) -> Floats:
        low, high = self.ranges[env]
        if low == high:
            return 1 + self._scoring.sign * (scores - high) / (abs(high) or 1)
        return (scores - low) / (high - low)


def observed_ranges(sections: Sequence[Section], scoring: Scoring) -> dict[str, Range]:
    """Return the worst and the best score of any run, on each env that has a score."""
    ranges = {}
    for section in sections:
        if scores := [float(score) for group in section.groups for score in group.scores]:
            scores.sort(reverse=scoring.lower_is_better)
            ranges[section.env] = scores[0], scores[-1]
    return ranges


def _estimate(strata: ByEnv, statistic: Callable[[ByEnv], Floats], resamples: int) -> Estimate:
    return Estimate(float(statistic(strata)), stratified_interval(strata, statistic, resamples))


def _banded(xs: Floats, strata: ByEnv, statistic: Callable[[ByEnv], Floats]) -> Floats:
    band = stratified_interval(strata, statistic, _BAND_RESAMPLES)
    return np.array([xs, statistic(strata), *(band or ())])
