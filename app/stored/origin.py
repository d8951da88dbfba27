"""origin.json: which run a rerun repeats or a fork goes on from, and the files that it was given.

They are written when the run is submitted, so that it needs nothing more of the other folder.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from ..errors import RequestError, describe
from .atomic import atomic_files
from .private import copy_file, link_or_copy
from .sb3_file import WARM_START_COPY, WARM_START_NORMALIZER
from .typed_json import from_json, to_json

FORMAT = 1
ORIGIN = "origin.json"
PARENT_CHECKPOINT = "forked_from.zip"
PARENT_METRICS = "forked_from.jsonl"  # the rows that its ancestors logged up to the fork
WARM_START = (WARM_START_COPY, WARM_START_NORMALIZER)
INHERITED = (*WARM_START, PARENT_CHECKPOINT, PARENT_METRICS)

Values = dict[str, Any]


@dataclass(frozen=True)
class Fork:
    """One step in a run's descent."""

    path: str  # the parent's folder
    id: str | None
    timesteps: int
    seed: int  # the parent's
    was: Values  # the parent's values that were changed, by dotted key
    changes: Values  # the new ones

    @classmethod
    def of(
        cls,
        parent: Path,
        id_: str | None,
        timesteps: int,
        seed: int,
        differences: Mapping[str, tuple[Any, Any]],
    ) -> "Fork":
        """Describe a fork, from each changed key's old and new value."""
        was = {key: old for key, (old, _) in differences.items()}
        changes = {key: new for key, (_, new) in differences.items()}
        return cls(str(parent), id_, timesteps, seed, was, changes)


@dataclass(frozen=True)
class Origin:
    """Where a run comes from. The default is that of a run which was started from nothing."""

    forks: list[Fork] = field(default_factory=list)  # the last is the run's own
    code_history: list[Values] = field(default_factory=list)  # of its ancestors
    metrics_size: int = 0  # of the rows that its own folder had before the fork
    rerun_of: Values | None = None  # the original, what was changed, and what else may differ
    references: Values = field(default_factory=dict)  # the keys that were interpolations

    def varied(self, differences: Mapping[str, tuple[object, object]]) -> "Origin":
        """Return the origin of a run like this one, but for these keys' old and new values."""
        origin = replace(self, metrics_size=0)
        if self.rerun_of:
            changes = sorted({*self.rerun_of["changes"], *differences})
            origin = replace(origin, rerun_of=self.rerun_of | {"changes": changes})
        if not self.forks:
            return origin
        *earlier, own = self.forks
        was = {key: old for key, (old, _) in differences.items()} | own.was
        now = own.changes | {key: new for key, (_, new) in differences.items()}
        now = {key: value for key, value in now.items() if value != was[key]}
        own = replace(own, was={key: was[key] for key in now}, changes=now)
        return replace(origin, forks=[*earlier, own])

    def for_record(self) -> Values:
        """Return run.json's `parent` and `rerun_of`."""
        parent = None
        if self.forks:
            *earlier, last = map(asdict, self.forks)
            parent = json.loads(to_json(last | {"earlier": earlier}))
        return {"parent": parent, "rerun_of": self.rerun_of}


def read_origin(run: Path) -> Origin:
    """Read a run's origin.json, if it has one."""
    try:
        stored = from_json((run / ORIGIN).read_bytes())
        if (version := stored.pop("format")) != FORMAT:
            raise RequestError(f"{run / ORIGIN} has format {version}, from a later Berth. Upgrade.")
        stored["forks"] = [Fork(**fork) for fork in stored["forks"]]
        return Origin(**stored)
    except (FileNotFoundError, NotADirectoryError):
        return Origin()
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise RequestError(
            f"{run / ORIGIN} cannot be read ({describe(error)}). Restore it from a copy."
        ) from None


def write_origin(origin: Origin, run: Path) -> None:
    """Write a run's origin.json."""
    with atomic_files(run / ORIGIN) as [file]:
        file.write(to_json({"format": FORMAT, **asdict(origin)}, indent=2).encode())


def forget_origin(run: Path) -> None:
    """Remove what an attempt that never trained has left, before a new run takes its folder."""
    for name in (ORIGIN, PARENT_CHECKPOINT, PARENT_METRICS):
        (run / name).unlink(missing_ok=True)


class Inheritance:
    """The files that new runs get from a stored one. A sweep's jobs share one copy of them."""

    def __init__(self, files: dict[str, Path], metrics: bytes | None = None) -> None:
        """`files` are by their names in the new folder. `metrics` are a parent's rows."""
        self._files, self._metrics = files, metrics
        self._copied_to: Path | None = None

    @classmethod
    def same_as(cls, run: Path) -> "Inheritance":
        """Return the files that a run was itself given."""
        return cls({name: run / name for name in INHERITED if (run / name).exists()})

    def give(self, run: Path, origin: Origin) -> None:
        """Put the files into a new run's folder, and then its origin.json."""
        run.mkdir(parents=True, exist_ok=True)
        for name in (ORIGIN, *INHERITED):
            (run / name).unlink(missing_ok=True)
        if self._copied_to is None:
            self._copy(run)
            self._copied_to = run
        else:
            for name in (name for name in INHERITED if (self._copied_to / name).exists()):
                link_or_copy(self._copied_to / name, run / name)
        write_origin(origin, run)

    def _copy(self, run: Path) -> None:
        for name, source in self._files.items():
            try:
                copy_file(source, run / name)
            except (FileNotFoundError, PermissionError) as error:
                raise RequestError(
                    f"Cannot copy {source}: {error.strerror}. If its run is still training, give "
                    "the command again. Otherwise ask its owner to let you read it."
                ) from None
        if self._metrics is not None:
            (run / PARENT_METRICS).write_bytes(self._metrics)


@dataclass(frozen=True)
class Gift:
    """All that one new run gets."""

    files: Inheritance
    origin: Origin

    def give(self, run: Path) -> None:
        """Put it into the run's folder."""
        self.files.give(run, self.origin)
