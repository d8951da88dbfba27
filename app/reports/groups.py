"""Rank the groups of runs on each env, and label them by what tells them apart."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from .pooling import CODE, ENVS, Settings
from .reading import Run
from .scoring import VALUES, Scoring
from .statistics import Floats, interquartile_mean, interval, mean

POINTS = 80  # of a curve that is drawn


@dataclass(eq=False)
class Group:
    """Runs that differ only in their seed, with statistics of the finished ones' scores."""

    runs: list[Run]
    settings: Settings
    label: str = ""
    rank: int | None = None  # None until a run has finished

    def __post_init__(self) -> None:
        self.env = self.settings.get("env.id", "unknown env")
        self.finished = [run for run in self.runs if run.counts]
        self.scores: Floats = np.array([run.score for run in self.finished], float)
        self.mean = float(mean(self.scores)) if self.finished else None
        self.iqm = float(interquartile_mean(self.scores)) if self.finished else None
        self.mean_interval = interval(self.scores, mean)
        self.iqm_interval = interval(self.scores, interquartile_mean)
        rates = [run.success_rate for run in self.finished if run.success_rate is not None]
        self.success_rate = float(mean(rates)) if rates else None

    @property
    def tally(self) -> str:
        """How many of its runs have each status."""
        return tally(self.runs)

    def curve(self, metric: str, axis: int, banded: bool = True) -> Floats | None:
        """Return rows of x, the mean and the band's ends, as far as all its runs have got."""
        curves = [run.curves[metric] for run in self.finished or self.runs if metric in run.curves]
        if not curves:
            return None
        end = min(curve[axis, -1] for curve in curves)
        xs = np.linspace(min(end, max(curve[axis, 0] for curve in curves)), end, POINTS)
        values = np.array([np.interp(xs, curve[axis], curve[VALUES]) for curve in curves]).T
        band = interval(values, mean, resamples=500) if banded else None
        return np.array([xs, mean(values), *(band or ())])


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


def tally(runs: Iterable[Run]) -> str:
    """Count the runs by status, as in "3 finished, 1 failed"."""
    counts = Counter(
        "unscored" if run.status == "finished" and not run.counts else run.status for run in runs
    )
    return ", ".join(f"{count:,} {status}" for status, count in counts.most_common())


def sections(pooled: Iterable[tuple[Settings, list[Run]]], scoring: Scoring) -> list[Section]:
    """Rank and label the groups in a section for each env."""
    by_env = defaultdict(list)
    for settings, runs in pooled:
        group = Group(runs, settings)
        by_env[group.env].append(group)
    for groups in by_env.values():
        groups.sort(key=lambda group: (group.iqm is None, -scoring.sign * (group.iqm or 0)))
        for rank, (group, label) in enumerate(
            zip(groups, labels([g.settings for g in groups]), strict=True), 1
        ):
            group.label, group.rank = label, rank if group.finished else None
    return [
        Section(env, groups, _differing([group.settings for group in groups]), env)
        for env, groups in sorted(by_env.items())
    ]


def labels(everyones: Sequence[Settings], absent: str | None = "null") -> list[str]:
    """Label each by the settings that tell it from the others. `absent` is for a key it lacks."""
    by_algo = defaultdict(list)
    for settings in everyones:
        by_algo[settings.get("algo.name", "")].append(settings)
    # Two algorithms differ in nearly every key, which their names say well enough.
    causes = {CODE, ENVS}.intersection(_differing(everyones))
    keys = {algo: sorted({*_differing(alike), *causes}) for algo, alike in by_algo.items()}

    def label(settings: Settings, brief: bool) -> str:
        algo = settings.get("algo.name", "")
        values = {key: settings.get(key, absent) for key in keys[algo]}
        words = [f"{k}={_brief(v) if brief else v}" for k, v in values.items() if v is not None]
        return "  ".join([algo, *words] if len(by_algo) > 1 or not words else words)

    short = [label(settings, brief=True) for settings in everyones]
    return short if len(set(short)) == len(short) else [label(s, brief=False) for s in everyones]


def _differing(everyones: Sequence[Settings]) -> list[str]:
    keys = sorted({key for settings in everyones for key in settings})
    return [key for key in keys if len({settings.get(key) for settings in everyones}) > 1]


def _brief(text: str) -> str:
    try:
        return f"{float(text):.4g}" if "." in text else text
    except ValueError:
        return text
