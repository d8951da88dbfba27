"""Find and read the user's source: the Python files of their project, and no installed ones."""

import contextlib
import hashlib
import importlib.metadata
import json
import os
import subprocess
import sys
import sysconfig
from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlparse

from ..runs.folder import RECORD, CodeVersion
from ..runs.journal import JOURNAL

MAX_FILES = 5000
MAX_BYTES = 50 * 2**20
MAX_LOOKED_AT = 1_000_000
FOLDER, INDEX = "snapshot", "snapshots.json"  # in a run's or a sweep's folder, and in that

_BERTH = Path(__file__).parents[1]
# Folders with these names hold no source, unless they are packages.
_NOT_SOURCE = ("__pycache__", "node_modules", "outputs", "multirun", "wandb")
_INSTALLED = ("site-packages", "dist-packages")
# Nor does a folder that has one of these in it.
_MARKS = {"pyvenv.cfg", "conda-meta", RECORD, JOURNAL, INDEX}

Files = dict[str, bytes]  # by the number of its root, a slash, and its path under that root


@dataclass(frozen=True)
class Source:
    """The user's source at one moment."""

    roots: list[str]  # the folders that it is in; the first is the project's
    path: list[str]  # the folders within those that modules are imported from
    files: Files
    version: CodeVersion
    too_large: list[str]  # a sentence about each folder that was left out


class _TooLarge(Exception):
    pass


def read_source(home: Path, skip: Collection[str] = ()) -> Source:
    """Read the project that `home` is in, and the folders on `sys.path` or installed editable.

    `skip` are entries of `sys.path` to leave out.
    """
    top = _git(home, "rev-parse", "--show-toplevel")
    project = Path(top[0].removesuffix("\n")) if top else home
    project = home if project == Path.home() else project  # which is a repository of dotfiles
    entries = [Path(entry).resolve() for entry in sys.path if type(entry) is str]
    listed = [path for path in entries if str(path) not in skip and not _is_installed(path)]
    listed = list(dict.fromkeys([home, *listed, *_editable()]))
    roots: list[str] = []
    files: Files = {}
    seen, too_large = {_BERTH}, {}
    for root in dict.fromkeys([project, *listed]):
        if root == _BERTH.parent and root != project:  # a checkout of Berth
            continue
        try:
            found = _read(root, visited := set(seen), files)
        except _TooLarge as cause:
            too_large[root] = f"{root} has {cause}"
            continue
        seen = visited
        if found or not roots:
            files |= {f"{len(roots)}/{name}": content for name, content in found.items()}
            roots.append(str(root))
    path = [str(entry) for entry in listed if any(map(entry.is_relative_to, roots))]
    own = (
        [name[2:] for name in files if name.startswith("0/")] if roots[:1] == [str(project)] else []
    )
    digest = None if home in too_large else code_hash(files)
    version = CodeVersion(digest, *_git_state(project if top else home, own))
    return Source(roots, path, files, version, list(too_large.values()))


def code_hash(files: Mapping[str, bytes]) -> str:
    """Hash the files' names and contents. Where their roots are makes no difference."""
    digest = hashlib.sha256()
    for name in sorted(files):
        digest.update(os.fsencode(name) + b"\0" + hashlib.sha256(files[name]).digest())
    return digest.hexdigest()[:16]


def _read(root: Path, seen: set[Path], so_far: Files) -> Files:
    found: Files = {}
    room = MAX_BYTES - sum(map(len, so_far.values()))
    sizes: Counter[str] = Counter()
    for path in _python_files(root, seen):
        with (
            contextlib.suppress(OSError),
            path.open("rb") as file,
        ):  # it could not be imported either
            name = path.relative_to(root)
            found[str(name)] = content = file.read(room + 1)
            sizes[name.parts[0]] += len(content) + MAX_BYTES // MAX_FILES
            room -= len(content)
        if room < 0 or len(so_far) + len(found) > MAX_FILES:
            limit = (
                f"{MAX_BYTES >> 20} MiB of Python" if room < 0 else f"{MAX_FILES:,} Python files"
            )
            raise _TooLarge(f"more than {limit}, most of all in {sizes.most_common(1)[0][0]}")
    return found


def _python_files(root: Path, seen: set[Path]) -> Iterator[Path]:
    folders, ignored, looked_at = deque([root]), _ignored(root), 0
    while folders:
        folder = folders.popleft()
        if (real := folder.resolve()) in seen:
            continue
        try:
            entries = list(os.scandir(folder))
        except OSError:
            continue
        names = {entry.name for entry in entries}
        if (looked_at := looked_at + len(names)) > MAX_LOOKED_AT:
            raise _TooLarge(f"more than {MAX_LOOKED_AT:,} files to look through")
        if folder != root and "__init__.py" not in names:
            elsewhere = folder.is_symlink() and not any(name.endswith(".py") for name in names)
            if elsewhere or folder.name in _NOT_SOURCE or names & _MARKS or _is_installed(folder):
                continue
        seen.add(real)
        if folder != root and ".git" in names:  # a submodule has its own rules
            ignored |= _ignored(folder)
        for entry in sorted(entries, key=lambda entry: entry.name):
            if not entry.name.startswith(".") and entry.path not in ignored:
                if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                    folders.append(Path(entry.path))
                elif entry.name.endswith(".py") and os.path.isfile(entry):
                    yield Path(entry.path)


def _is_installed(folder: Path) -> bool:
    """Whether it holds Python's own modules, or installed packages."""
    own = (sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "scripts"))
    if any(map(folder.is_relative_to, own)) or not set(_INSTALLED).isdisjoint(folder.parts):
        return True
    return not os.path.isdir(folder) or any(folder.glob("*.dist-info"))


def _editable() -> list[Path]:
    """The projects that were installed with `pip install -e`."""
    projects = []
    for package in importlib.metadata.distributions():
        with contextlib.suppress(OSError, ValueError, KeyError):
            origin = json.loads(package.read_text("direct_url.json") or "{}")
            if origin["dir_info"]["editable"]:
                projects.append(Path(unquote(urlparse(origin["url"]).path)).resolve())
    return sorted(projects)


def _ignored(folder: Path) -> set[str]:
    names = _git(
        folder, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"
    )
    return {str(folder / name) for name in names or ()}


def _git_state(project: Path, names: Collection[str]) -> tuple[str | None, bool | None]:
    """The commit, and whether a tracked file has changed or one of `names` is not tracked."""
    if not (commit := _git(project, "rev-parse", "HEAD")):
        return None, None
    changed = _git(project, "status", "-z", "--porcelain", "--untracked-files=no")
    tracked = _git(project, "ls-files", "-z", "--recurse-submodules")
    known = changed is not None and tracked is not None
    return commit[0].strip(), bool(changed or set(names) - set(tracked or ())) if known else None


def _git(folder: Path, *arguments: str) -> list[str] | None:
    """Return a git command's output, split at each NUL, or None if it fails."""
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    try:
        output = subprocess.run(command, capture_output=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return [part for part in os.fsdecode(output).split("\0") if part]
