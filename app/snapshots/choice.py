"""Choose the code that a command runs: the working copy as it is now, or a folder's snapshot."""

import contextlib
import logging
import os
import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.machinery import PathFinder
from pathlib import Path

from ..errors import RequestError
from ..stored.code_version import CodeVersion, code_history, digest_of, hash_of
from ..stored.folder import read_record
from ..stored.journal import JOURNAL, find_job, read_jobs
from ..stored.origin import read_origin
from .imports import active_reader, read_directly, read_through
from .reader import Reader
from .source import Project, Source, find_project, read_source
from .store import Snapshot, read_snapshots, save_snapshot

log = logging.getLogger(__name__)

_DOTTED = re.compile(r"[A-Za-z_]\w*(\.\w+)*(?=[.:]\w)")
_NAMED_FILES = 5


@dataclass
class Code:
    """The code that a run or a sweep is submitted with. Nothing is written until `freeze`."""

    source: Source | None = None  # None if there is nothing to copy
    fresh: bool = False  # whether its folder is a new one
    _reader: Reader | None = None

    def freeze(self, folder: Path) -> None:
        """Copy the source into a locked folder, and read from that copy from now on."""
        source, self.source = self.source, None
        if source:
            self._reader = Reader(source.project, save_snapshot(source, folder, fresh=self.fresh))
        if self._reader:
            read_through(self._reader)

    @contextlib.contextmanager
    def frozen(self, folder: Path) -> Iterator[None]:
        """Do as `freeze` does, but only within a block, for a process that is not Berth's own."""
        self.freeze(folder)
        try:
            yield
        finally:
            read_directly()


def submitted_code(snapshot: bool) -> Code:
    """Read the working copy for a new run or sweep, if it is to have a snapshot."""
    return Code(read_source(find_project(Path.cwd())) if snapshot else None, fresh=True)


def submitted_version() -> CodeVersion:
    """Return what is known of this process's code before a run has used any of it."""
    reader = active_reader()
    project = reader.project if reader else find_project(Path.cwd())
    snapshot = reader.snapshot.name if reader and reader.snapshot else None
    return CodeVersion(hash_of({}), project.git_commit, project.git_dirty, snapshot, {})


class CodeInUse:
    """Follows which of the user's files a run's processes use, from now on."""

    def __init__(self, folder: Path, variables: Mapping[str, str]) -> None:
        """`variables` are those that the user's arguments come from. They count as files do."""
        # Enough of a digest to tell two values apart, and too little to find a secret by.
        self._variables = {f"${n}": digest_of(os.fsencode(v))[:4] for n, v in variables.items()}
        read_through(active_reader() or Reader(find_project(Path.cwd())))
        reader = active_reader()
        assert reader is not None
        self._reader = reader.for_run(folder)
        read_through(self._reader)
        record = read_record(folder, strict=True)
        # Steps that were never saved are trained again, so their code has left no trace.
        if not record.get("saved_timesteps"):
            ancestors = read_origin(folder).code_history
            record = {"code_history": ancestors} if ancestors else {}
        self._earlier = code_history(record)
        self._version = submitted_version()
        self.changed: list[str] = []  # the files that are not those that the run has trained with
        if self._earlier:
            self._go_on_from(self._earlier[-1])

    def history(self) -> list[CodeVersion]:
        """List the versions that have trained the run, the present one last."""
        if self._version.code_files is None:
            return [*self._earlier, self._version]
        used = self._version.code_files | self._reader.used() | self._variables
        files = dict(sorted(used.items()))
        return [*self._earlier, replace(self._version, code_hash=hash_of(files), code_files=files)]

    def check_named_files(self, config: object) -> None:
        """Refuse the run if a simulator's model has changed, or a data file has gone."""
        self._reader.check_named_files(repr(config))

    def _go_on_from(self, last: CodeVersion) -> None:
        if last.code_files is None:  # it does not say what it used, so only its copy is the same
            if last.snapshot and last.snapshot == self._version.snapshot:
                self._version = self._earlier.pop()
            return
        self.changed = _changed(last.code_files, self._reader)
        earlier = last.code_files
        self.changed += [name for name, v in self._variables.items() if earlier.get(name, v) != v]
        if not self.changed:
            self._version = replace(self._earlier.pop(), snapshot=self._version.snapshot)


class StoredCode:
    """The code of a stored run or sweep, beside the working copy."""

    def __init__(self, folder: Path, config: object, ran_in: Sequence[str]) -> None:
        """`config` is any plain values that name its modules. `ran_in` is where it was started."""
        self._folder, self._modules = folder, list(_modules_in(config))
        job = find_job(folder)
        self._kept = [*(read_snapshots(job[0]) if job else ()), *read_snapshots(folder)]
        self._history = code_history(read_record(folder))
        here = str(Path.cwd())
        tops = [name.partition(".")[0] for name in self._modules]
        self._is_here = any(PathFinder.find_spec(top, [here]) for top in tops)
        there = (path for path in ran_in if os.access(path, os.R_OK | os.X_OK))
        home = here if self._is_here else next(there, here)
        self._project = find_project(Path(home), {here, *ran_in} - {home})

    def enter(self) -> None:
        """Go where a rerun or a fork went, which is where its relative paths lead."""
        last = self._last()
        if last and last.project.is_entered and not self._is_here:
            with contextlib.suppress(OSError):
                os.chdir(last.project.path[0])

    def to_resume(self, snapshot: bool | str, *, typed: bool) -> Code:
        """Choose the code to go on with. Unless the resume was `typed`, nobody can be asked."""
        if snapshot == "original":
            self._use(self._original())
            return Code()
        last = self._last()
        if snapshot != "current" and (typed or not snapshot or not last):
            self._refuse_changes(last)
        if snapshot == "current" or (snapshot and not last):
            return Code(read_source(self._project))
        if not (snapshot and last):
            return self.unfrozen()
        self._use(last)
        return Code()

    def unfrozen(self) -> Code:
        """Take the working copy, and make no copy of it."""
        read_through(Reader(self._project))
        return Code()

    def to_play(self, snapshot: bool | str) -> str | None:
        """Choose the code to evaluate a run's policy with, and return its hash."""
        last = self._last()
        if snapshot == "original":
            self._use(self._original())
            return next((version.code_hash for version in self._history), None)
        trained_with = next((version.code_hash for version in reversed(self._history)), None)
        files, working = self._in_use(last), Reader(self._project)
        if last and (gone := [n for n in files if n.endswith(".py") and not working.digests(n)]):
            log.warning(
                "%s is no longer to be found, so the copy in %s is used.", gone[0], last.copy
            )
            self._use(last)
            return trained_with
        if not (changed := _changed(files, working)):
            return trained_with
        remedy = " To use the copy that it started with, add snapshot=original." if last else ""
        log.warning(
            "Your working copy is used, and it differs from what %s ran with (%s).%s",
            self._folder,
            listed(changed),
            remedy,
        )
        return hash_of(files | {name: working.digests(name)[0] for name in changed})

    def _refuse_changes(self, last: Snapshot | None) -> None:
        if changed := _changed(self._in_use(last), Reader(self._project)):
            frozen = "snapshot=original for the copy that it started with, or " if last else ""
            raise RequestError(
                f"{listed(changed)} has changed since {self._folder} used it. Add "
                f"{frozen}snapshot=current for your files as they are now."
            )

    def _in_use(self, last: Snapshot | None) -> dict[str, str]:
        """The digests of the files that the run, or any job of the sweep, has used."""
        versions = self._history[-1:]
        if (self._folder / JOURNAL).exists():
            folders = (self._folder / job.get("folder", "") for job in read_jobs(self._folder))
            latest = (
                version for each in folders for version in code_history(read_record(each))[-1:]
            )
            versions = [each for each in latest if not last or each.snapshot == last.name]
        files: dict[str, str] = {}
        for version in versions:
            files |= version.code_files or {}
        if last and any(version.code_files is None for version in versions):
            copied = {last.project.name_of(k): digest_of(v) for k, v in last.files().items()}
            if self._names_any(copied):
                files |= copied  # it does not say which of them it used
        return files

    def _names_any(self, files: Collection[str]) -> bool:
        """Say whether the config names a module among these files."""
        stems = [name.replace(".", "/") for name in self._modules]
        return any(f"{stem}.py" in files or f"{stem}/__init__.py" in files for stem in stems)

    def _last(self) -> Snapshot | None:
        return self._named(self._history[-1:], self._kept[-1:])

    def _original(self) -> Snapshot:
        if (original := self._named(self._history[:1], self._kept[:1])) is None:
            raise RequestError(
                f"snapshot=original, but {self._folder} keeps no copy of the code that it started "
                "with. Give snapshot=current, to use your working copy."
            )
        return original

    def _named(self, versions: list[CodeVersion], otherwise: list[Snapshot]) -> Snapshot | None:
        if not versions:
            return next(iter(otherwise), None)
        return next((each for each in self._kept if each.name == versions[0].snapshot), None)

    def _use(self, snapshot: Snapshot) -> None:
        if not snapshot.is_intact():
            raise RequestError(
                f"{snapshot.copy} is no longer the code that was copied there. Restore it, or "
                "give snapshot=current to use your working copy."
            )
        if self._is_here or not is_open(snapshot.project):
            snapshot = replace(snapshot, project=moved_here(snapshot.project))
        read_from(snapshot)


def read_from(snapshot: Snapshot, *, only_reads: bool = False) -> None:
    """Have this process, and all that it starts, import and read from a copy."""
    sys.path[:0] = snapshot.project.path
    read_through(Reader(snapshot.project, snapshot, only_reads=only_reads))


def is_open(project: Project) -> bool:
    """Say whether a project is still there, and this user may look into it."""
    return os.access(project.roots[0], os.R_OK | os.X_OK)


def moved_here(project: Project) -> Project:
    """If the project has moved, or this is another checkout, its large data is here too."""
    old, here = Path(project.roots[0]), Path.cwd()
    if here.is_relative_to(old) or str(here) in project.path:
        return project
    started_in = Path(next(iter(project.path), old))
    depth = len(started_in.relative_to(old).parts) if started_in.is_relative_to(old) else 0
    new = [here, *here.parents][: depth + 1][-1]

    def moved(path: str) -> str:
        return str(new / Path(path).relative_to(old)) if Path(path).is_relative_to(old) else path

    return replace(
        project, roots=list(map(moved, project.roots)), path=list(map(moved, project.path))
    )


def _modules_in(values: object) -> Iterator[str]:
    """Yield what may be a module, from each text such as `my_module:MyEnv` in plain values."""
    if isinstance(values, dict):
        values = [*values, *values.values()]
    if isinstance(values, list):
        for value in values:
            yield from _modules_in(value)
    elif isinstance(values, str) and (match := _DOTTED.match(values)):
        yield match[0]


def _changed(files: dict[str, str], reader: Reader) -> list[str]:
    """Name the files that a reader would give with other contents. One that has gone is not."""
    found = {name: reader.digests(name) for name in files}
    return [name for name, digests in found.items() if digests and files[name] not in digests]


def listed(names: Sequence[str]) -> str:
    """Name a few files, and count the rest."""
    more = f" and {len(names) - _NAMED_FILES:,} more" if len(names) > _NAMED_FILES else ""
    return f"{', '.join(names[:_NAMED_FILES])}{more}"
