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
RANKS = "ranks"  # and, by rank, what any but rank 0 would have

_for_good = contextlib.ExitStack()


@dataclass
class OwnFiles:
    """The files that a config may name: those at or under any text in the envs' arguments."""

    starts: tuple[str, ...] = ()
    aside: Path | None = None
    _opened: dict[str, str] = field(default_factory=dict)  # where each file's writes go

    @classmethod
    def of(cls, config: Config) -> "OwnFiles":
        """Find them in a config whose run's folder has been filled in."""
        texts: list[str] = []
        calls = (*config.env.wrappers, *config.vecenv.wrappers, *config.callbacks)
        map_texts([config.env.kwargs, [named for _, named in calls]], texts.append)
        starts = tuple(os.path.abspath(text) for text in texts if text and "\0" not in text)
        return cls(starts, config.folder and config.folder / ASIDE)

    def left_to_training(self) -> contextlib.AbstractContextManager[None]:
        """Within a block, send elsewhere what would be written to a file that was there before."""
        return self._guarding(self._set_aside)

    def kept(self) -> contextlib.AbstractContextManager[None]:
        """Within a block, keep under another name a file that is about to be emptied."""
        return self._guarding(self._keep)

    def keep_apart(self, rank: int) -> None:
        """From now on, have this process write such files, and any in the run's folder, elsewhere.

        They go to the rank's own folder within the run's, since every rank runs the same code.
        """
        assert self.aside is not None
        run = self.aside.parent.absolute()
        home = run / RANKS / str(rank)
        guard = OwnFiles((*self.starts, f"{run}{os.sep}"))
        shared = (f"{home}{os.sep}", f"{run / 'snapshot'}{os.sep}", "/dev/")

        def choose(path: str, mode: str) -> str:
            if path.startswith(shared):
                return path
            inside = Path(path).is_relative_to(run)
            own = home / (Path(path).relative_to(run) if inside else path.lstrip(os.sep))
            if not set(mode) & set("wax+"):
                return str(own) if own.is_file() else path
            own.parent.mkdir(parents=True, exist_ok=True)
            return guard._keep(str(own), mode)

        def moving(move: Callable[..., None]) -> Callable[..., None]:
            def move_own(source: str, target: str, **named: object) -> None:
                ends = guard._routed(source, "r", choose), guard._routed(target, "a", choose)
                move(*ends, **named)

            return move_own

        _for_good.enter_context(guard._guarding(choose, always=True))
        vars(os).update(rename=moving(os.rename), replace=moving(os.replace))

    def _routed(self, file: object, mode: str, choose: Callable[[str, str], str]) -> object:
        if not isinstance(file, str | os.PathLike):
            return file
        path = os.path.abspath(os.fsdecode(file))
        if not path.startswith(self.starts) or os.path.basename(path).startswith("."):
            return file
        chosen = choose(path, mode)
        return file if chosen == path else chosen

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
            file = Path(path)
            # The number is in front, since SB3 finds monitors' files by their ending.
            names = (file.with_name(f"{number}.{file.name}") for number in itertools.count(1))
            with contextlib.suppress(OSError):
                if file.is_file() and file.stat().st_size:
                    file.rename(next(name for name in names if not name.exists()))
        return path

    @contextlib.contextmanager
    def _guarding(
        self, choose: Callable[[str, str], str], *, always: bool = False
    ) -> Iterator[None]:
        """Unless it is `always` in force, it gives way to any guard that is set within it."""
        if not self.starts:
            yield
            return
        original: Callable[..., object] = builtins.open

        def guarded(file: object, mode: str = "r", *rest: object, **named: object) -> object:
            if always or builtins.open is guarded:
                file = self._routed(file, mode, choose)
            return original(file, mode, *rest, **named)

        builtins.open = io.open = guarded  # type: ignore[assignment]
        try:
            yield
        finally:
            builtins.open = io.open = original  # type: ignore[assignment]
