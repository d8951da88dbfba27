"""Keep apart the runs that have one config, but were not trained for the same number of steps."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ..config.algorithms import CUSTOM
from ..config.spelling import defining, spelt
from .run import ReportedRun, listed

_TOTAL = "total_timesteps"
_FAILED_EXTENSION = re.compile(r"Training on to ([\d,]+) steps failed")  # as run.json's error says


def correct_totals(runs: Sequence[ReportedRun], notices: list[str]) -> None:
    """Give each finished run the total that it finished. Its config may ask for more by now."""
    behind = []
    for run in runs:
        reached = run.record.get(_TOTAL)
        if run.status != "finished" or not reached or _TOTAL not in run.settings:
            continue
        if max(reached, run.record.get("timesteps") or 0) < float(run.settings[_TOTAL]):
            run.settings[_TOTAL] = reached
            behind.append(run)
    if behind:
        notices.append(
            f"Not trained on to their new {_TOTAL}, and so grouped by the one that they finished: "
            f"{listed(behind)}."
        )


def failed_extensions(runs: Sequence[ReportedRun]) -> list[ReportedRun]:
    """Return a failed run for each that failed to train on as others did, and stayed finished."""
    attempts = []
    for run in runs:
        found = _FAILED_EXTENSION.match(str(run.record.get("error")))
        if found is None or run.status != "finished":
            continue
        settings = run.settings | {_TOTAL: int(found[1].replace(",", ""))}
        wanted = defining(settings)
        same_total = (o for o in runs if spelt(_TOTAL, o.settings.get(_TOTAL)) == wanted[_TOTAL])
        if any(defining(other.settings) == wanted for other in same_total):
            attempts.append(replace(run, status="failed", settings=settings, score=None))
    return attempts


def by_length(runs: Sequence[ReportedRun]) -> dict[int | None, list[ReportedRun]]:
    """Split runs of one config by their timesteps. None has the longest, and the unfinished."""
    lengths = {run: _length(run) for run in runs}
    longest = max((length for length in lengths.values() if length is not None), default=None)
    parts = defaultdict(list)
    for run, length in lengths.items():
        parts[None if length == longest else length].append(run)
    return parts


def _length(run: ReportedRun) -> int | None:
    trained = run.record.get("timesteps")
    if run.outcome not in ("finished", "unscored") or not isinstance(trained, int):
        return None
    if _TOTAL in run.settings and _ends_with_an_episode(run):
        return min(trained, int(float(run.settings[_TOTAL])))
    return trained


def _ends_with_an_episode(run: ReportedRun) -> bool:
    """Such runs pass their total by as many steps as their last episodes happen to take.

    A custom algorithm's may.
    """
    by_episode = "episode" in str(run.settings.get("algo.train_freq")).lower()
    return by_episode or run.settings.get("algo.name") in ("ars", CUSTOM)
