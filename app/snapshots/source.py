"""Find and read the user's source: their project's modules and small data files."""

import contextlib
import hashlib
import importlib.metadata
import json
import os
import subprocess
import sys
import sysconfig
import time
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlparse

# How much is copied at submission. Any other file is copied when a job first uses it.
MAX_FILES = 5000
MAX_BYTES = 50 * 2**20
MAX_LOOKED_AT = 1_000_000
MAX_DATA_BYTES = 2**20  # of one file
FOLDER, INDEX = "snapshot", "snapshots.json"  # in a run's or a sweep's folder, and in that
USES = ".code-used"  # in a run's folder: a line for each file that one of its processes has used

# Simulators read these in native code, where Berth cannot hand them a copy.
MODELS = (".xml", ".urdf", ".mjcf", ".sdf", ".xacro")
DATA = (*MODELS, ".yaml", ".yml", ".json", ".toml", ".ini", ".cfg")

_BERTH = Path(__file__).resolve().parents[1]
_BERTHS_OWN = (_BERTH, _BERTH.parent / "conf", _BERTH.parent / "hydra_plugins/berth_launcher")
# Folders with these names hold no source, unless they are packages.
_NOT_SOURCE = ("__pycache__", "node_modules", "outputs", "multirun", "wandb")
_INSTALLED = ("site-packages", "dist-packages")
# Nor does a folder that has one of these in it: an environment's, a run's or a sweep's.
_MARKS = ("pyvenv.cfg", "conda-meta", "run.json", "sweep.jsonl", INDEX)
_RUNS_OWN = (
    *("run.json", "config.json", "plan.json", "wandb.json", "evaluations.json"),
    *("best.yaml", "multirun.yaml", ".hydra-job.yaml"),
)
_MADE_BY_TORCH = "_remote_module_non_scriptable.py"  # torch 2.8 puts it on `sys.path`
_PYTHONS_OWN = {sysconfig.get_path(name) for name in ("stdlib", "platstdlib")}
_UNDER_PYTHON = tuple(
    f"{Path(path)}{os.sep}" for path in (*_PYTHONS_OWN, sysconfig.get_path("scripts"))
)

Files = dict[str, bytes]  # by the number of its root, a slash, and its path under that root


@dataclass(frozen=True)
class Project:
    """Where the user's source is, and how it stood in git."""

    roots: list[str]  # the folders that it is in; the first is the project's own
    path: list[str]  # the folders within those that modules are imported from
    git_commit: str | None = None
    git_dirty: bool | None = None
    former_roots: list[str] = field(default_factory=list)  # which a stored config may still name
    is_entered: bool = False  # whether Berth went there for the run, from where the user stood

    def place_of(self, file: Path) -> str | None:
        """Return a file's key in `Files`, or None if it is not the user's source."""
        if _is_a_runs(file):
            return None
        for number, root in (*enumerate(self.roots), *enumerate(self.former_roots)):
            if file.is_relative_to(root) and _holds_source(file.parent, Path(root)):
                return f"{number}/{file.relative_to(root)}"
        return None

    def file_at(self, place: str) -> Path:
        """Undo `place_of`."""
        number, _, name = place.partition("/")
        return Path(self.roots[int(number)], name)

    def name_of(self, place: str) -> str:
        """Name a file as its importer would, so that the name is the same in any checkout."""
        file = self.file_at(place)
        names = (str(file.relative_to(each)) for each in self.path if file.is_relative_to(each))
        return min(names, key=len, default=place.partition("/")[2])

    def files_named(self, name: str) -> list[Path]:
        """List where a file of that name may be."""
        return [Path(folder, name) for folder in dict.fromkeys([*self.path, *self.roots])]


@dataclass(frozen=True)
class Source:
    """The user's source at one moment."""

    project: Project
    files: Files = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)  # the places of the other files that it has
    submitted: int = field(default_factory=time.time_ns)


def find_project(home: Path, skip: Collection[str] = ()) -> Project:
    """Find the project that `home` is in, and the folders on `sys.path` or installed editable.

    `skip` are entries of `sys.path` to leave out.
    """
    top = _git(home, "rev-parse", "--show-toplevel")
    project = Path(top[0].removesuffix("\n")) if top else home
    project = home if project == Path.home() else project  # which is a repository of dotfiles
    entries = [Path(entry).resolve() for entry in sys.path if type(entry) is str]
    listed = [path for path in entries if str(path) not in skip and not _is_installed(path)]
    listed = [path for path in listed if not (path / _MADE_BY_TORCH).exists()]
    listed = list(dict.fromkeys([home, *listed, *_editable()]))
    roots = [project]
    for folder in listed:
        inside = any(folder.is_relative_to(r) and _holds_source(folder, r) for r in roots)
        if not inside and folder not in (*_BERTHS_OWN, _BERTH.parent):
            roots.append(folder)
    path = [str(entry) for entry in listed if any(map(entry.is_relative_to, roots))]
    return Project(list(map(str, roots)), path, *_git_state(project if top else home))


def read_source(project: Project) -> Source:
    """Read as much of the project as the limits allow, the files nearest to its top first."""
    source, room = Source(project), MAX_BYTES
    for place, wanted in _places(project):
        most = room if place.endswith(".py") else min(room, MAX_DATA_BYTES)
        if wanted and len(source.files) < MAX_FILES:
            with contextlib.suppress(OSError), project.file_at(place).open("rb") as file:
                if len(content := file.read(most + 1)) <= most:
                    source.files[place] = content
                    room -= len(content)
        if place not in source.files:
            source.left_out.append(place)
    return source


def models_in(project: Project) -> Iterator[str]:
    """Yield the place of each XML or URDF file in the project."""
    seen = set(_BERTHS_OWN)
    for number, root in enumerate(map(Path, project.roots)):
        files = (file for file, _ in _files_under(root, seen) if file.suffix in MODELS)
        yield from (f"{number}/{file.relative_to(root)}" for file in files)


def code_hash(files: Mapping[str, bytes]) -> str:
    """Hash the files' names and contents. Where their roots are makes no difference."""
    digest = hashlib.sha256()
    for name in sorted(files):
        digest.update(os.fsencode(name) + b"\0" + hashlib.sha256(files[name]).digest())
    return digest.hexdigest()[:16]


def _places(project: Project) -> Iterator[tuple[str, bool]]:
    """Yield each file's place, the top first, and whether to copy it before it is used.

    A data file that git ignores may be a secret.
    """
    found = []
    seen = set(_BERTHS_OWN)
    for number, root in enumerate(map(Path, project.roots)):
        for file, ignored in _files_under(root, seen):
            wanted = file.suffix == ".py" or not (ignored or file.suffix == ".so")
            relative = file.relative_to(root)
            found.append((ignored, len(relative.parts), f"{number}/{relative}", wanted))
    return ((place, wanted) for *_, place, wanted in sorted(found))


def _files_under(root: Path, seen: set[Path]) -> Iterator[tuple[Path, bool]]:
    """Yield each module and data file, and whether git ignores it."""
    folders, ignored, looked_at = deque([root]), _ignored(root), 0
    while folders and looked_at < MAX_LOOKED_AT:
        folder = folders.popleft()
        if (real := folder.resolve()) in seen:
            continue
        try:
            entries = list(os.scandir(folder))
        except OSError:
            continue
        names = {entry.name for entry in entries}
        looked_at += len(names)
        if folder != root and "__init__.py" not in names:
            elsewhere = folder.is_symlink() and not any(name.endswith(".py") for name in names)
            marked = not names.isdisjoint(_MARKS)
            if elsewhere or marked or folder.name in _NOT_SOURCE or _is_installed(folder):
                continue
        seen.add(real)
        if folder != root and ".git" in names:  # a submodule has its own rules
            ignored |= _ignored(folder)
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if str(folder) in ignored:
                ignored.add(entry.path)
            if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                folders.append(Path(entry.path))
            elif entry.name.lower().endswith((".py", ".so", *DATA)) and os.path.isfile(entry):
                yield Path(entry.path), entry.path in ignored


def _holds_source(folder: Path, root: Path) -> bool:
    """Say whether a folder under a root is the user's, and not a run's, a tool's or a cache."""
    if folder == root:
        return True
    if folder in _BERTHS_OWN or folder.name.startswith(".") or folder.name in _INSTALLED:
        return False
    is_package = os.path.exists(folder / "__init__.py")
    if not is_package and _is_marked(folder):
        return False
    return str(folder) not in _PYTHONS_OWN and _holds_source(folder.parent, root)


def _is_marked(folder: Path) -> bool:
    return any(os.path.exists(folder / mark) for mark in (*_MARKS, USES, f"{FOLDER}/{INDEX}"))


def _is_a_runs(file: Path) -> bool:
    """A run's folder may be the project's own."""
    folder = file.parent.parent if file.parent.name == "checkpoints" else file.parent
    return file.name in _RUNS_OWN and _is_marked(folder)


def _is_installed(folder: Path) -> bool:
    """Whether it holds Python's own modules, or installed packages."""
    if f"{folder}{os.sep}".startswith(_UNDER_PYTHON) or not set(_INSTALLED).isdisjoint(
        folder.parts
    ):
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


def _git_state(project: Path) -> tuple[str | None, bool | None]:
    """The commit, and whether a tracked file has changed or a module is not tracked."""
    if not (commit := _git(project, "rev-parse", "HEAD")):
        return None, None
    changed = _git(project, "status", "-z", "--porcelain", "--untracked-files=no")
    others = _git(project, "ls-files", "-z", "--others", "--exclude-standard", "*.py")
    if changed is None or others is None:
        return commit[0].strip(), None
    untracked = (name for name in others if _holds_source((project / name).parent, project))
    return commit[0].strip(), bool(changed or any(untracked))


def _git(folder: Path, *arguments: str) -> list[str] | None:
    """Return a git command's output, split at each NUL, or None if it fails."""
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    try:
        output = subprocess.run(command, capture_output=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return [part for part in os.fsdecode(output).split("\0") if part]
