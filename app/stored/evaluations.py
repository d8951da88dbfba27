"""evaluations.json: what `berth evaluate` has scored a run's policies at, kept beside its model."""

import json
import zipfile
import zlib
from dataclasses import asdict, dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

from .atomic import atomic_files

FORMAT = 1
_FILE = "evaluations.json"


@dataclass(frozen=True)
class Evaluation:
    """One policy's score on one set of episodes."""

    model: str  # "last" or "best"
    checksum: int | None  # of that model's file, which a resume replaces
    seed: int
    unseen: bool  # whether its episodes are others than those that chose best/
    changes: dict[str, Any]  # the overrides that changed the env or the episodes
    metrics: dict[str, float]
    returns: list[float]
    time: str
    code_hash: str | None = None  # of the user's code that it was played with

    @property
    def conditions(self) -> str:
        """What must be the same for two runs' evaluations to be compared."""
        changes = (f"{key}={value!r}" for key, value in sorted(self.changes.items()))
        return " ".join([f"model={self.model}", *changes])


def model_checksum(run: Path, model: str) -> int | None:
    """Return a checksum of the run's "last" or "best" model, or None if it has none."""
    try:
        with zipfile.ZipFile(run / ("best" if model == "best" else "") / "model.zip") as archive:
            return zlib.crc32(str([member.CRC for member in archive.infolist()]).encode())
    except (OSError, zipfile.BadZipFile):
        return None


def read_evaluations(run: Path) -> list[Evaluation]:
    """List the kept evaluations of the models that the run has now, the latest last."""
    try:
        stored = json.loads((run / _FILE).read_bytes())
        kept = [Evaluation(**each) for each in stored["evaluations"] if stored["format"] == FORMAT]
    except (OSError, ValueError, KeyError, TypeError):
        return []
    return [each for each in kept if each.checksum == model_checksum(run, each.model)]


def keep_evaluation(run: Path, new: Evaluation) -> None:
    """Add an evaluation, in place of an earlier one of the same episodes and code."""
    key = attrgetter("conditions", "seed", "code_hash")
    others = (each for each in read_evaluations(run) if key(each) != key(new))
    document = {"format": FORMAT, "evaluations": [*map(asdict, others), asdict(new)]}
    with atomic_files(run / _FILE) as [file]:
        file.write(json.dumps(document, indent=2).encode())
