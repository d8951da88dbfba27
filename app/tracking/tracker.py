"""The interface of a tracker, and the media that it can show, in forms that need no torch."""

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

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Histogram:
    """Values to show as a histogram."""

    values: NDArray[np.float64]  # finite, and at least one


@dataclass(frozen=True)
class Picture:
    """An image to show."""

    pixels: NDArray[np.uint8]  # height, width, and RGB or RGBA


@dataclass(frozen=True)
class Clip:
    """A short video to show, as a GIF."""

    gif: bytes


@dataclass(frozen=True)
class Hyperparameters:
    """The hyperparameters that a callback has logged with SB3's `HParam`."""

    values: dict[str, bool | float | str | None]
    metrics: tuple[str, ...]  # those that TensorBoard shows beside them


Media = str | Histogram | Picture | Clip | Hyperparameters


class Tracker:
    """A destination for a run's metrics. Each method does nothing unless it is overridden."""

    # Its name in the `exclude` of SB3's `logger.record`, if it has one.
    format: str | None = None
    shows_media = False

    def log(self, row: Row) -> None:
        """Record one row of scalar metrics."""

    def show(self, timesteps: int, name: str, media: Media) -> None:
        """Record text, an image or other media under `name`."""

    def progress(self, timesteps: int) -> None:
        """Note how far training has got. It is called a few times a second."""

    def video(self, timesteps: int, path: Path) -> None:
        """Record the MP4 file of an evaluation."""

    def close(self, ending: Ending) -> None:
        """Finish, given how the run has ended."""


class Trackers(Tracker):
    """Passes everything on to several trackers."""

    def __init__(self, trackers: list[Tracker]) -> None:
        self._trackers = trackers
        self.shows_media = any(tracker.shows_media for tracker in trackers)

    def log(self, row: Row, excluded: Mapping[str, Collection[str]] | None = None) -> None:
        """Pass on a row. `excluded` gives, by metric, the formats that are not to get it."""
        excluded = excluded or {}
        for tracker in self._trackers:
            tracker.log({k: v for k, v in row.items() if tracker.format not in excluded.get(k, ())})

    def show(self, timesteps: int, name: str, media: Media, excluded: Collection[str] = ()) -> None:
        """Pass on media, except to the formats in `excluded`."""
        for tracker in self._trackers:
            if tracker.format not in excluded:
                tracker.show(timesteps, name, media)

    def progress(self, timesteps: int) -> None:
        for tracker in self._trackers:
            tracker.progress(timesteps)

    def video(self, timesteps: int, path: Path) -> None:
        for tracker in self._trackers:
            tracker.video(timesteps, path)

    def add(self, tracker: Tracker) -> None:
        """Send to one more tracker from now on."""
        self._trackers = [*self._trackers, tracker]

    def close(self, ending: Ending) -> None:
        for tracker in reversed(self._trackers):
            tracker.close(ending)

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        """Close the trackers after the block, telling them how it ended."""
        ending: Ending = "failed"
        try:
            yield
            ending = "finished"
        except Stopped:
            ending = "stopped"
            raise
        finally:
            self.close(ending)


class Listener(Tracker):
    """Passes each row to a function."""

    def __init__(self, note: Callable[[Row], None]) -> None:
        self._note = note

    def log(self, row: Row) -> None:
        self._note(row)


class FailSafeTracker(Tracker):
    """Wraps a tracker so that its failure is reported once, and never stops training."""

    def __init__(self, name: str, start: Callable[[], Tracker]) -> None:
        self._name, self._broken, self.inner = name, False, Tracker()
        with self._shield():
            self.inner = start()
        self.format, self.shows_media = self.inner.format, self.inner.shows_media

    def log(self, row: Row) -> None:
        self._unless_broken(self.inner.log, row)

    def show(self, timesteps: int, name: str, media: Media) -> None:
        """Show media. An error is raised to the caller: it is the value's, not the tracker's."""
        if not self._broken:
            self.inner.show(timesteps, name, media)

    def progress(self, timesteps: int) -> None:
        self._unless_broken(self.inner.progress, timesteps)

    def video(self, timesteps: int, path: Path) -> None:
        self._unless_broken(self.inner.video, timesteps, path)

    def close(self, ending: Ending) -> None:
        with self._shield():
            self.inner.close(ending)

    def _unless_broken(self, method: Callable[..., None], *arguments: object) -> None:
        if not self._broken:
            with self._shield():
                method(*arguments)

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
