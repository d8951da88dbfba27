"""What a tracker is told. Each one overrides the parts that it cares about."""

from collections.abc import Mapping
from pathlib import Path

Row = Mapping[str, float]  # always has "timesteps"


class Tracker:
    def log(self, row: Row) -> None:
        pass

    def progress(self, timesteps: int) -> None:
        """Called a few times a second."""

    def video(self, timesteps: int, path: Path) -> None:
        """An evaluation's MP4 file."""

    def close(self, failed: bool) -> None:
        pass
