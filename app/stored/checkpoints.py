"""checkpoints/: the run's config, and its last few states, each named after its timestep.

A checkpoint is an uncompressed, checksummed zip with no pickle in it: `state.json`, and a `.npy`
for each array that it refers to.
"""

import contextlib
import errno
import itertools
import json
import logging
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from ..errors import BerthError, RequestError, describe, with_secrets, without_secrets
from .atomic import atomic_files
from .typed_json import from_json, to_json
from .upgrade import upgrade, upgrade_config

log = logging.getLogger(__name__)

FORMAT = 2
State = dict[str, Any]
_STATE_FILE = "state.json"
_CHUNK = 2**22
_CLEANED = "cleaned"
_POLICIES = "policies"


def kept_policy(timesteps: int) -> str:
    """Return the folder, within a run's, of the policy that is kept of a timestep."""
    return f"{_POLICIES}/{timesteps}"


def kept_policies(run: Path) -> list[int]:
    """List the timesteps whose policies a run keeps."""
    names = (model.parent.name for model in run.glob(f"{_POLICIES}/*/model.zip"))
    return sorted(int(name) for name in names if name.isdecimal())


class Checkpoints:
    """Reads and writes the checkpoints and the stored config of the run in folder `run`."""

    def __init__(self, run: Path) -> None:
        self._folder = run / "checkpoints"
        # The second copy is for evaluating and reporting, once the checkpoints have been deleted.
        self._configs = self._folder / "config.json", run / "config.json"

    def write_config(self, values: dict[str, Any]) -> None:
        """Store the run's config, which a resume reads back."""
        self._folder.mkdir(parents=True, exist_ok=True)
        for partial in self._folder.glob(".*.partial"):  # from a writer that was killed
            partial.unlink()
        text = to_json({"format": FORMAT, "config": values}, indent=2)
        for path in self._configs:
            with atomic_files(path) as [file]:
                file.write(text.encode())

    def read_config(self) -> dict[str, Any] | None:
        """Return the stored config, or None if there is none."""
        own, copy = self._configs
        # Another program's folder may have a config.json too.
        path = own if own.exists() or not copy.with_name("run.json").exists() else copy
        try:
            stored = from_json(path.read_bytes())
            _check_format(stored["format"], path)
            return upgrade_config(dict(stored["config"]), stored["format"])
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
        """Write a checkpoint, and delete all but the newest `keep`."""
        with atomic_files(self._folder / f"{timesteps:012d}.zip") as [file]:
            write_archive(file, {"format": FORMAT, **state})
        for old in self.files()[keep:]:
            old.unlink()

    def latest(self) -> State | None:
        """Load the newest undamaged checkpoint, or return None if there has never been one."""
        files = self.files()
        for position, path in enumerate(files):
            try:
                state = read_checkpoint(path)
            except _Damaged as error:
                log.warning("%s is damaged (%s), so it is passed over.", path, error.cause)
                continue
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
        """List the checkpoint files, newest first."""
        found = (path for path in self._folder.glob("*.zip") if path.stem.isdecimal())
        return sorted(found, key=lambda path: int(path.stem), reverse=True)

    @property
    def cleaned(self) -> bool:
        """Whether `clean` has removed the checkpoints."""
        return (self._folder / _CLEANED).exists() and not self.files()

    def removable(self) -> list[Path]:
        """List the files that `clean` removes: the checkpoints, whole or not."""
        broken = (self._folder.glob(pattern) for pattern in ("[0-9]*.damaged", ".*.zip.partial"))
        return [*itertools.chain(*broken), *reversed(self.files())]

    def clean(self) -> None:
        """Remove the checkpoints, and note that they were removed on purpose."""
        for path in self.removable():
            path.unlink()
        (self._folder / _CLEANED).touch()  # only now is there sure to be room


def unreadable(path: Path, error: BaseException) -> BerthError:
    """Make the error for a file that cannot be read now, but may well be intact."""
    return BerthError(
        f"{path} cannot be read just now ({describe(error)}). It has been left as it is: check "
        "the file system and your permissions, and try again."
    )


class _Damaged(RequestError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path} is damaged ({cause}). Restore it, or fork from another.")
        self.cause = cause


def read_checkpoint(path: Path) -> State:
    """Load one checkpoint, and change nothing in its folder."""
    try:
        state = _read(path)
        version = state["format"]
    except BerthError:
        raise
    except Exception as error:
        raise _Damaged(path, describe(error)) from None
    _check_format(version, path)
    return upgrade(state)


def checkpoint_facts(path: Path) -> State:
    """Read those of a checkpoint's own keys that hold no array, without reading its arrays."""

    def decode(node: dict[str, Any]) -> object:
        [(kind, content)] = node.items()
        return dict(content) if kind == "dict" else None

    with zipfile.ZipFile(path) as archive:
        return dict(json.loads(archive.read(_STATE_FILE), object_hook=decode))


def _read(path: Path) -> State:
    """Read a checkpoint, telling an I/O error from damage.

    Only a file that can be read to its end, and fails twice, counts as damaged.
    """
    with contextlib.suppress(Exception):  # zipfile reports some I/O errors as bad contents
        return dict(read_archive(path))
    try:
        with path.open("rb") as file:
            while file.read(_CHUNK):
                pass
        return dict(read_archive(path))
    except (OSError, MemoryError) as error:
        if getattr(error, "errno", None) == errno.EINVAL:  # a seek to a damaged offset
            raise
        raise unreadable(path, error) from None


def _check_format(version: object, path: Path) -> None:
    if version not in range(1, FORMAT + 1):
        raise RequestError(f"{path} has format {version}, from a later Berth. Upgrade Berth.")


@dataclass(frozen=True)
class Bulk:
    """Marks an array too large to hold twice. It is read back as a `StoredArray`."""

    array: NDArray[Any]


@dataclass(frozen=True)
class StoredArray:
    """A large array in a checkpoint file, which stays there until it is read."""

    path: Path
    name: str

    def shape(self) -> tuple[int, ...]:
        """Read its shape alone."""
        with zipfile.ZipFile(self.path) as archive, archive.open(self.name) as file:
            npy.read_magic(file)
            return tuple(npy.read_array_header_1_0(file)[0])

    def read(self) -> NDArray[Any]:
        """Read it into new memory."""
        with zipfile.ZipFile(self.path) as archive, archive.open(self.name) as file:
            return npy.read_array(file, allow_pickle=False)

    def read_into(self, target: NDArray[Any]) -> None:
        """Fill the first rows of `target`."""
        with zipfile.ZipFile(self.path) as archive, archive.open(self.name) as file:
            npy.read_magic(file)
            shape, _, dtype = npy.read_array_header_1_0(file)
            was_whole = dtype.kind != "f" and target.dtype.kind == "f"  # format 1's whole actions
            fits = shape[1:] == target.shape[1:] and shape[0] <= len(target)
            if not (fits and (dtype == target.dtype or was_whole)):
                raise ValueError(f"an array of {dtype}{shape} does not fit {target.shape}")
            if was_whole:
                target[: shape[0]] = np.frombuffer(file.read(), dtype).reshape(shape)
                return
            flat = target[: shape[0]].reshape(-1).view(np.uint8)
            for start in range(0, len(flat), _CHUNK):
                flat[start : start + _CHUNK] = np.frombuffer(file.read(_CHUNK), np.uint8)


def is_storable(value: object) -> bool:
    """Return whether a checkpoint can hold the value: plain data and arrays, in containers."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufU"
    if isinstance(value, dict):
        return all(isinstance(key, str | int) and is_storable(part) for key, part in value.items())
    if isinstance(value, list | tuple):
        return all(map(is_storable, value))
    return isinstance(value, str | int | float | None)


def write_archive(file: IO[bytes], state: object) -> None:
    """Write `state` to `file` as a checkpoint's zip."""
    with zipfile.ZipFile(file, "w") as archive:

        def store(array: NDArray[Any]) -> str:
            name = f"{len(archive.filelist)}.npy"
            with archive.open(name, "w", force_zip64=True) as member:
                npy.write_array(member, np.asarray(array), (1, 0), allow_pickle=False)
            return name

        def encode(value: object) -> object:
            if isinstance(value, str) and (shown := without_secrets(value)) != value:
                return {"secret": shown}
            if isinstance(value, Bulk):
                return {"bulk": store(value.array)}
            if isinstance(value, np.ndarray):
                return {"array": store(value)}
            if isinstance(value, np.generic):
                plain = float(value) if isinstance(value, np.floating) else value.item()
                return {"scalar": [value.dtype.str, plain]}
            if isinstance(value, dict):
                return {"dict": [[key, encode(part)] for key, part in value.items()]}
            if isinstance(value, tuple):
                return {"tuple": list(map(encode, value))}
            return list(map(encode, value)) if isinstance(value, list) else value

        archive.writestr(_STATE_FILE, json.dumps(encode(state)))


def read_archive(path: Path | IO[bytes]) -> Any:
    """Read what `write_archive` wrote, after checking every checksum."""
    with zipfile.ZipFile(path) as archive:
        if (damaged := archive.testzip()) is not None:
            raise ValueError(f"its {damaged} fails its checksum")

        readers: Any = {"dict": dict, "tuple": tuple, "secret": with_secrets}

        def decode(node: dict[str, Any]) -> object:
            [(kind, content)] = node.items()
            if kind == "bulk":
                assert isinstance(path, Path)
                return StoredArray(path, archive.getinfo(content).filename)
            if kind == "array":
                with archive.open(content) as member:
                    return npy.read_array(member, allow_pickle=False)
            if kind == "scalar":
                return np.dtype(content[0]).type(content[1])
            return readers[kind](content)

        return json.loads(archive.read(_STATE_FILE), object_hook=decode)
