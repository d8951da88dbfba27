"""Compare methods over all envs at once, on normalised scores."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from . import statistics
from .baselines import Range
from .groups import POINTS, Group, Pooled, env_of
from .intervals import ByEnv, Floats, Statistic, ends_of, share_interval, stratified_interval
from .methods import Method
from .run import lost_share
from .scoring import VALUES, Scoring

LEADING = 8  # methods, which get curves and are compared pair by pair
STATISTICS: dict[str, tuple[str, Statistic]] = {
    "iqm": ("IQM", statistics.overall_iqm),
    "mean": ("Mean", statistics.overall_mean),
    "median": ("Median", statistics.overall_median),
    "optimality_gap": ("Optimality gap", statistics.optimality_gap),
}
_RESAMPLES = 5000
_BAND_RESAMPLES = 1000


@dataclass(frozen=True)
class Estimate:
    """A statistic, and its 95% interval unless an env has only one run, or no run differs."""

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
        counts = [len(group.counted) for group in self.method.groups.values()]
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
        complete.sort(
            key=lambda result: (lost_share(result.method.runs), -result.estimates["iqm"].value)
        )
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
        if any(min(each) == 1 < max(each) for each in counts):
            said.append(
                "A method with one seed on an env has no intervals. "
                "`berth resume SWEEP seed=...` adds more."
            )
        if any(len(set(each)) > 1 for each in counts):
            said.append("Some envs have more seeds than others. Each env still weighs the same.")
        if tied := [env for env, (low, high) in self.ranges.items() if low == high]:
            said.append(f"On {', '.join(tied)} all runs tie, and count as 1. Give --baselines.")
        return said

    @functools.cached_property
    def improvements(self) -> list[tuple[Result, Result, Estimate]]:
        """For each pair of leading methods, the probability that the better beats the other."""
        found = []
        for x, y in itertools.combinations(self.leading, 2):
            both = [*self._compared(x), *self._compared(y)]
            chance = float(statistics.probability_of_improvement(both))
            found.append((x, y, Estimate(chance, ends_of(statistics.improvement_interval(both)))))
        return found

    @functools.cached_property
    def profiles(self) -> dict[Result, Floats]:
        """Rows of a normalised score, the share of runs above it, and the band's ends."""
        scores = np.concatenate([[0, 1], *(s for r in self.leading for s in r.scores.values())])
        room = 0.02 * np.ptp(scores)
        marks = np.linspace(scores.min() - room, scores.max() + room, 2 * POINTS)
        found = {}
        for result in self.leading:
            strata = list(result.scores.values())
            counts = list(map(len, strata))
            shares = statistics.overall_mean(statistics.above(strata, marks))
            band = share_interval(shares, counts) if min(counts) > 1 else ()
            found[result] = np.array([marks, shares, *band])
        return found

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
            if not any(curves.values()):  # all its runs have failed
                continue
            spans = np.array([curve[axis, [0, -1]] for each in curves.values() for curve in each])
            xs = np.linspace(spans[:, 0].max(), spans[:, 1].max(), POINTS)
            strata = [self._values_at(xs, groups[env], each) for env, each in curves.items()]
            rows = [xs, statistics.overall_iqm(strata)]
            if min(stratum.shape[-1] for stratum in strata) > 1:
                rows += [*stratified_interval(strata, statistics.overall_iqm, _BAND_RESAMPLES)]
            found[result] = np.array(rows)
        return found

    def _values_at(self, xs: Floats, group: Group, curves: Sequence[Floats]) -> Floats:
        """The normalised values of a group's finished runs and then its failed: (x, run)."""
        axis = self._scoring.axis
        values = np.array([np.interp(xs, curve[axis], curve[VALUES]) for curve in curves])
        values = values.reshape(-1, len(xs)).T
        values = group.with_failures(values, xs, group.counted[0].metric, axis)
        return self._normalised(group.env, values)

    def _compared(self, result: Result) -> list[Floats]:
        """Its scores on each env, in which a failed run loses even to the worst that finished."""
        strata = []
        for env, scores in result.scores.items():
            failed = [run.failed for run in result.method.groups[env].counted]
            strata.append(scores - failed)
        return strata

    def _result(self, method: Method) -> Result:
        present = [env for env in self.ranges if env in method.groups]
        scores = {env: self._scores(method.groups[env]) for env in present}
        missing = [env for env in self.ranges if env not in present]
        if missing or not present:
            return Result(method, scores, missing or list(method.groups), {})
        strata = list(scores.values())
        estimates = {key: _estimate(strata, how) for key, (_, how) in STATISTICS.items()}
        return Result(method, scores, [], estimates)

    def _scores(self, group: Group) -> Floats:
        scores = self._normalised(group.env, group.scores)
        failed = scores[len(group.finished) :]
        np.minimum(failed, 0, out=failed)  # where all runs tie, even the worst would count as 1
        return scores

    def _normalised(self, env: str, scores: Floats) -> Floats:
        low, high = self.ranges[env]
        if low == high:
            return 1 + self._scoring.sign * (scores - high) / (abs(high) or 1)
        return (scores - low) / (high - low)


def observed_ranges(pooled: Pooled, scoring: Scoring) -> dict[str, Range]:
    """Return the worst and the best score of any run, on each env that has a score."""
    by_env = defaultdict(list)
    for settings, runs in pooled:
        for run in runs:
            if run.counts and run.score is not None:
                by_env[env_of(settings)].append(float(run.score))
    ranges = {}
    for env, scores in sorted(by_env.items()):
        scores.sort(reverse=scoring.lower_is_better)
        ranges[env] = scores[0], scores[-1]
    return ranges


def _estimate(strata: ByEnv, statistic: Statistic) -> Estimate:
    ends = stratified_interval(strata, statistic, _RESAMPLES)
    return Estimate(float(statistic(strata)), ends_of(ends))
