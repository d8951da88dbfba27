"""What a rerun or a fork takes from a stored run."""

import contextlib
import zipfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..errors import RequestError, describe
from .checkpoints import Checkpoints, State, checkpoint_facts, kept_policies, kept_policy
from .code_version import code_history
from .folder import RunFolder, RunRecord, read_record
from .lock import locked
from .metrics import METRICS
from .origin import (
    PARENT_CHECKPOINT,
    PARENT_METRICS,
    WARM_START,
    Fork,
    Inheritance,
    Origin,
    write_origin,
)
from .private import link_or_copy


class Parent:
    """A run at one of its checkpoints."""

    def __init__(self, run: Path, model: str) -> None:
        """`model` is "last", or the checkpoint's timesteps."""
        self.run, self.record = run, read_record(run)
        self.checkpoint = _find_checkpoint(run, model)
        self.timesteps = int(self.checkpoint.stem)
        try:
            facts = checkpoint_facts(self.checkpoint)
        except (OSError, ValueError, KeyError, zipfile.BadZipFile) as error:
            raise RequestError(
                f"{self.checkpoint} cannot be read ({describe(error)}). Check your permissions, "
                "or choose another checkpoint with model=STEPS."
            ) from None
        self.started_at: int = facts.get("started_at", 0)  # the process that saved it
        files = {name: run / name for name in WARM_START if (run / name).exists()}
        rows = _contents(run / PARENT_METRICS) + _contents(run / METRICS)[: facts["metrics_size"]]
        self.files = Inheritance(files | {PARENT_CHECKPOINT: self.checkpoint}, rows)

    def code_history(self) -> list[State]:
        """List the versions of the user's code that have trained it."""
        return list(map(asdict, code_history(self.record)))


def fork_in_place(run: Path, checkpoint: Path, forks: list[Fork], values: State) -> None:
    """Have a run go on from another's checkpoint, with other values. It keeps its own metrics."""
    with locked(run):
        link_or_copy(checkpoint, run / PARENT_CHECKPOINT)
        for own in Checkpoints(run).files():
            own.unlink()
        rows = _contents(run / METRICS)
        write_origin(Origin(forks, metrics_size=rows.rfind(b"\n") + 1), run)
        Checkpoints(run).write_config(values)
        if record := read_record(run):
            steps = dict.fromkeys(("timesteps", "saved_timesteps"), forks[-1].timesteps)
            RunFolder(run, RunRecord(**record)).update(**steps)


def describe_original(run: Path, changes: list[str]) -> State:
    """Return the `rerun_of` of a rerun in which those keys have other values."""
    record = read_record(run)
    original = {"path": str(run), "id": record.get("id"), "changes": changes}
    original["doubts"] = list(_doubts(record))
    if set(changes) - {"seed"}:  # other networks may want other threads
        return original | {"conditions": None}
    return original | conditions_of(run, record)


def conditions_of(run: Path, record: State) -> State:
    """Return a run's `conditions` and `build_threads`. An older run has them in its checkpoints."""
    facts = record
    if not record.get("conditions"):
        with contextlib.suppress(OSError, ValueError, LookupError, zipfile.BadZipFile):
            facts = checkpoint_facts(Checkpoints(run).files()[0])
    conditions = facts.get("conditions") or record.get("versions")
    return {"conditions": conditions, "build_threads": facts.get("build_threads")}


def _doubts(record: dict[str, Any]) -> Iterator[str]:
    if record.get("exact", True) is not True:
        yield "it was resumed, and perhaps not exactly"
    if totals := record.get("earlier_totals"):
        yield f"it began with total_timesteps={totals[0]}, which any schedule depends on"
    if len(code_history(record)) > 1 and not record.get("parent"):
        yield "its code changed while it trained"


def _find_checkpoint(run: Path, model: str) -> Path:
    files = {int(path.stem): path for path in Checkpoints(run).files()}
    steps = max(files, default=None) if model == "last" else _whole(model)
    if steps in files:
        return files[steps]
    weights = run / "best" if model == "best" else run
    if steps in kept_policies(run):
        weights = run / kept_policy(steps)
    remedy = f"To take only the networks, start a new run with init_from={weights}."
    if not files:
        raise RequestError(f"{run} has no checkpoint to go on from. {remedy}")
    kept = ", ".join(map(str, sorted(files)))
    raise RequestError(
        f"model={model}: {run} has checkpoints only at {kept} steps (checkpoint.keep sets how "
        f"many). {remedy}"
    )


def _whole(text: str) -> int | None:
    with contextlib.suppress(ValueError, OverflowError):
        return int(float(text))
    return None


def _contents(path: Path) -> bytes:
    return path.read_bytes() if path.exists() else b""
