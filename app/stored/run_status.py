"""Work out a run's status, in the one way that `resume`, `status`, `report` and sweeps share."""

import contextlib
import json
import os
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import RequestError
from ..metric_names import CAPPED, EVAL_RETURN
from .checkpoints import Checkpoints, unreadable
from .folder import RECORD, read_record
from .journal import JOURNAL, find_job, read_jobs
from .lock import in_use
from .metrics import last_evaluation
from .origin import read_origin

STATUSES = (
    *("queued", "running", "finished", "failed", "stopped"),
    *("dead", "cancelled", "pruned", "unreadable"),
)
_SHOWN = ("timesteps", "total_timesteps", "train_return", "eval_return", "eval_score")
# The status of a sweep whose launcher has gone, by the first of these that any of its jobs has.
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


@dataclass(frozen=True)
class RunStatus:
    """A run's status and error, with the contents of its run.json as `record`."""

    folder: Path
    # "queued", "running", "finished", "failed", "stopped"; "dead" if it says that it is under way
    # and has no writer; "unreadable"; or for a sweep's job, "cancelled" or "pruned".
    status: str
    error: str | None
    record: dict[str, Any]

    def has_reached(self, total_timesteps: int) -> bool:
        """Return whether the run has finished that many steps, or a callback ended them early."""
        reached = (self.record.get(key) or 0 for key in ("timesteps", "total_timesteps"))
        return self.record.get("status") == "finished" and total_timesteps <= max(reached)

    def check_total(self, total_timesteps: int, rounded: int) -> None:
        """Refuse to lower `total_timesteps` below what has been trained and saved."""
        trained = max(self.record.get("saved_timesteps") or 0, model_timesteps(self.folder))
        if rounded < trained and total_timesteps < self.record.get("total_timesteps", 0):
            raise RequestError(
                f"total_timesteps can only grow from what has been trained, and {self.folder} has "
                f"{trained:,} steps. Give at least that."
            )

    def check_resumable(self) -> None:
        """Refuse a resume that would start from further back than the run's saved model."""
        saved, files = self.record.get("saved_timesteps"), Checkpoints(self.folder).files()
        further = f"To train that model further, start a run with init_from={self.folder}/model.zip"
        if saved and not files and Checkpoints(self.folder).cleaned:
            raise RequestError(
                f"{self.folder} has been cleaned: `berth clean` removed its checkpoints, so it "
                f"cannot be resumed. {further}."
            )
        forks = read_origin(self.folder).forks
        if forks and not files and (saved or 0) <= forks[-1].timesteps:
            return  # it goes on from its parent's checkpoint
        if saved and not files:
            raise RequestError(
                f"{self.folder} has no checkpoint, and starting again would overwrite its model. "
                f"{further}. To start again, move model.zip and run.json away."
            )
        if saved and int(files[0].stem) < saved == model_timesteps(self.folder):
            raise RequestError(
                f"The last checkpoint of {self.folder} is at {int(files[0].stem):,} steps, and its "
                f"model at {saved:,}, so a resume would undo training. {further}. To go on from "
                "the checkpoint all the same, move model.zip away."
            )


def run_status(
    folder: Path, job: Mapping[str, Any] | None = None, sweep_alive: bool = False
) -> RunStatus:
    """Return the status of the run in `folder`. For a sweep's run, `job` is its journal entry."""
    alive = in_use(folder)  # first, or a run that ends in between would look dead
    record = read_record(folder)
    status, error = record.get("status", "unreadable"), record.get("error")
    if status in ("queued", "running") and not alive:
        status = "dead"
    if job is not None and not _record_outranks_journal(status, record, job, sweep_alive):
        status, error = job.get("status"), job.get("error")
        if status == "running" and not sweep_alive:
            status = "dead"
    return RunStatus(folder, str(status), error, record)


def status_in_sweep(folder: Path) -> RunStatus:
    """Like `run_status`, but it looks for the sweep that the absolute folder may be a job of."""
    if found := find_job(folder):
        return run_status(folder, found[1], in_use(found[0]))
    return run_status(folder)


def overall_status(folder: Path) -> str:
    """Return the status of the run, the job or the sweep in an absolute folder."""
    if (folder / JOURNAL).exists():
        return str(_sweep(folder, details=False)["status"])
    return status_in_sweep(folder).status


def is_under_way(folder: Path) -> bool:
    """Say whether a run, a job or a sweep is running or waiting."""
    if in_use(folder):
        return True
    found = find_job(folder)
    return bool(found and found[1].get("status") in ("queued", "running") and in_use(found[0]))


def is_recorded(folder: Path) -> bool:
    """Say whether a folder is itself a run's or a sweep's."""
    return any(os.path.exists(folder / name) for name in (RECORD, JOURNAL))


def check_run_or_sweep(folder: Path) -> None:
    """Refuse an absolute folder that is no run's, job's or sweep's."""
    if not (is_recorded(folder) or in_use(folder) or find_job(folder)):
        raise RequestError(
            f"{folder} holds no run, job or sweep. `berth ls` lists those under a folder."
        )


def model_timesteps(folder: Path) -> int:
    """Return the timesteps of the folder's model.zip, or 0 if there is none to read."""
    try:
        with zipfile.ZipFile(folder / "model.zip") as archive:
            return int(json.loads(archive.read("data"))["num_timesteps"])
    except (FileNotFoundError, zipfile.BadZipFile, KeyError, ValueError):
        return 0
    except OSError as error:
        raise unreadable(folder / "model.zip", error) from None


def _record_outranks_journal(
    status: str, record: Mapping[str, Any], job: Mapping[str, Any], sweep_alive: bool
) -> bool:
    """Return whether to believe run.json: the run may have been resumed outside its sweep."""
    if not record or (sweep_alive and job.get("status") in ("queued", "running")):
        return False
    began = record["stays"][-1].get("from", "") if record.get("stays") else ""
    since = began > job.get("time", "") or job.get("status") == "finished"
    if status == "finished" and not since and job.get("status") != "failed":
        return not _asks_for_more(job, record)
    return since or status in ("queued", "running", "finished")


def _asks_for_more(job: Mapping[str, Any], record: Mapping[str, Any]) -> bool:
    """Say whether a sweep has queued a finished run to train further."""
    total = float((job.get("config") or {}).get("total_timesteps", 0))
    return bool(total > max(record.get("timesteps") or 0, record.get("total_timesteps") or 0))


def find_runs_and_sweeps(
    top: Path, *, details: bool = False
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Return the single runs and the sweeps under `top`, as `berth status --json` lists them.

    With `details`, each run also has its whole `record`, and each job of a sweep its `config`.
    """
    runs, sweeps = [], []
    for name, subfolders, files in os.walk(top):
        subfolders.sort()
        if JOURNAL in files and os.access(Path(name, JOURNAL), os.R_OK):
            sweeps.append(_sweep(Path(name), details))
        elif RECORD in files:
            runs.append(_run(run_status(Path(name)), details))
        else:
            continue
        subfolders.clear()
    if not sweeps and [run["folder"] for run in runs] in ([], [str(top)]):
        runs = _as_job(top, details) or runs
    return runs, sweeps


def started(entry: Mapping[str, Any]) -> str:
    """Return when a run that was found with `details` was started, or queued."""
    return str(entry["record"].get("started") or entry.get("time") or "")


def _as_job(folder: Path, details: bool) -> list[dict[str, Any]]:
    """List the job that a folder is. Only its sweep knows if it was pruned, or failed to start."""
    found = find_job(folder.absolute())
    if found is None:
        return []
    sweep, job = found
    entry = _run(run_status(folder, job, in_use(sweep)), details)
    if details:
        entry |= {key: job.get(key) for key in ("overrides", "config", "time")}
    return [entry]


def _run(state: RunStatus, details: bool) -> dict[str, Any]:
    shown = {key: state.record.get(key) for key in _SHOWN}
    shown["metric"] = state.record.get("metric", EVAL_RETURN)
    shown["capped_episodes"] = None
    if shown["eval_return"] is not None:
        evaluation = last_evaluation(state.folder)
        if _trained_past(state, evaluation.get("timesteps")):
            shown["eval_return"] = shown["eval_score"] = None
        else:
            shown["capped_episodes"] = evaluation.get(CAPPED)
    shown |= {"record": state.record} if details else {}
    return {"folder": str(state.folder), "status": state.status, **shown, "error": state.error}


def _trained_past(state: RunStatus, evaluated_at: float | None) -> bool:
    """Say whether a resume with `eval.every=0` has left the run's last evaluation behind."""
    if evaluated_at is None or evaluated_at >= (state.record.get("timesteps") or 0):
        return False
    with contextlib.suppress(RequestError, KeyError, TypeError, ValueError):
        config = Checkpoints(state.folder).read_config() or {}
        return float(config["eval"]["every"]) == 0
    return False


def _sweep(folder: Path, details: bool) -> dict[str, Any]:
    alive = in_use(folder)
    facts = ("job", "overrides", "gpus", *(["config", "time"] if details else []))
    jobs = [
        _run(run_status(folder / job.get("folder", ""), job, alive), details)
        | {k: job.get(k) for k in facts}
        for job in read_jobs(folder)
    ]
    states = {job["status"] for job in jobs}
    overall = next((_OVERALL[state] for state in _OVERALL if state in states), "dead")
    return {"folder": str(folder), "status": "running" if alive else overall, "jobs": jobs}
