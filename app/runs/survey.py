"""Find the runs and sweeps under a folder, and how each stands."""

import os
from pathlib import Path
from typing import Any

from app.runs.folder import RECORD, read_record
from app.runs.journal import JOURNAL, read_jobs
from app.runs.lock import in_use

_SHOWN = ("timesteps", "total_timesteps", "train_return", "eval_return", "error")
# A sweep with no launcher stands as the first of these that any of its jobs does.
_OVERALL = {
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
    """The single runs and the sweeps. One that says it is running, but has no writer, is dead."""
    runs, sweeps = [], []
    for name, subfolders, files in os.walk(top):
        subfolders.sort()
        if JOURNAL in files:
            sweeps.append(_sweep(Path(name), configs))
        elif RECORD in files:
            runs.append(_run(Path(name)))
        else:
            continue
        subfolders.clear()
    return runs, sweeps


def _run(folder: Path) -> dict[str, Any]:
    alive = in_use(folder)  # first, or a run that ends in between would look dead
    record = read_record(folder)
    status = record.get("status", "unreadable")
    if status == "running" and not alive:
        status = "dead"
    return {"folder": str(folder), "status": status, **{key: record.get(key) for key in _SHOWN}}


def _sweep(folder: Path, configs: bool) -> dict[str, Any]:
    alive = in_use(folder)
    jobs = []
    for job in read_jobs(folder):
        run = _run(folder / job.get("folder", ""))
        status = job.get("status")
        if status == "running" and not alive:
            status = "dead"
        if status != "running" and run["status"] in ("running", "finished"):
            status = run["status"]  # it has been continued by itself since
        error = None if status == "finished" else job.get("error")
        facts = {key: job.get(key) for key in ("job", "overrides", "gpus", *["config"] * configs)}
        jobs.append({**run, **facts, "status": status, "error": error})
    states = {job["status"] for job in jobs}
    overall = next((_OVERALL[state] for state in _OVERALL if state in states), "dead")
    return {"folder": str(folder), "status": "running" if alive else overall, "jobs": jobs}
