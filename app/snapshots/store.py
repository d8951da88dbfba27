"""snapshot/: a copy of each version of the user's source that a run or a sweep was given.

snapshots.json lists them, the first first. A copy is in a folder named after its hash, with a
numbered subfolder for each root. Beside it is a folder for the files that jobs have added.
"""

import contextlib
import json
import os
import shutil
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ..errors import RequestError, describe
from ..stored.atomic import atomic_files
from ..stored.code_version import digest_of
from ..stored.private import make_folder_like, write_copy
from .source import FOLDER, INDEX, Files, Project, Source, code_hash

FORMAT = 2
_LEFT_OUT = "left-out"  # digests, since even a file's name may be private


@dataclass(frozen=True)
class Snapshot:
    """A stored copy of the user's source, and the project that it stands in for."""

    copy: Path
    project: Project
    submitted: int | None  # in nanoseconds, if it is known

    @property
    def name(self) -> str:
        """What tells it from every other, even one of the same files."""
        return f"{self.copy.name}-{self.submitted}" if self.submitted else self.copy.name

    @property
    def added(self) -> Path:
        """The folder of the files that were copied only when a job used them."""
        return self.copy.with_name(f"{self.name}-added")

    def files(self) -> Files:
        """Read what was copied at submission."""
        return readable_files(self.copy)

    def files_by_name(self) -> dict[str, list[bytes]]:
        """Read every copied file, by the name that a run's `code_files` would give it."""
        found: dict[str, list[bytes]] = {}
        for place, content in (readable_files(self.added) | self.files()).items():
            if place.partition("/")[0].isdecimal():
                found.setdefault(self.project.name_of(place), []).append(content)
        return found

    def is_intact(self) -> bool:
        """Say whether the copy still has the hash that it is named after."""
        return self.copy.is_dir() and code_hash(self.files()) == self.copy.name

    def copy_at(self, place: str) -> Path | None:
        """Return the copy of one file, if there is one."""
        return next(filter(Path.is_file, (self.copy / place, self.added / place)), None)

    def has_left_out(self, place: str) -> bool:
        """Say whether a file was there at submission, and was not copied."""
        listed = self.added / _LEFT_OUT
        return listed.exists() and digest_of(os.fsencode(place)) in listed.read_text().split()

    def copies_of(self, path: Path) -> list[Path]:
        """List where the copy would have a file or a folder of the user's."""
        text = str(path)  # which rules most roots out ten times as fast
        roots = [(n, root) for n, root in enumerate(self.project.roots) if text.startswith(root)]
        places = [f"{n}/{path.relative_to(root)}" for n, root in roots if path.is_relative_to(root)]
        return [folder / place for folder in (self.copy, self.added) for place in places]

    def write(self, folder: Path, place: str, content: bytes) -> None:
        """Put a file into the `copy` or the `added` folder."""
        original = self.project.file_at(place)
        folder.mkdir(exist_ok=True)
        make_folder_like(original.parent, (folder / place).parent)
        write_copy(original, content, folder / place)


def save_snapshot(source: Source, folder: Path, *, fresh: bool) -> Snapshot:
    """Copy the source into a locked folder. With `fresh`, it becomes the first of its snapshots."""
    copy = folder / FOLDER / code_hash(source.files)
    snapshot = Snapshot(copy, source.project, source.submitted)
    _write_index([*([] if fresh else read_snapshots(folder)), snapshot], folder)
    if not snapshot.is_intact():
        shutil.rmtree(copy, ignore_errors=True)
        copy.mkdir()
        for place, content in source.files.items():
            snapshot.write(copy, place, content)
    if source.left_out:
        snapshot.added.mkdir(exist_ok=True)
        digests = (digest_of(os.fsencode(place)) for place in source.left_out)
        (snapshot.added / _LEFT_OUT).write_text("\n".join(digests))
    return snapshot


def copy_snapshot(other: Snapshot, folder: Path) -> Snapshot:
    """Give a new, locked folder all that this user may read of another folder's snapshot."""
    files = readable_files(other.copy)
    snapshot = replace(other, copy=folder / FOLDER / code_hash(files))
    _write_index([snapshot], folder)
    for source, target in ((other.copy, snapshot.copy), (other.added, snapshot.added)):
        shutil.rmtree(target, ignore_errors=True)
        copy_tree(source, target)
    return snapshot


def copy_tree(source: Path, target: Path) -> None:
    """Copy the files under a folder that this user may read."""
    target.mkdir(parents=True, exist_ok=True)
    for name, content in readable_files(source).items():
        make_folder_like((source / name).parent, (target / name).parent)
        write_copy(source / name, content, target / name)


def readable_files(folder: Path) -> Files:
    """Read the files under a folder. A copy is as private as its source, so some may be closed."""
    files = {}
    for name, _, names in os.walk(folder):
        for path in (Path(name, each) for each in names if Path(name).name != "__pycache__"):
            with contextlib.suppress(PermissionError):
                files[str(path.relative_to(folder))] = path.read_bytes()
    return files


def _write_index(snapshots: list[Snapshot], folder: Path) -> None:
    """Write it before any copy, as it marks their folder as not source."""
    (folder / FOLDER).mkdir(exist_ok=True)
    with atomic_files(folder / FOLDER / INDEX) as [file]:
        entries = [asdict(each) | {"copy": each.copy.name} for each in snapshots]
        file.write(json.dumps({"format": FORMAT, "snapshots": entries}, indent=2).encode())


def read_snapshots(folder: Path) -> list[Snapshot]:
    """List the snapshots that a run's or a sweep's folder keeps."""
    path = folder / FOLDER / INDEX
    try:
        index = json.loads(path.read_bytes())
        if index["format"] not in range(1, FORMAT + 1):
            raise RequestError(f"{path} has format {index['format']}, from a later Berth. Upgrade.")
        return [
            Snapshot(path.with_name(entry["copy"]), Project(**entry["project"]), entry["submitted"])
            for entry in upgrade(index)["snapshots"]
        ]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (ValueError, KeyError, TypeError) as error:
        raise RequestError(
            f"{path} is damaged ({describe(error)}). Restore it, or remove it to go on with your "
            "working copy."
        ) from None


def upgrade(index: dict[str, Any]) -> dict[str, Any]:
    """Return the contents of snapshots.json in today's format."""
    if index["format"] > 1:
        return index
    entries = []
    for entry in index["snapshots"]:
        project = {key: entry[key] for key in ("roots", "path")}
        project |= {key: entry["version"][key] for key in ("git_commit", "git_dirty")}
        entries.append({"copy": entry["copy"], "project": project, "submitted": None})
    return {"format": 2, "snapshots": entries}
