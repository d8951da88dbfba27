"""Import the user's modules from a snapshot, each under the path that it had when it was copied.

So `__file__` still leads to the data beside a module, which is not copied.
"""

import importlib.util
import linecache
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from ..errors import BerthError
from .store import Snapshot

_active: Snapshot | None = None


def import_from(snapshot: Snapshot) -> None:
    """Take modules from the snapshot from now on, here and in every process that Berth starts."""
    sys.path[:] = [*(e for e in sys.path if not isinstance(e, _PathEntry)), _activated(snapshot)]


def active_snapshot() -> Snapshot | None:
    """Return the snapshot that this process imports from, if there is one."""
    return _active


class _PathEntry(str):
    """An entry of `sys.path` that activates its snapshot in whichever process unpickles it.

    That is how `sys.path` reaches jobs, workers, a scheduler's nodes, and the processes that an env
    starts with `multiprocessing`.
    """

    snapshot: Snapshot

    def __reduce__(self) -> tuple[Any, ...]:
        return _activated, (self.snapshot,)


def _activated(snapshot: Snapshot) -> _PathEntry:
    global _active
    if not snapshot.copy.is_dir():
        raise BerthError(f"The copy of your code in {snapshot.copy} has gone. Use `berth resume`.")
    if _active is None:
        sys.path_hooks.insert(0, _FolderFinder)
        sys.meta_path.insert(sys.meta_path.index(PathFinder) + 1, _EditableFinder())
    if snapshot != _active:
        _active = snapshot
        sys.path_importer_cache.clear()
    entry = _PathEntry(snapshot.copy)
    entry.snapshot = snapshot
    return entry


def _copies_of(path: str) -> list[Path]:
    forms = dict.fromkeys([Path(path).absolute(), Path(path).resolve()])
    return [copy for form in forms if _active for copy in _active.copies_of(form) if copy.exists()]


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, copy: Path) -> None:
        super().__init__(name, path)
        self._copy = copy

    def get_source(self, fullname: str) -> str:
        return importlib.util.decode_source(self._copy.read_bytes())

    def get_code(self, fullname: str) -> CodeType:
        source = self.get_source(fullname)
        lines = [f"{line}\n" for line in source.removesuffix("\n").split("\n")]
        # Or tracebacks, `inspect` and the compilers that use it would read the working copy.
        linecache.cache[self.path] = len(source), None, lines, self.path
        return compile(source, self.path, "exec", dont_inherit=True)


class _FolderFinder:
    """Finds the modules of one folder: first in its copy, and then those that were not copied."""

    def __init__(self, folder: str) -> None:
        self.path, self._copies = folder, list(filter(Path.is_dir, _copies_of(folder)))
        if not self._copies:
            raise ImportError(f"{folder} is not in the snapshot")
        self._usual: Any = None
        for hook in (hook for hook in sys.path_hooks if hook is not _FolderFinder):
            try:
                self._usual = hook(folder)
                break
            except ImportError:
                continue

    def find_spec(self, fullname: str, target: ModuleType | None = None) -> ModuleSpec | None:
        usual: ModuleSpec | None = self._usual and self._usual.find_spec(fullname, target)
        if usual and isinstance(usual.loader, ExtensionFileLoader):
            return usual
        name, folder = fullname.rpartition(".")[2], Path(self.path).absolute()
        for file, inside in ((f"{name}/__init__.py", [str(folder / name)]), (f"{name}.py", None)):
            for copy in filter(Path.is_file, (copy / file for copy in self._copies)):
                loader = _Loader(fullname, str(folder / file), copy)
                return importlib.util.spec_from_file_location(
                    fullname, loader.path, loader=loader, submodule_search_locations=inside
                )
        if usual is None and any((copy / name).is_dir() for copy in self._copies):
            usual = ModuleSpec(fullname, None)  # a namespace package
            usual.submodule_search_locations = [str(folder / name)]
        return usual

    def invalidate_caches(self) -> None:
        if self._usual:
            self._usual.invalidate_caches()

    def iter_modules(self, prefix: str = "") -> Iterator[tuple[str, bool]]:
        """For `pkgutil`, with which packages import all their modules."""
        found = list(pkgutil.iter_modules(map(str, self._copies), prefix))
        usual = pkgutil.iter_importer_modules(self._usual, prefix)  # type: ignore[attr-defined]
        return iter(sorted((dict(usual) | {each.name: each.ispkg for each in found}).items()))


class _EditableFinder:
    """Redirects what later finders find, as that of `pip install -e` finds a package's top."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(fullname, path, target)):
                if type(spec.loader) is SourceFileLoader and (
                    copies := _copies_of(spec.loader.path)
                ):
                    spec.loader = _Loader(fullname, spec.loader.path, copies[0])
                return spec
        return None
