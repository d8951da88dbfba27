"""Find the runs and sweeps under a folder, and how each stands."""

import os
from pathlib import Path
from typing import Any

from app.runs.folder import RECORD
from app.runs.journal import JOURNAL, read_jobs
from app.runs.lock import in_use
from app.runs.standing import Standing, standing

_SHOWN = ("timesteps", "total_timesteps", "train_return", "eval_return")
# A sweep with no launcher stands as the first of these that any of its jobs does.
_OVERALL = {
    "running": "running",
    "dead": "dead",
    "queued": "dead",
    "failed": "failed",
    "stopped": "stopped",
    "cancelled": "stopped",
    "finished": "finished",
    "pruned": "finished",
}


def survey(
    top: Path, *, configs: bool = False
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The single runs and the sweeps."""
    runs, sweeps = [], []
    for name, subfolders, files in os.walk(top):
        subfolders.sort()
        if JOURNAL in files:
            sweeps.append(_sweep(Path(name), configs))
        elif RECORD in files:
            runs.append(_run(standing(Path(name))))
        else:
            continue
        subfolders.clear()
    return runs, sweeps


def _run(state: Standing) -> dict[str, Any]:
    shown = {key: state.record.get(key) for key in _SHOWN}
    return {"folder": str(state.folder), "status": state.status, **shown, "error": state.error}


def _sweep(folder: Path, configs: bool) -> dict[str, Any]:
    alive = in_use(folder)
    facts = ("job", "overrides", "gpus", *(["config"] if configs else []))
    jobs = [
        _run(standing(folder / job.get("folder", ""), job, alive)) | {k: job.get(k) for k in facts}
        for job in read_jobs(folder)
    ]
    states = {job["status"] for job in jobs}
    overall = next((_OVERALL[state] for state in _OVERALL if state in states), "dead")
    return {"folder": str(folder), "status": "running" if alive else overall, "jobs": jobs}
