"""checkpoints/: the run's config, and its last few states, each named after its timestep."""

import json
import logging
from pathlib import Path
from typing import Any

from app.errors import RequestError, describe
from app.runs.archive import read_archive, write_archive
from app.runs.atomic import atomic_files

log = logging.getLogger(__name__)

FORMAT = 1
State = dict[str, Any]


class Checkpoints:
    def __init__(self, run: Path) -> None:
        self._folder = run / "checkpoints"
        self._config = self._folder / "config.json"

    def write_config(self, values: dict[str, Any]) -> None:
        self._folder.mkdir(exist_ok=True)
        for partial in self._folder.glob(".*.partial"):  # from a writer that was killed
            partial.unlink()
        with atomic_files(self._config) as [file]:
            file.write(
                json.dumps({"format": FORMAT, "config": values}, indent=2, default=str).encode()
            )

    def read_config(self) -> dict[str, Any] | None:
        if not self._config.exists():
            return None
        try:
            stored = json.loads(self._config.read_bytes())
            _check_format(stored["format"], self._config)
            return dict(stored["config"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise RequestError(
                f"{self._config} is damaged ({describe(error)}). Restore it from a copy; its "
                '"config" is what .hydra/config.yaml holds.'
            ) from None

    def save(self, timesteps: int, state: State, keep: int) -> None:
        with atomic_files(self._folder / f"{timesteps:012d}.zip") as [file]:
            write_archive(file, {"format": FORMAT, **state})
        for old in self.files()[keep:]:
            old.unlink()

    def latest(self) -> State | None:
        """The newest state that is whole; None if there has never been one."""
        files = self.files()
        for position, path in enumerate(files):
            try:
                state: State = read_archive(path)
                version = state["format"]
            except Exception as error:
                log.warning("%s is damaged (%s), so it is passed over.", path, describe(error))
                continue
            _check_format(version, path)
            for damaged in files[:position]:  # or they would count among those to keep
                damaged.replace(damaged.with_suffix(".damaged"))
            return state
        if files:
            raise RequestError(
                f"Every checkpoint in {self._folder} is damaged. Restore one from a copy, or "
                "delete them to train again from the start."
            )
        return None

    def files(self) -> list[Path]:
        """The newest first."""
        found = (path for path in self._folder.glob("*.zip") if path.stem.isdecimal())
        return sorted(found, key=lambda path: int(path.stem), reverse=True)


def _check_format(version: object, path: Path) -> None:
    if version != FORMAT:
        raise RequestError(f"{path} has format {version}, from a later Berth. Upgrade Berth.")
