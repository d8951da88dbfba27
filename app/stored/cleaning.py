"""Free the disk space that the checkpoints of finished runs take."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..errors import BerthError, describe
from .checkpoints import Checkpoints
from .lock import in_use, locked
from .run_status import find_runs_and_sweeps, model_timesteps, run_status


@dataclass(frozen=True)
class Cleaning:
    """What became of one run's checkpoints."""

    folder: Path
    size: int  # in bytes
    kept_because: str | None = None
    failed: bool = False


def clean(top: Path, *, dry_run: bool) -> Iterator[Cleaning]:
    """Remove the checkpoints of each finished run under `top`, and yield each run that has any."""
    runs, sweeps = find_runs_and_sweeps(top)
    for entry in (*runs, *(job for sweep in sweeps for job in sweep["jobs"])):
        folder, size = Path(entry["folder"]), 0
        checkpoints = Checkpoints(folder)
        try:
            with contextlib.suppress(FileNotFoundError):  # a live run has just replaced one
                size = sum(path.stat().st_size for path in checkpoints.removable())
            if entry["status"] != "finished" or in_use(folder):
                reason: str | None = "in use" if entry["status"] == "finished" else entry["status"]
            elif not size:
                continue
            else:
                with contextlib.nullcontext() if dry_run else locked(folder):
                    if (reason := _why_needed(folder)) is None and not dry_run:
                        checkpoints.clean()
        except (OSError, BerthError) as error:
            yield Cleaning(folder, size, describe(error), failed=True)
            continue
        if size:
            yield Cleaning(folder, size, reason)


def _why_needed(folder: Path) -> str | None:
    status, config = run_status(folder), Checkpoints(folder).read_config() or {}
    if not status.has_reached(int(float(config.get("total_timesteps", 0)))):
        return "asked to train further"
    if model_timesteps(folder) < max(1, status.record.get("saved_timesteps") or 0):
        return "its model.zip is missing or damaged"
    return None
