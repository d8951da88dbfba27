"""Guard the files that envs and wrappers write, such as a monitor's.

Evaluation and a resume make them from the same arguments as training did, so each would open
training's file and empty it.
"""

import builtins
import contextlib
import io
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ..config.schema import Config
from ..config.variables import map_texts

ASIDE = "evaluation"  # in a run's folder: what evaluation's envs would have written over


def paths_in(arguments: object) -> tuple[str, ...]:
    """Read each text in some arguments as a path, and make it absolute."""
    texts: list[str] = []
    map_texts(arguments, texts.append)
    return tuple(os.path.abspath(text) for text in texts if text and "\0" not in text)


def keep_earlier(file: Path) -> None:
    """Give another name to a file that is about to be emptied."""
    # The number is in front, since SB3 finds monitors' files by their ending.
    names = (file.with_name(f"{number}.{file.name}") for number in itertools.count(1))
    with contextlib.suppress(OSError):
        if file.is_file() and file.stat().st_size:
            file.rename(next(name for name in names if not name.exists()))


@dataclass
class OwnFiles:
    """The files that a config may name: those at or under any text in the envs' arguments."""

    starts: tuple[str, ...] = ()
    aside: Path | None = None
    _opened: dict[str, str] = field(default_factory=dict)  # where each file's writes go

    @classmethod
    def of(cls, config: Config) -> "OwnFiles":
        """Find them in a config whose run's folder has been filled in."""
        calls = (*config.env.wrappers, *config.vecenv.wrappers, *config.callbacks)
        starts = paths_in([config.env.kwargs, [named for _, named in calls]])
        return cls(starts, config.folder and config.folder / ASIDE)

    def left_to_training(self) -> contextlib.AbstractContextManager[None]:
        """Within a block, send elsewhere what would be written to a file that was there before."""
        return self._guarding(self._set_aside)

    def kept(self) -> contextlib.AbstractContextManager[None]:
        """Within a block, keep under another name a file that is about to be emptied."""
        return self._guarding(self._keep)

    def _set_aside(self, path: str, mode: str) -> str:
        if path not in self._opened and set(mode) & set("wa+"):
            self._opened[path] = self._elsewhere(path) if os.path.isfile(path) else path
        return self._opened.get(path, path)

    def _elsewhere(self, path: str) -> str:
        with contextlib.suppress(OSError):
            if self.aside:
                self.aside.mkdir(exist_ok=True)
                (self.aside / Path(path).name).touch()
                return str(self.aside / Path(path).name)
        return os.devnull

    def _keep(self, path: str, mode: str) -> str:
        if path not in self._opened and "w" in mode:
            self._opened[path] = path
            keep_earlier(Path(path))
        return path

    @contextlib.contextmanager
    def _guarding(self, choose: Callable[[str, str], str]) -> Iterator[None]:
        """It gives way to any guard that is set within it."""
        if not self.starts:
            yield
            return
        original: Callable[..., object] = builtins.open

        def guarded(file: object, mode: str = "r", *rest: object, **named: object) -> object:
            if builtins.open is guarded and isinstance(file, str | os.PathLike):
                path = os.path.abspath(os.fsdecode(file))
                if path.startswith(self.starts) and not os.path.basename(path).startswith("."):
                    chosen = choose(path, mode)
                    file = file if chosen == path else chosen
            return original(file, mode, *rest, **named)

        builtins.open = io.open = guarded  # type: ignore[assignment]
        try:
            yield
        finally:
            builtins.open = io.open = original  # type: ignore[assignment]
