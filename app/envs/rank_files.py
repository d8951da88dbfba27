"""Keep any rank but 0 from changing the files of code that one process would have only once.

Callbacks, the model and what is around all the envs have a copy on every rank. Single envs have
many copies in any run, so the files that they are given are left to them.
"""

import builtins
import io
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..config.schema import Config
from .own_files import keep_earlier, paths_in

_RANKS = "ranks"  # in a run's folder


@dataclass
class RankFiles:
    """A rank writes and deletes its own copy of a file, and reads rank 0's if it has none."""

    run: Path
    home: Path
    apart: tuple[str, ...]  # the starts of the paths that it has copies of
    shared: tuple[str, ...]  # and of those that it has not. The longer start decides.
    _written: dict[str, Path] = field(default_factory=dict)
    _temporary: set[str] = field(default_factory=set)  # which no other rank can have made

    @classmethod
    def of(cls, config: Config, rank: int) -> "RankFiles":
        """Find them in a config whose run's folder has been filled in."""
        assert config.folder is not None
        run = config.folder.absolute()
        home = run / _RANKS / str(rank)
        calls = (*config.vecenv.wrappers, *config.callbacks)
        apart = paths_in([config.algo.kwargs, [named for _, named in calls]])
        shared = paths_in([config.env.kwargs, [named for _, named in config.env.wrappers]])
        if config.vecenv.batched:
            apart, shared = (*apart, *shared), ()
        always = f"{run / 'snapshot'}{os.sep}", "/dev/", "/proc/"
        return cls(run, home, (*apart, f"{run}{os.sep}"), (*shared, *always))

    def keep_apart(self) -> None:
        """From now on, have Python's functions in this process act on the rank's copies."""
        builtins.open = io.open = self._opening(builtins.open)
        wrappers = {
            ("open",): self._creating,
            ("rename", "replace"): self._moving,
            ("remove", "unlink", "rmdir"): self._deleting,
            ("stat", "chmod", "utime", "listxattr"): self._reading,
        }
        for names, wrap in wrappers.items():
            vars(os).update({name: wrap(vars(os)[name]) for name in names if name in vars(os)})
        vars(shutil).update(rmtree=self._deleting(shutil.rmtree))

    def explanation(self, failure: str) -> str | None:
        """Say so if an error's text names a file that this rank has written elsewhere."""
        for path, own in self._written.items():
            if own.name in failure and str(own) not in failure:
                return (
                    f"This rank's {path} is at {own}, where native code does not look. Put such a "
                    "file in a temporary folder, or use it on rank 0 alone."
                )
        return None

    def _copy_of(self, file: object) -> Path | None:
        if not isinstance(file, str | os.PathLike):
            return None
        path = os.path.abspath(os.fsdecode(file))
        if not path.startswith(self.apart) or path.startswith(f"{self.home}{os.sep}"):
            return None
        is_shared = _longest(self.shared, path) > _longest(self.apart, path)
        if is_shared or path in self._temporary or os.path.basename(path).startswith("."):
            return None
        if Path(path).is_relative_to(self.run):
            return self.home / Path(path).relative_to(self.run)
        return self.home / path.lstrip(os.sep)

    def _to_read(self, file: Any) -> Any:
        own = self._copy_of(file)
        return own if own and own.is_file() else file

    def _to_write(self, file: Any, *, empties: bool = False) -> Any:
        if (own := self._copy_of(file)) is None:
            return file
        own.parent.mkdir(parents=True, exist_ok=True)
        path = os.path.abspath(file)
        if empties and path not in self._written:
            keep_earlier(own)
        self._written[path] = own
        return str(own)

    def _opening(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def open_own(file: object, mode: str = "r", *rest: object, **named: object) -> object:
            writes = set(mode) & set("wax+")
            own = self._to_write(file, empties="w" in mode) if writes else self._to_read(file)
            return original(own, mode, *rest, **named)

        return open_own

    def _creating(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def create(path: str, flags: int, *rest: object, **named: object) -> object:
            descriptor = original(path, flags, *rest, **named)
            if flags & os.O_EXCL and self._copy_of(path):
                self._temporary.add(os.path.abspath(path))
            return descriptor

        return create

    def _reading(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def read_own(path: object, *rest: object, **named: object) -> object:
            is_relative = named.get("dir_fd") is not None
            return original(path if is_relative else self._to_read(path), *rest, **named)

        return read_own

    def _moving(self, original: Callable[..., None]) -> Callable[..., None]:
        def move_own(src: str, dst: str, **named: object) -> None:
            own = self._copy_of(src)
            if own is None:
                original(src, self._to_write(dst), **named)
            elif os.path.lexists(own):  # else it is rank 0's, which moves it itself
                if self._copy_of(dst) is None:  # a copy stays one, wherever it goes
                    self.apart += (os.path.abspath(dst),)
                original(own, self._to_write(dst, empties=True), **named)

        return move_own

    def _deleting(self, original: Callable[..., None]) -> Callable[..., None]:
        def delete_own(path: object, *rest: object, **named: object) -> None:
            own = None if named.get("dir_fd") is not None else self._copy_of(path)
            if own is None or os.path.lexists(own):
                original(own or path, *rest, **named)

        return delete_own


def _longest(starts: tuple[str, ...], path: str) -> int:
    return max((len(start) for start in starts if path.startswith(start)), default=0)
