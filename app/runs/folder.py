"""A run's folder, and the record of how the run went."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from app.errors import RequestError, Stopped, describe
from app.runs.atomic import atomic_file
from app.runs.record import RunRecord, now

RECORD = "run.json"


def read_record(path: Path) -> dict[str, Any]:
    """What the folder's run.json says; nothing if there is none to read."""
    try:
        record = json.loads((path / RECORD).read_bytes())
    except (OSError, ValueError):
        return {}
    return record if isinstance(record, dict) else {}


def check_unused(path: Path) -> None:
    """Refuse a folder that holds a run, unless that run ended before it trained."""
    if read_record(path).get("timesteps") or (path / "model.zip").exists():
        raise RequestError(
            f"{path} holds a run already, and training never overwrites one. "
            "Choose another folder with hydra.run.dir."
        )


def record_death(path: Path, status: str, cause: str) -> None:
    """For a run whose process ended before it could say so itself."""
    record = read_record(path)
    if record.get("status") == "running":
        with contextlib.suppress(OSError):
            RunFolder(path, RunRecord(**record)).update(
                status=status, error=cause or None, ended=now()
            )


def progress_cells(record: Mapping[str, Any]) -> tuple[str, str]:
    """How far a run has got and its latest return, for a table."""
    done, total = record.get("timesteps"), record.get("total_timesteps")
    scores = (record.get("eval_return"), record.get("train_return"))
    score = next((f"{score:.6g}" for score in scores if isinstance(score, int | float)), "")
    if isinstance(done, int) and isinstance(total, int) and total > 0:
        return f"{min(done / total, 1):.0%} of {total:,}", score
    return "", score


class RunFolder:
    def __init__(self, path: Path, record: RunRecord) -> None:
        self.path, self.record = path, record

    def update(self, **changes: Any) -> None:
        self.record = replace(self.record, **changes)
        self.write_json(RECORD, asdict(self.record))

    def write_json(self, name: str, document: object) -> None:
        self.write_files({name: json.dumps(document, indent=2).encode() + b"\n"})

    def write_files(self, files: Mapping[str, bytes], subfolder: str = "") -> None:
        (self.path / subfolder).mkdir(exist_ok=True)
        for name, content in files.items():
            with atomic_file(self.path / subfolder / name) as file:
                file.write(content)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Record how the work inside ends."""
        self.update(status="running")
        try:
            yield
        except Stopped:
            self.update(status="stopped", ended=now())
            raise
        except BaseException as error:
            self.update(status="failed", error=describe(error), ended=now())
            raise
        self.update(status="finished", ended=now())
