"""A run's folder, and the record of how the run went."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from app.errors import RequestError, Stopped, describe
from app.runs.atomic import atomic_file
from app.runs.record import RunRecord, now

RECORD = "run.json"


def check_unused(path: Path) -> None:
    """Refuse a folder that holds a run, unless that run failed before it trained."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        record = json.loads((path / RECORD).read_bytes())
        if record["status"] == "running" or record["timesteps"] > 0:
            raise RequestError(
                f"{path} holds a run already, and training never overwrites one. "
                "Choose another folder with hydra.run.dir."
            )
    try:
        path.mkdir(parents=True, exist_ok=True)
        if not os.access(path, os.W_OK):
            raise PermissionError(13, "Permission denied")
    except OSError as error:
        raise RequestError(
            f"Cannot write to {path}: {error.strerror}. Choose another folder with hydra.run.dir."
        ) from None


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
