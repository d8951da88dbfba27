"""What a tracker is told. Each one overrides the parts that it cares about."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from app.tracking.media import Media

Row = Mapping[str, float]  # always has "timesteps"
Ending = Literal["finished", "stopped", "failed"]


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
