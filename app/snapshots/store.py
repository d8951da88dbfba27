"""snapshot/: a copy of each version of the user's source that a run or a sweep was given.

snapshots.json lists them, the first first. A copy is in a folder named after its hash, with a
numbered subfolder for each root.
"""

import json
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

from ..errors import RequestError, describe
from ..runs.atomic import atomic_files
from ..runs.folder import CodeVersion
from .source import FOLDER, INDEX, Files, Source, code_hash

FORMAT = 1


@dataclass(frozen=True)
class Snapshot:
    """A stored copy of the user's source, and the folders that it stands in for."""

    copy: Path
    roots: list[str]
    path: list[str]
    version: CodeVersion

    def files(self) -> Files:
        """Read the copy."""
        found = (path for path in self.copy.rglob("*.py") if path.is_file())
        return {str(path.relative_to(self.copy)): path.read_bytes() for path in found}

    def is_intact(self) -> bool:
        """Say whether the copy still has the hash that it is named after."""
        return code_hash(self.files()) == self.copy.name

    def copies_of(self, path: Path) -> list[Path]:
        """List where the copy would have a file or a folder of the user's."""
        within = ((n, root) for n, root in enumerate(self.roots) if path.is_relative_to(root))
        return [self.copy / str(number) / path.relative_to(root) for number, root in within]


def save_snapshot(source: Source, folder: Path, *, fresh: bool) -> Snapshot:
    """Copy the source into a locked folder. With `fresh`, it becomes the first of its snapshots."""
    copy = folder / FOLDER / code_hash(source.files)
    snapshot = Snapshot(copy, source.roots, source.path, source.version)
    earlier = [] if fresh else read_snapshots(folder)
    listed = earlier if any(other.copy == copy for other in earlier) else [*earlier, snapshot]
    copy.parent.mkdir(exist_ok=True)
    with atomic_files(copy.parent / INDEX) as [file]:  # first, as it marks this as not source
        entries = [asdict(each) | {"copy": each.copy.name} for each in listed]
        file.write(json.dumps({"format": FORMAT, "snapshots": entries}, indent=2).encode())
    if not snapshot.is_intact():
        shutil.rmtree(copy, ignore_errors=True)
        for name, content in source.files.items():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            (copy / name).write_bytes(content)
    return snapshot


def read_snapshots(folder: Path) -> list[Snapshot]:
    """List the snapshots that a run's or a sweep's folder keeps."""
    path = folder / FOLDER / INDEX
    try:
        index = json.loads(path.read_bytes())
        if index["format"] != FORMAT:
            raise RequestError(f"{path} has format {index['format']}, from a later Berth. Upgrade.")
        return [
            Snapshot(path.with_name(e["copy"]), e["roots"], e["path"], CodeVersion(**e["version"]))
            for e in index["snapshots"]
        ]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (ValueError, KeyError, TypeError) as error:
        raise RequestError(
            f"{path} is damaged ({describe(error)}). Restore it, or remove it to go on with your "
            "working copy."
        ) from None
