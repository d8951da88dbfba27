"""One run as a report sees it, and how it bears on its group."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..stored.metrics import CUT_NOTE
from .intervals import Floats
from .scoring import SECONDS


@dataclass(eq=False)
class ReportedRun:
    """A run's status, settings, score and learning curves."""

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
    diverged: bool = False  # whether its last return, or its score, is NaN or infinite
    rerun: bool = False  # whether it has no score, and another run of its seed takes its place
    capped_episodes: int = 0  # those of its score that were cut short
    best_is_capped: bool = False  # whether its record's `best_return` holds any
    capped_at: dict[int, int] = field(default_factory=dict)  # those of each timestep's evaluation

    @property
    def outcome(self) -> str:
        """Its status, or else "rerun", or for one that finished, "diverged" or "unscored"."""
        if self.rerun and self.status not in ("queued", "running"):
            return "rerun"
        if self.status == "finished" and self.diverged:
            return "diverged"
        if self.status == "finished" and self.score is None:
            return "unscored"
        return self.status

    @property
    def counts(self) -> bool:
        """Whether its score goes into the statistics."""
        return self.outcome == "finished"

    @property
    def failed(self) -> bool:
        """Whether it goes into the statistics as the worst score that there is."""
        return self.outcome in ("failed", "dead", "diverged")

    @property
    def lost(self) -> bool:
        """Whether it has ended without a score, which may well be for how badly it did."""
        return self.failed or self.outcome in ("pruned", "unscored")

    @property
    def seconds(self) -> float | None:
        """The wall time at the end of its curves, if it has any."""
        return max((float(curve[SECONDS, -1]) for curve in self.curves.values()), default=None)


def seeds_of(runs: Iterable[ReportedRun]) -> list[ReportedRun]:
    """Leave out the runs whose seeds others stand for."""
    return [run for run in runs if not run.rerun and run.status != "duplicate"]


def lost_share(runs: Iterable[ReportedRun]) -> float:
    """Return the share of the seeds that have ended without a score. It is ranked by first."""
    seeds = seeds_of(runs)
    return sum(run.lost for run in seeds) / max(1, len(seeds))


def note_on(runs: Iterable[ReportedRun]) -> str:
    """Say what these runs' statistics must not be shown without, as in "1 of 3 failed"."""
    seeds = seeds_of(runs)
    counts: Counter[str] = Counter()
    for run in seeds:
        if run.failed:
            counts["failed"] += 1
        elif run.lost:
            counts[run.outcome] += 1
        elif not run.counts:
            counts["unfinished"] += 1
    notes = [f"{count:,} of {len(seeds):,} {word}" for word, count in sorted(counts.items())]
    if any(run.capped_episodes for run in seeds if run.counts):
        notes.append(CUT_NOTE)
    return ", ".join(notes)


def tally(runs: Iterable[ReportedRun]) -> str:
    """Count the runs by outcome, as in "3 finished, 1 failed"."""
    counts = Counter(run.outcome for run in runs)
    return ", ".join(f"{count:,} {outcome}" for outcome, count in counts.most_common())


def listed(runs: Sequence[ReportedRun]) -> str:
    """Name a few runs, and count the rest."""
    more = f" and {len(runs) - 5:,} more" if len(runs) > 5 else ""
    return f"run{'s' if len(runs) > 1 else ''} {', '.join(run.name for run in runs[:5])}{more}"
