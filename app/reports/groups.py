"""Group runs that differ only in their seed, and rank the groups of each env."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from ..config.fields import Mark, is_under
from ..config.schema import Config
from .reading import Run
from .statistics import interquartile_mean, interval, mean


@dataclass
class Group:
    """Runs that differ only in their seed, with statistics of the finished ones' scores."""

    runs: list[Run]
    settings: dict[str, str]
    label: str = ""
    rank: int | None = None  # None until a run has finished

    def __post_init__(self) -> None:
        self.finished = [r for r in self.runs if r.status == "finished" and r.score is not None]
        scores = [run.score for run in self.finished if run.score is not None]
        self.mean = float(mean(scores)) if scores else None
        self.iqm = float(interquartile_mean(scores)) if scores else None
        self.mean_interval = interval(scores, mean)
        self.iqm_interval = interval(scores, interquartile_mean)

    @property
    def tally(self) -> str:
        """How many of its runs have each status."""
        return tally(self.runs)


@dataclass(frozen=True)
class Section:
    """The ranked groups of one env. Returns from different envs cannot be compared."""

    env: str
    groups: list[Group]  # the best first
    differing: list[str]


def tally(runs: Iterable[Run]) -> str:
    """Count the runs by status, as in "3 finished, 1 failed"."""
    counts = Counter(run.status for run in runs)
    return ", ".join(f"{count:,} {status}" for status, count in counts.most_common())


def sections(runs: Iterable[Run]) -> list[Section]:
    """Group the runs by their settings, and rank the groups in a section for each env."""
    by_env: dict[str, dict[frozenset[tuple[str, str]], list[Run]]] = {}
    incidental = Config.keys_with(Mark.INCIDENTAL)
    for run in runs:
        kept = {k: _exact(v) for k, v in run.settings.items() if not is_under(k, incidental)}
        groups = by_env.setdefault(kept.get("env.id", "unknown env"), {})
        groups.setdefault(frozenset(kept.items()), []).append(run)
    return [
        _section(env, [Group(same, dict(sorted(key))) for key, same in by_env[env].items()])
        for env in sorted(by_env)
    ]


def _section(env: str, groups: list[Group]) -> Section:
    groups.sort(key=lambda group: (group.iqm is None, -(group.iqm or 0)))
    by_algo = defaultdict(list)
    for group in groups:
        by_algo[group.settings.get("algo.name", "")].append(group)
    # Two algorithms differ in nearly every key, which their names say well enough.
    for algo, alike in by_algo.items():
        keys = _differing(alike)
        for group in alike:
            words = [f"{key}={_brief(group.settings.get(key, 'null'))}" for key in keys]
            group.label = "  ".join([algo, *words] if len(by_algo) > 1 or not keys else words)
    for rank, group in enumerate(groups, 1):
        group.rank = rank if group.finished else None
    return Section(env, groups, _differing(groups))


def _differing(groups: list[Group]) -> list[str]:
    keys = sorted({key for group in groups for key in group.settings})
    return [key for key in keys if len({group.settings.get(key) for group in groups}) > 1]


def _exact(value: object) -> str:
    """Spell a setting so that 1e5, 100000 and "100000" come out the same."""
    try:
        return repr(float(str(value))).removesuffix(".0")
    except ValueError:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _brief(text: str) -> str:
    try:
        return f"{float(text):.4g}" if "." in text else text
    except ValueError:
        return text
