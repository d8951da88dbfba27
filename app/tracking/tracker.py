"""The trackers of a run, behind one object."""

import contextlib
import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

from app.errors import Stopped, describe
from app.tracking.base import Ending, Row, Tracker
from app.tracking.media import Media

__all__ = ["Shielded", "Tracker", "Trackers"]

log = logging.getLogger(__name__)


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
