"""Have a process import the user's modules, and open their data files, through a `Reader`.

Each keeps the path that it had when it was copied, so `__file__` still leads to what is beside it.
"""

import builtins
import functools
import importlib.util
import io
import linecache
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ExtensionFileLoader, ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from ..state.unseen import note_read
from .reader import Reader
from .source import DATA

_WRITING = os.O_WRONLY | os.O_RDWR
_active: Reader | None = None


def read_through(reader: Reader) -> None:
    """Use this reader from now on, here and in every process that Berth starts."""
    if _active is None:
        files = (vars(module).get("__file__") for module in _modules())
        reader.note_imported([str(file) for file in files if _may_be_source(file, reader)])
    sys.path[:] = [*(e for e in sys.path if not isinstance(e, _PathEntry)), _activated(reader)]


def read_directly() -> None:
    """Undo `read_through` in this process."""
    global _active
    _active = None
    sys.path[:] = [entry for entry in sys.path if not isinstance(entry, _PathEntry)]
    sys.path_importer_cache.clear()


def active_reader() -> Reader | None:
    """Return the reader that this process has, if it has one."""
    return _active


class _PathEntry(str):
    """An entry of `sys.path` that activates its reader in whichever process unpickles it.

    That is how `sys.path` reaches jobs, workers, a scheduler's nodes, and the processes that an env
    starts with `multiprocessing`.
    """

    reader: Reader

    def __reduce__(self) -> tuple[Any, ...]:
        return _activated, (self.reader,)


def _activated(reader: Reader) -> _PathEntry:
    global _active
    _install()
    if _active is None or reader.snapshot != _active.snapshot:
        sys.path_importer_cache.clear()
    _active = reader
    entry = _PathEntry(reader.snapshot.copy if reader.snapshot else os.devnull)
    entry.reader = reader
    return entry


def _modules() -> list[ModuleType]:
    """The script itself is left out. It has been read, and reaches a job as it was then."""
    named = list(sys.modules.items())
    return [m for name, m in named if type(m) is ModuleType and name != "__main__"]


def _may_be_source(file: object, reader: Reader) -> bool:
    return isinstance(file, str) and file.startswith(tuple(reader.project.roots))


@functools.cache
def _install() -> None:
    sys.path_hooks.insert(0, _FolderFinder)
    loaders: Any = SourceFileLoader, ExtensionFileLoader
    loaders[0].get_code = _getting_code(SourceFileLoader.get_code)
    loaders[1].create_module = _checking_extension(ExtensionFileLoader.create_module)
    builtins.open = io.open = _Opener(io.open, "file", "mode")
    io.open_code = _Opener(io.open_code, "path", "")
    os.open = _Opener(os.open, "path", "flags")
    os.rename, os.replace = _moving(os.rename), _moving(os.replace)
    if accessor := getattr(Path, "_accessor", None):  # Python 3.10 has taken them already
        vars(accessor).update(open=io.open, rename=os.rename, replace=os.replace)


def _place_of(path: object, suffixes: tuple[str, ...] = (".py", *DATA)) -> str | None:
    if _active is None or not isinstance(path, str | bytes | os.PathLike):
        return None
    text = os.fsdecode(path)
    if not text.lower().endswith(suffixes) or "site-packages" in text:
        return None
    return _active.place_of(text)


class _Opener:
    """Stands in for one of Python's ways to open a file. As those are, it is never a method."""

    def __init__(self, original: Callable[..., Any], path_key: str, mode_key: str) -> None:
        functools.update_wrapper(self, original)
        self._original, self._path_key, self._mode_key = original, path_key, mode_key
        if original in os.supports_dir_fd:
            os.supports_dir_fd.add(self)

    def __reduce__(self) -> str:
        return self._original.__name__

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        path, *rest = arguments or [named.pop(self._path_key)]
        if _active is None or named.get("dir_fd") is not None:
            return self._original(path, *rest, **named)
        mode = rest[0] if rest else named.get(self._mode_key, "r")
        place = _place_of(path)
        reads = isinstance(mode, str) and "r" in mode
        if reads and _active.run and (not place or _active.is_written(place)):
            note_read(path, _active.started)
        if not place:
            return self._original(path, *rest, **named)
        if mode & _WRITING if isinstance(mode, int) else set(mode) & set("wax+"):
            _active.on_write(place)
        elif copy := _active.to_read(place):
            file = self._original(copy, *rest, **named)
            raw = getattr(getattr(file, "buffer", file), "raw", file)
            if isinstance(raw, io.FileIO):  # a loader may look for more beside this name
                raw.name = os.fspath(path)
            return file
        return self._original(path, *rest, **named)


def _moving(original: Callable[..., None]) -> Any:
    def move(src: Any, dst: Any, **named: Any) -> None:
        if _active and not named and (place := _place_of(dst)):
            _active.on_write(place)
        original(src, dst, **named)

    return functools.wraps(original)(move)


def _getting_code(original: Callable[..., Any]) -> Callable[..., Any]:
    def get_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
        if not _place_of(loader.path):
            code: CodeType | None = original(loader, fullname)
            return code
        with open(loader.path, "rb") as file:  # not the cached bytecode, which goes by file times
            source = importlib.util.decode_source(file.read())
        lines = [f"{line}\n" for line in source.removesuffix("\n").split("\n")]
        # Or tracebacks, `inspect` and the compilers that use it would read the working copy.
        linecache.cache[loader.path] = len(source), None, lines, loader.path
        return compile(source, loader.path, "exec", dont_inherit=True)

    return get_code


def _checking_extension(original: Callable[..., Any]) -> Callable[..., Any]:
    def create_module(loader: ExtensionFileLoader, spec: ModuleSpec) -> Any:
        if _active and (place := _place_of(loader.path, (".so",))):
            _active.check_unchanged(place)
        return original(loader, spec)

    return create_module


def _copies_of(path: str) -> list[Path]:
    snapshot = _active and _active.copy()
    forms = dict.fromkeys([Path(path).absolute(), Path(path).resolve()])
    return [copy for form in forms if snapshot for copy in snapshot.copies_of(form)]


class _FolderFinder:
    """Finds the modules of one folder: first in its copy, and then those that were not copied."""

    def __init__(self, folder: str) -> None:
        self.path = folder
        if not self._copies:
            raise ImportError(f"{folder} is not in the snapshot")
        self._usual: Any = None
        for hook in (hook for hook in sys.path_hooks if hook is not _FolderFinder):
            try:
                self._usual = hook(folder)
                break
            except ImportError:
                continue

    @property
    def _copies(self) -> list[Path]:
        return list(filter(os.path.isdir, _copies_of(self.path)))

    def find_spec(self, fullname: str, target: ModuleType | None = None) -> ModuleSpec | None:
        copies = self._copies
        usual: ModuleSpec | None = self._usual and self._usual.find_spec(fullname, target)
        if usual and isinstance(usual.loader, ExtensionFileLoader):
            return usual
        name, folder = fullname.rpartition(".")[2], Path(self.path).absolute()
        for file, inside in ((f"{name}/__init__.py", [str(folder / name)]), (f"{name}.py", None)):
            if any((copy / file).is_file() for copy in copies):
                loader = SourceFileLoader(fullname, str(folder / file))
                return importlib.util.spec_from_file_location(
                    fullname, loader.path, loader=loader, submodule_search_locations=inside
                )
        if usual is None and any((copy / name).is_dir() for copy in copies):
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
