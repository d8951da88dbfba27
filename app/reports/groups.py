"""Work out each group's statistics, and rank the groups on each env."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..config.spelling import Settings
from .intervals import Floats
from .labels import differing, labels
from .run import ReportedRun, lost_share, note_on, seeds_of, tally
from .scoring import SUCCESS_RATES, VALUES, Scoring
from .statistics import band, interquartile_mean, interval, mean

POINTS = 80  # of a curve that is drawn
_BAND_RESAMPLES = 500

Pooled = Sequence[tuple[Settings, list[ReportedRun]]]


@dataclass(eq=False)
class Group:
    """Runs that differ only in their seed, with statistics in which a failed one scores `worst`."""

    runs: list[ReportedRun]
    settings: Settings
    scoring: Scoring
    worst: float | None  # None if no run on its env has a score
    label: str = ""
    rank: int | None = None  # None until a run has finished

    def __post_init__(self) -> None:
        self.env = env_of(self.settings)
        self.finished = [run for run in self.runs if run.counts]
        self.failed = [run for run in self.runs if run.failed]
        self.counted = [*self.finished, *self.failed]
        self.tally = tally(self.runs)
        self.note = note_on(self.runs)
        scores = [run.score for run in self.finished]
        if self.worst is not None:
            scores += [self.worst] * len(self.failed)
        self.scores: Floats = np.array(scores, float)  # in the order of `counted`
        self.mean: float | None = None
        self.iqm: float | None = None
        self.mean_interval: list[float] | None = None
        self.iqm_interval: list[float] | None = None
        if self.finished:
            rate = self.scoring.metric in SUCCESS_RATES
            self.mean = float(mean(self.scores))
            self.iqm = float(interquartile_mean(self.scores))
            self.mean_interval = interval(self.scores, mean, rate=rate)
            self.iqm_interval = interval(self.scores, interquartile_mean, rate=rate)

    @property
    def success_rate(self) -> float | None:
        """The mean success rate, which is 0 for a failed run. Each finished run must have one."""
        rates = [run.success_rate for run in self.finished if run.success_rate is not None]
        if not rates or len(rates) < len(self.finished):
            return None
        return float(mean([*rates, *[0] * len(self.failed)]))

    def curve(self, metric: str, axis: int, banded: bool = True) -> Floats | None:
        """Return rows of x, the mean and the band's ends, as far as all its runs have got."""
        runs = self.finished or seeds_of(self.runs)
        curves = [run.curves[metric] for run in runs if metric in run.curves]
        if not curves:
            return None
        end = min(curve[axis, -1] for curve in curves)
        xs = np.linspace(min(end, max(curve[axis, 0] for curve in curves)), end, POINTS)
        values = np.array([np.interp(xs, curve[axis], curve[VALUES]) for curve in curves]).T
        if self.finished:
            values = self.with_failures(values, xs, metric, axis)
        if not banded or values.shape[-1] < 2:
            return np.array([xs, mean(values)])
        ends = band(values, mean, _BAND_RESAMPLES, rate=metric in SUCCESS_RATES)
        return np.array([xs, mean(values), *ends])

    def with_failures(self, values: Floats, xs: Floats, metric: str, axis: int) -> Floats:
        """Add a column for each failed run to the finished runs' `values`, of shape (x, run).

        From the end of its own curve it has the worst of: its last value, the others' values there,
        and what it scores.
        """
        sign = self.scoring.sign if metric == self.scoring.metric else 1
        ceiling = (sign * values).min(axis=-1, initial=np.inf)
        if metric in SUCCESS_RATES and sign > 0:
            ceiling = np.minimum(ceiling, 0)
        elif self.worst is not None and metric == self.counted[0].metric:
            ceiling = np.minimum(ceiling, sign * self.worst)
        columns = []
        for run in self.failed:
            column = sign * ceiling
            if metric in run.curves:
                own_xs, own = run.curves[metric][[axis, VALUES]]
                after = sign * np.minimum(ceiling, sign * own[-1])
                column = np.where(xs < own_xs[-1], np.interp(xs, own_xs, own), after)
            columns.append(column)
        return np.column_stack([values, *columns])


@dataclass
class Section:
    """The ranked groups of one env."""

    env: str
    groups: list[Group]  # the best first
    differing: list[str]
    title: str

    @property
    def has_success(self) -> bool:
        """Whether any of its groups has a success rate."""
        return any(group.success_rate is not None for group in self.groups)


def env_of(settings: Settings) -> str:
    """Return the env that runs with these settings are ranked on."""
    return settings.get("env.id", "unknown env")


def sections(pooled: Pooled, scoring: Scoring, worst: Mapping[str, float]) -> list[Section]:
    """Rank and label the groups in a section for each env. A failed run scores its `worst`."""
    by_env = defaultdict(list)
    for settings, runs in pooled:
        env = env_of(settings)
        by_env[env].append(Group(runs, settings, scoring, worst.get(env)))
    return [_ranked(env, groups) for env, groups in sorted(by_env.items())]


def _ranked(env: str, unordered: Iterable[Group]) -> Section:
    # By the lost seeds first, since the IQM drops the worst quarter and would not see them.
    def order(group: Group) -> tuple[bool, float, float]:
        return group.iqm is None, lost_share(group.runs), -group.scoring.sign * (group.iqm or 0)

    groups = sorted(unordered, key=order)
    everyones = [group.settings for group in groups]
    for rank, (group, label) in enumerate(zip(groups, labels(everyones), strict=True), 1):
        group.label = label
        group.rank = rank if group.finished else None
    return Section(env, groups, differing(everyones), env)
