"""What can be logged besides numbers, in forms that need no torch."""

import contextlib
import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ..errors import Stopped, describe

Row = Mapping[str, float]  # always has "timesteps"
Ending = Literal["finished", "stopped", "failed"]
__all__ = ["Shielded", "Tracker", "Trackers"]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Histogram:
    values: NDArray[np.float64]  # finite, and at least one


@dataclass(frozen=True)
class Picture:
    pixels: NDArray[np.uint8]  # height, width, and RGB or RGBA


@dataclass(frozen=True)
class Clip:
    gif: bytes


@dataclass(frozen=True)
class Hyperparameters:
    values: dict[str, bool | float | str | None]
    metrics: tuple[str, ...]  # those that TensorBoard shows beside them


Media = str | Histogram | Picture | Clip | Hyperparameters


class Tracker:
    # Its name in the `exclude` of SB3's `logger.record`, if it has one.
    format: str | None = None
    shows_media = False

    def log(self, row: Row) -> None:
        pass

    def show(self, timesteps: int, name: str, media: Media) -> None:
        pass

    def progress(self, timesteps: int) -> None:
        """Called a few times a second."""

    def video(self, timesteps: int, path: Path) -> None:
        """An evaluation's MP4 file."""

    def close(self, ending: Ending) -> None:
        pass


class Trackers(Tracker):
    def __init__(self, trackers: list[Tracker]) -> None:
        self._trackers = trackers
        self.shows_media = any(tracker.shows_media for tracker in trackers)

    def log(self, row: Row, excluded: Mapping[str, Collection[str]] | None = None) -> None:
        """`excluded` has, for some of the names, the formats that are not to get them."""
        excluded = excluded or {}
        for tracker in self._trackers:
            tracker.log({k: v for k, v in row.items() if tracker.format not in excluded.get(k, ())})

    def show(self, timesteps: int, name: str, media: Media, excluded: Collection[str] = ()) -> None:
        for tracker in self._trackers:
            if tracker.format not in excluded:
                tracker.show(timesteps, name, media)

    def progress(self, timesteps: int) -> None:
        for tracker in self._trackers:
            tracker.progress(timesteps)

    def video(self, timesteps: int, path: Path) -> None:
        for tracker in self._trackers:
            tracker.video(timesteps, path)

    def close(self, ending: Ending) -> None:
        for tracker in reversed(self._trackers):
            tracker.close(ending)

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        """Close them, with how the work inside has ended."""
        ending: Ending = "failed"
        try:
            yield
            ending = "finished"
        except Stopped:
            ending = "stopped"
            raise
        finally:
            self.close(ending)


class Shielded(Tracker):
    """A tracker whose failure is reported once, and never stops training."""

    def __init__(self, name: str, start: Callable[[], Tracker]) -> None:
        self._name, self._broken, self.inner = name, False, Tracker()
        with self._shield():
            self.inner = start()
        self.format, self.shows_media = self.inner.format, self.inner.shows_media

    def log(self, row: Row) -> None:
        if not self._broken:
            with self._shield():
                self.inner.log(row)

    def show(self, timesteps: int, name: str, media: Media) -> None:
        """A failure here is the value's, so it is left to the caller and the tracker goes on."""
        if not self._broken:
            self.inner.show(timesteps, name, media)

    def progress(self, timesteps: int) -> None:
        if not self._broken:
            with self._shield():
                self.inner.progress(timesteps)

    def video(self, timesteps: int, path: Path) -> None:
        if not self._broken:
            with self._shield():
                self.inner.video(timesteps, path)

    def close(self, ending: Ending) -> None:
        with self._shield():
            self.inner.close(ending)

    @contextlib.contextmanager
    def _shield(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._broken:
                log.warning(
                    "%s failed (%s). Training goes on, and metrics.jsonl has every figure.",
                    self._name,
                    describe(error),
                )
            self._broken = True
