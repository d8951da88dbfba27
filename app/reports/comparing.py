"""What differs between two runs: their configs, code, versions and hardware."""

import difflib
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..config.changes import differences
from ..config.spelling import spelt, spelt_if_absent
from ..errors import RequestError
from ..snapshots.store import read_snapshots
from ..stored.branching import conditions_of
from ..stored.checkpoints import Checkpoints
from ..stored.code_version import CodeVersion, code_history, digest_of
from ..stored.folder import read_record
from ..stored.journal import JOURNAL, find_job

Pairs = dict[str, list[Any]]  # the two runs' values, by name

_HARDWARE = {"the CPU": "CPU", "the learner's device": "learner", "device.threads": "threads"}


class ComparedRun:
    """What a run's folder says of how it was made."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.record = folder, read_record(folder, strict=folder.is_dir())
        self._job = find_job(folder.absolute())
        config = Checkpoints(folder).read_config() or (self._job and self._job[1].get("config"))
        if not config:
            found = "is a sweep. Name one of its runs" if (folder / JOURNAL).exists() else None
            raise RequestError(f"{folder} {found or 'holds no run'}; `berth ls` lists the runs.")
        self.config: dict[str, Any] = config
        self.code = next(reversed(code_history(self.record)), CodeVersion())

    def facts(self) -> dict[str, dict[str, Any]]:
        """Return its code, versions, hardware and history, each as named values."""
        record, code = self.record, self.code
        conditions = conditions_of(self.folder, record)["conditions"] or {}
        hardware = {shown: conditions.get(name) for name, shown in _HARDWARE.items()}
        hosts = [stay.get("host") for stay in record.get("stays", ())] or [record.get("host")]
        hardware |= {"host": ", ".join(map(str, dict.fromkeys(hosts))), "GPU": self._gpus()}
        files = {"hash": code.code_hash} if code.code_files is None else code.code_files
        parent = record.get("parent")
        return {
            "code": {"git commit": code.git_commit, "git dirty": code.git_dirty, **files},
            "versions": (record.get("versions") or {}) | {"engine": conditions.get("the engine")},
            "hardware": hardware,
            "history": {
                "forked from": parent and f"{parent['path']} at {parent['timesteps']}",
                "timesteps": record.get("timesteps"),
                "earlier totals": record.get("earlier_totals") or None,
                "exact": record.get("exact"),
                "versions of its code": len(code_history(record)),
            },
        }

    def source(self, name: str) -> list[str] | None:
        """Return the lines of a file as the run used it, if it keeps a copy that can be read."""
        digest = (self.code.code_files or {}).get(name)
        for copies in self._copies if digest else ():
            for content in copies.get(name, ()):
                if digest_of(content) == digest:
                    return content.decode(errors="replace").splitlines()
        return None

    @functools.cached_property
    def _copies(self) -> list[dict[str, list[bytes]]]:
        """The files of each snapshot that it or its sweep keeps."""
        owners = [self.folder, self._job[0]] if self._job else [self.folder]
        return [each.files_by_name() for owner in owners for each in read_snapshots(owner)]

    def _gpus(self) -> str | None:
        gpus = (gpu for stay in self.record.get("stays", ()) for gpu in stay.get("gpus", ()))
        return "; ".join(dict.fromkeys(gpus)) or None


def compare(one: ComparedRun, other: ComparedRun) -> dict[str, Pairs]:
    """Return what differs, under each heading."""
    config = differences(one.config, other.config)
    found = {"config": {key: list(pair) for key, pair in config.items()}}
    theirs = other.facts()
    for heading, ours in one.facts().items():
        found[heading] = _pairs(ours, theirs[heading])
    return found


def shown(key: str, value: object) -> str:
    """Spell a value of the config."""
    return spelt_if_absent(key) if value is None else spelt(key, value)


def patch(one: ComparedRun, other: ComparedRun, name: str) -> str:
    """Return the differences in one file, if both runs keep it."""
    before, after = one.source(name), other.source(name)
    if before is None or after is None:
        return ""
    ours, theirs = (f"{run.folder}: {name}" for run in (one, other))
    return "\n".join(difflib.unified_diff(before, after, ours, theirs, lineterm=""))


def _pairs(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> Pairs:
    pairs = {name: [ours.get(name), theirs.get(name)] for name in {**ours, **theirs}}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
