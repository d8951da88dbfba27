"""snapshot/: a copy of each version of the user's source that a run or a sweep was given.

snapshots.json lists them, the first first. A copy is in a folder named after its hash, with a
numbered subfolder for each root. Beside it is a folder for the files that jobs have added.
"""

import json
import os
import shutil
from dataclasses import asdict, dataclass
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
        found = (p for p in self.copy.rglob("*") if p.is_file() and p.parent.name != "__pycache__")
        return {str(path.relative_to(self.copy)): path.read_bytes() for path in found}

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
    listed = [*([] if fresh else read_snapshots(folder)), snapshot]
    copy.parent.mkdir(exist_ok=True)
    with atomic_files(copy.parent / INDEX) as [file]:  # first, as it marks this as not source
        entries = [asdict(each) | {"copy": each.copy.name} for each in listed]
        file.write(json.dumps({"format": FORMAT, "snapshots": entries}, indent=2).encode())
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
