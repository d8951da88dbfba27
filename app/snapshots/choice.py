"""Choose the code that a command runs: the working copy as it is now, or a folder's snapshot."""

import importlib.util
import logging
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.machinery import PathFinder
from pathlib import Path

from ..errors import RequestError
from ..runs.folder import CodeVersion, code_history, read_record
from ..runs.journal import find_job
from .imports import active_snapshot, import_from
from .source import Source, read_source
from .store import Snapshot, read_snapshots, save_snapshot

log = logging.getLogger(__name__)

_DOTTED = re.compile(r"[A-Za-z_]\w*(\.\w+)*(?=[.:]\w)")
_NAMED_FILES = 5


@dataclass
class Code:
    """The code that a run or a sweep is submitted with. Nothing is written until `freeze`."""

    source: Source | None = None  # None if there is nothing to copy
    fresh: bool = False  # whether its folder is a new one
    code_hash: str | None = None  # of the code that was chosen for a stored run

    def freeze(self, folder: Path) -> None:
        """Copy the source into a locked folder, and import from that copy from now on."""
        source, self.source = self.source, None
        for cause in source.too_large if source else ():
            log.warning(
                "%s, which is past the limit for a snapshot. Its code is not frozen, so edits to "
                "it will reach jobs and workers that start later. Have git ignore what is not "
                "yours, start from a smaller folder, or set snapshot=false.",
                cause,
            )
        if source and source.files:
            import_from(save_snapshot(source, folder, fresh=self.fresh))


def submitted_code(snapshot: bool) -> Code:
    """Read the working copy for a new run or sweep, if it is to have a snapshot."""
    return Code(read_source(Path.cwd()) if snapshot else None, fresh=True)


def running_version() -> CodeVersion:
    """Return the version of the user's code that this process imports."""
    snapshot = active_snapshot()
    return snapshot.version if snapshot else read_source(Path.cwd()).version


def code_for_stored(
    folder: Path, config: object, snapshot: bool | str, ran_in: Sequence[str]
) -> Code:
    """Choose the code for a stored run or sweep, and say if it is not what that trained with.

    `config` is any plain values that name its modules, and `ran_in` is where it was started.
    """
    history, kept = code_history(read_record(folder)), _snapshots_for(folder)
    history = history or [each.version for each in kept[:1]]
    wanted = {version.code_hash for version in history[:1]}
    original = next((each for each in kept if each.version.code_hash in wanted), None)
    names = list(_modules_in(config))
    if snapshot == "original":
        if original is None:
            raise RequestError(
                f"snapshot=original, but {folder} keeps no copy of the code that it started with: "
                "it had no source to copy, had snapshot=false, or is from an earlier Berth. "
                "Leave that out, to use your working copy."
            )
        return _use(original)
    # Of several copies, the last is the one that the saved model goes with.
    last = next((e for e in kept if history and e.version.code_hash == history[-1].code_hash), None)
    if last and (gone := next((name for name in names if _has_gone(name, last)), None)):
        log.warning("%s is no longer to be found, so the copy in %s is used.", gone, last.copy)
        return _use(last)
    here = str(Path.cwd())
    has_modules = any(PathFinder.find_spec(name.partition(".")[0], [here]) for name in names)
    there = (path for path in ran_in if Path(path).is_dir())
    home = here if has_modules else next(there, here)
    source = read_source(Path(home), {here, *ran_in} - {home})
    if history and (difference := _difference(history[-1], last, source)):
        remedy = " To use the copy that it started with, add snapshot=original." if original else ""
        log.warning(
            "Your working copy is used, and its code differs from what %s ran with (%s).%s",
            folder,
            difference,
            remedy,
        )
    return Code(source if snapshot else None, code_hash=source.version.code_hash)


def _snapshots_for(folder: Path) -> list[Snapshot]:
    job = find_job(folder)
    return [*read_snapshots(folder), *(read_snapshots(job[0]) if job else ())]


def _use(snapshot: Snapshot) -> Code:
    if not snapshot.is_intact():
        raise RequestError(
            f"{snapshot.copy} is no longer the code that was copied there. Restore it, or put "
            "your own source back and leave snapshot=original out."
        )
    old = Path(snapshot.roots[0])
    if not old.exists():  # the project has moved, and if its data is anywhere it is here
        started_in = Path(next(iter(snapshot.path), old))
        depth = len(started_in.relative_to(old).parts) if started_in.is_relative_to(old) else 0
        new = [Path.cwd(), *Path.cwd().parents][: depth + 1][-1]

        def moved(paths: list[str]) -> list[str]:
            inside = (Path(path).is_relative_to(old) for path in paths)
            pairs = zip(paths, inside, strict=True)
            return [str(new / Path(p).relative_to(old)) if within else p for p, within in pairs]

        snapshot = replace(snapshot, roots=moved(snapshot.roots), path=moved(snapshot.path))
    sys.path[:0] = snapshot.path
    import_from(snapshot)
    return Code(code_hash=snapshot.version.code_hash)


def _modules_in(values: object) -> Iterator[str]:
    """Yield what may be a module, from each text such as `my_module:MyEnv` in plain values."""
    if isinstance(values, dict):
        values = [*values, *values.values()]
    if isinstance(values, list):
        for value in values:
            yield from _modules_in(value)
    elif isinstance(values, str) and (match := _DOTTED.match(values)):
        yield match[0]


def _has_gone(module: str, snapshot: Snapshot) -> bool:
    """Whether the snapshot has a module that can no longer be imported. It imports nothing."""
    stem = module.replace(".", "/")
    files = (f"{stem}.py", f"{stem}/__init__.py")
    copies = (c for path in snapshot.path for f in files for c in snapshot.copies_of(Path(path, f)))
    if not any(map(Path.is_file, copies)):
        return False
    if (top := importlib.util.find_spec(module.partition(".")[0])) is None:
        return True
    places = [Path(place).parent for place in top.submodule_search_locations or ()]
    return bool(places) and not any((place / file).is_file() for place in places for file in files)


def _difference(before: CodeVersion, copy: Snapshot | None, source: Source) -> str | None:
    now = source.version
    if not (before.code_hash and now.code_hash):
        differs = before.git_commit and now.git_commit and before.git_commit != now.git_commit
        return f"commit {now.git_commit:.10}, not {before.git_commit:.10}" if differs else None
    if before.code_hash == now.code_hash:
        return None
    then = copy.files() if copy else source.files
    names = sorted(name for name in then | source.files if then.get(name) != source.files.get(name))
    shown = [name.partition("/")[2] for name in names[:_NAMED_FILES]]
    shown += [f"{len(names) - len(shown):,} more"] if len(names) > len(shown) else []
    return ", ".join(shown) or f"hash {now.code_hash}, not {before.code_hash}"
