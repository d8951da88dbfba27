"""checkpoints/: the run's config, and its last few states, each named after its timestep."""

import contextlib
import errno
import json
import logging
from pathlib import Path
from typing import Any

from app.errors import BerthError, RequestError, describe
from app.runs.archive import read_archive, write_archive
from app.runs.atomic import atomic_files

log = logging.getLogger(__name__)

FORMAT = 1
State = dict[str, Any]


class Checkpoints:
    def __init__(self, run: Path) -> None:
        self._folder = run / "checkpoints"
        # The second copy is for evaluating and reporting, once the checkpoints have been deleted.
        self._configs = self._folder / "config.json", run / "config.json"

    def write_config(self, values: dict[str, Any]) -> None:
        self._folder.mkdir(exist_ok=True)
        for partial in self._folder.glob(".*.partial"):  # from a writer that was killed
            partial.unlink()
        text = json.dumps({"format": FORMAT, "config": values}, indent=2, default=str)
        for path in self._configs:
            with atomic_files(path) as [file]:
                file.write(text.encode())

    def read_config(self) -> dict[str, Any] | None:
        own, copy = self._configs
        # Another program's folder may have a config.json too.
        path = own if own.exists() or not copy.with_name("run.json").exists() else copy
        try:
            stored = json.loads(path.read_bytes())
            _check_format(stored["format"], path)
            return dict(stored["config"])
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise unreadable(path, error) from None
        except (ValueError, KeyError, TypeError) as error:
            raise RequestError(
                f"{path} is damaged ({describe(error)}). Restore it from a copy; its "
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
                state = _read(path)
                version = state["format"]
            except BerthError:
                raise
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


def unreadable(path: Path, error: BaseException) -> BerthError:
    return BerthError(
        f"{path} cannot be read just now ({describe(error)}). It has been left as it is: check "
        "the file system and your permissions, and try again."
    )


def _read(path: Path) -> State:
    """Only a file that can be read to its end, and fails twice, counts as damaged."""
    with contextlib.suppress(Exception):  # zipfile reports some I/O errors as bad contents
        return dict(read_archive(path))
    try:
        with path.open("rb") as file:
            while file.read(2**22):
                pass
        return dict(read_archive(path))
    except (OSError, MemoryError) as error:
        if getattr(error, "errno", None) == errno.EINVAL:  # a seek to a damaged offset
            raise
        raise unreadable(path, error) from None


def _check_format(version: object, path: Path) -> None:
    if version != FORMAT:
        raise RequestError(f"{path} has format {version}, from a later Berth. Upgrade Berth.")
