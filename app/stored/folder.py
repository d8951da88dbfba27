"""A run's folder, and run.json in it, which records the run's status and progress."""

import contextlib
import importlib.metadata
import json
import os
import platform
import secrets
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, Literal

from ..errors import RequestError, Stopped, describe, explaining_storage
from ..metric_names import EVAL_RETURN
from .atomic import atomic_files
from .checkpoints import Checkpoints, unreadable
from .code_version import CodeVersion, code_history
from .followed import Followed
from .origin import ORIGIN, PARENT_CHECKPOINT, PARENT_METRICS, read_origin

FORMAT = 2

_PACKAGES = (
    "berth-rl",
    "stable-baselines3",
    "torch",
    "gymnasium",
    "numpy",
    "hydra-core",
    "llvmlite",
)
RECORD = "run.json"
# Space that is held back, so that run.json can still say that the disk is full.
_RESERVE = ".reserve"
# What a run writes without looking. It only adds to its logs.
_WRITTEN = (
    *(RECORD, "config.json", "plan.json", "metrics.jsonl", "wandb.json", "evaluations.json"),
    *("vecnormalize.pkl", "best/model.zip", "best/vecnormalize.pkl", "policies/[0-9]*/*"),
    *("videos/[0-9]*.mp4", "checkpoints/config.json", ".hydra/config.yaml", "init_from.zip"),
    *(ORIGIN, PARENT_CHECKPOINT, PARENT_METRICS),
)
_KEPT_ON_RESUME = (
    *("id", "started", "command", "working_dir", "stays", "exact", "timesteps", "saved_timesteps"),
    *("train_return", "eval_return", "best_return", "eval_score", "best_score"),
)


def now() -> str:
    """Return the time in UTC, in ISO format."""
    return datetime.now(timezone.utc).isoformat(timespec="milliseconds")


def versions() -> dict[str, str]:
    """Return the versions of Python and of the packages that a run's results depend on."""
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


@dataclass(frozen=True)
class RunRecord:
    """The contents of run.json."""

    format: int = FORMAT
    id: str = field(default_factory=lambda: secrets.token_hex(6))  # also the W&B run's id
    status: Literal["queued", "running", "finished", "failed", "stopped"] = "running"
    timesteps: int = 0
    total_timesteps: int = 0
    earlier_totals: list[int] = field(default_factory=list)  # with which it has trained before
    saved_timesteps: int = 0  # those of model.zip and the last checkpoint
    exact: bool | None = True  # whether every resume was bit-exact; None if that is not known
    error: str | None = None
    train_return: float | None = None  # the mean of recent training episodes
    eval_return: float | None = None  # the latest evaluation's mean
    best_return: float | None = None  # that of the policy in best/
    metric: str = EVAL_RETURN  # `eval.metric`, whose values the next two are
    eval_score: float | None = None
    best_score: float | None = None
    started: str = field(default_factory=now)
    ended: str | None = None
    command: list[str] = field(default_factory=lambda: ["berth", *sys.argv[1:]])
    working_dir: str = field(default_factory=os.getcwd)
    # For each process that has trained it: `host`, `gpus`, `from` and `until`.
    stays: list[dict[str, Any]] = field(default_factory=list)
    host: str = field(default_factory=platform.node)
    versions: dict[str, str] = field(default_factory=versions)
    finished_with: int | None = None  # the total that it had finished, while it waits to go on
    code_hash: str | None = None  # of the user's files that it has used, as it last trained
    git_commit: str | None = None
    git_dirty: bool | None = None
    snapshot: str | None = None
    code_files: dict[str, str] | None = None
    code_history: list[dict[str, Any]] = field(default_factory=list)  # each `CodeVersion` in turn
    conditions: dict[str, Any] | None = None  # what the last bits of its results depend on
    build_threads: int | None = None  # those with which its first weights were drawn
    parent: dict[str, Any] | None = None  # the run that it is a fork of
    rerun_of: dict[str, Any] | None = None


def read_record(path: Path, *, strict: bool = False) -> dict[str, Any]:
    """Return the contents of the folder's run.json, or an empty dict if there is none to read.

    With `strict`, an I/O error is raised: a writer must not take one for an empty folder.
    """
    try:
        record = json.loads((path / RECORD).read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    except OSError as error:
        if strict:
            raise unreadable(path / RECORD, error) from None
        return {}
    return record if isinstance(record, dict) else {}


@contextlib.contextmanager
def queued(path: Path, total_timesteps: int, code: CodeVersion) -> Iterator[None]:
    """Mark a run as waiting for its GPU during the block. A finished one is then so no longer."""
    known = asdict(code) | read_origin(path).for_record()
    folder = RunFolder(path, RunRecord(total_timesteps=total_timesteps, **known))
    record = read_record(path, strict=True) or asdict(folder.record)
    waiting = record | {"status": "queued", "total_timesteps": total_timesteps}
    waiting["earlier_totals"] = _other_totals(record, total_timesteps)
    if record["status"] == "finished":
        waiting["finished_with"] = record["total_timesteps"]
    folder.write_json(RECORD, waiting)
    try:
        yield
    except BaseException as error:
        cause = None if isinstance(error, Stopped) else describe(error)
        ending = {"status": "failed" if cause else "stopped", "error": cause, "ended": now()}
        with contextlib.suppress(OSError):
            folder.write_json(RECORD, waiting | ending)
        raise


def holds_run(path: Path) -> bool:
    """Return whether the folder holds a run. One that ended before it trained does not count."""
    saved = (path / "model.zip").exists() or any(path.glob("checkpoints/*.zip"))
    return saved or bool(read_record(path).get("timesteps"))


def check_unused(path: Path) -> None:
    """Refuse to start a new run in a folder that already holds one."""
    if holds_run(path):
        raise RequestError(
            f"{path} holds a run already, and training never overwrites one. "
            "Continue it with `berth resume`, or choose another folder with hydra.run.dir."
        )
    if (path / "checkpoints/config.json").exists() or "total_timesteps" in read_record(path):
        with contextlib.suppress(RequestError):
            if Checkpoints(path).read_config():  # an attempt that never trained has left them
                return
    present = (file for pattern in _WRITTEN for file in path.glob(pattern))
    if file := next(present, None):
        raise RequestError(
            f"A run would replace {file}, which Berth did not write. Move it away, or "
            "choose another folder with hydra.run.dir."
        )


def record_death(path: Path, status: str, cause: str) -> None:
    """Write the final status of a run whose process ended before it could do so itself."""
    record = read_record(path)
    if record.get("status") == "running":
        with contextlib.suppress(OSError):
            RunFolder(path, RunRecord(**record)).update(
                status=status, error=cause or None, ended=now()
            )


def latest_returns(record: Mapping[str, Any]) -> list[float]:
    """List the returns that a run can be scored by: its evaluation's first, then training's."""
    returns = (record.get("eval_return"), record.get("train_return"))
    return [value for value in returns if isinstance(value, int | float)]


def last_score(record: Mapping[str, Any]) -> float | None:
    """Return the value of `eval.metric` at a run's latest evaluation."""
    is_return = record.get("metric", EVAL_RETURN) == EVAL_RETURN
    return record.get("eval_return" if is_return else "eval_score")


def progress_cells(record: Mapping[str, Any]) -> tuple[str, str]:
    """Format a run's progress and its latest return, as two cells of a table."""
    done, total = record.get("timesteps"), record.get("total_timesteps")
    score = next((f"{score:.6g}" for score in latest_returns(record)), "")
    if record.get("metric", EVAL_RETURN) != EVAL_RETURN and record.get("eval_score") is not None:
        score += f" ({record['metric']} {record['eval_score']:.6g})"
    if isinstance(done, int) and isinstance(total, int) and total > 0:
        return f"{min(done / total, 1):.0%} of {total:,}", score
    return "", score


class RunFolder:
    """Writes a running run's files, and keeps its run.json up to date."""

    def __init__(self, path: Path, record: RunRecord) -> None:
        self._started_in, self._folder = path.absolute(), Followed(path)
        self.record = record
        self._code: Callable[[], list[CodeVersion]] | None = None
        self._writing = threading.RLock()
        self._stay: dict[str, Any] = {}
        self._finished: dict[str, Any] = {}  # the earlier record, if it had finished

    @classmethod
    def open(
        cls, path: Path, total_timesteps: int, code: Callable[[], list[CodeVersion]]
    ) -> "RunFolder":
        """Start a new record, keeping the history of the earlier one if the run has trained.

        `code` lists the versions of the user's code that have trained it so far.
        """
        earlier = read_record(path, strict=True)
        if total := earlier.get("finished_with"):
            earlier |= {"status": "finished", "total_timesteps": total}
        trained = earlier.get("timesteps") or earlier.get("saved_timesteps")
        kept = {key: earlier[key] for key in _KEPT_ON_RESUME if trained and key in earlier}
        kept["earlier_totals"] = _other_totals(earlier, total_timesteps)
        kept |= _fields(code()) | read_origin(path).for_record()
        folder = cls(path, RunRecord(total_timesteps=total_timesteps, **kept))
        folder._code = code
        folder._finished = earlier if earlier.get("status") == "finished" else {}
        return folder

    @property
    def path(self) -> Path:
        """Where the folder is now. It may be renamed while the run goes on."""
        return self._folder.path

    @property
    def has_moved(self) -> bool:
        """Whether the folder is no longer where the run started."""
        return self.path != self._started_in

    @property
    def extends_finished_run(self) -> bool:
        """Whether a finished run is being trained further, and its model is still the one saved."""
        return self._finished.get("saved_timesteps") == self.record.saved_timesteps

    def update(self, **changes: Any) -> None:
        """Change fields of the record, and write run.json."""
        with self._writing:
            self.record = replace(self.record, **changes)
            self._stay["until"] = now()
            self.write_json(RECORD, asdict(self.record))

    def note_code(self, **changes: Any) -> None:
        """Do as `update` does, and also record which of the user's files are in use by now."""
        self.update(**(_fields(self._code()) if self._code else {}) | changes)

    def write_json(self, name: str, document: object) -> None:
        """Write a JSON file into the folder, atomically."""
        self.write_files({name: json.dumps(document, indent=2).encode() + b"\n"})

    def write_files(self, contents: Mapping[str, bytes], subfolder: str = "") -> None:
        """Write several files, given by name. None is replaced until all are on the disk."""
        folder = self.path / subfolder
        folder.mkdir(parents=True, exist_ok=True)
        with atomic_files(*(folder / name for name in contents)) as files:
            for file, content in zip(files, contents.values(), strict=True):
                file.write(content)

    @contextlib.contextmanager
    def running(self, gpus: Sequence[str] = ()) -> Iterator[None]:
        """Mark the run as running on `gpus` during the block, and then record how it ended."""
        self._stay = {"host": self.record.host, "gpus": list(gpus), "from": now()}
        self.update(status="running", stays=[*self.record.stays, self._stay])
        try:
            with explaining_storage():
                (self.path / _RESERVE).write_bytes(bytes(2**16))
                yield
        except Stopped:
            self._end(status="stopped", timesteps=self.record.saved_timesteps)
            raise
        except BaseException as error:
            with contextlib.suppress(OSError):
                self._fail(describe(error))
            raise
        self._end(status="finished")

    def abandon(self, cause: str | None = None) -> None:
        """Mark the run as stopped at its last save, or as failed. A thread calls it before exit."""
        self._writing.acquire(timeout=1)  # and never released
        if cause:
            self._fail(cause)
        else:
            self._end(status="stopped", timesteps=self.record.saved_timesteps)

    def _fail(self, cause: str) -> None:
        """Record a failure. A finished run stays finished if its extension has saved nothing."""
        if not self.extends_finished_run:
            self._end(status="failed", error=cause)
            return
        cause = f"Training on to {self.record.total_timesteps:,} steps failed: {cause}"
        scores = ("train_return", "eval_return", "eval_score")
        result = ("timesteps", "total_timesteps", "earlier_totals", *scores, "exact")
        kept = {key: self._finished[key] for key in result if key in self._finished}
        kept |= _fields(code_history(self._finished))
        self._end(status="finished", error=cause, **kept)

    def _end(self, **changes: Any) -> None:
        (self.path / _RESERVE).unlink(missing_ok=True)
        self.note_code(ended=now(), **changes)


class UnwrittenFolder(RunFolder):
    """The folder as any rank but 0 has it."""

    def write_files(self, contents: Mapping[str, bytes], subfolder: str = "") -> None:
        """Write nothing."""


def _other_totals(record: Mapping[str, Any], total_timesteps: int) -> list[int]:
    """List the other totals that a run's saved steps were trained under."""
    if not record.get("saved_timesteps"):
        return []
    totals = {*record.get("earlier_totals", ()), record["total_timesteps"]}
    return sorted(totals - {total_timesteps})


def _fields(history: Sequence[CodeVersion]) -> dict[str, Any]:
    """Return the fields of a record that say which code has trained it."""
    return asdict(history[-1]) | {"code_history": list(map(asdict, history))}
