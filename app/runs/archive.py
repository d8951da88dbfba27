"""Nested values and arrays in one checksummed file, with no pickle in it.

The file is an uncompressed zip: `state.json`, and a `.npy` for each array that it refers to.
"""

import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

_STATE = "state.json"
_CHUNK = 2**22


@dataclass(frozen=True)
class Bulk:
    """Marks an array too large to hold twice. It is read back as a `StoredArray`."""

    array: NDArray[Any]


@dataclass(frozen=True)
class StoredArray:
    path: Path
    name: str

    def read_into(self, target: NDArray[Any]) -> None:
        """Fill the first rows of `target`."""
        with zipfile.ZipFile(self.path) as archive, archive.open(self.name) as file:
            npy.read_magic(file)
            shape, _, dtype = npy.read_array_header_1_0(file)
            if (shape[1:], dtype) != (target.shape[1:], target.dtype) or shape[0] > len(target):
                raise ValueError(f"an array of {dtype}{shape} does not fit {target.shape}")
            flat = target[: shape[0]].reshape(-1).view(np.uint8)
            for start in range(0, len(flat), _CHUNK):
                flat[start : start + _CHUNK] = np.frombuffer(file.read(_CHUNK), np.uint8)


def is_storable(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufU"
    if isinstance(value, dict):
        return all(isinstance(key, str | int) and is_storable(part) for key, part in value.items())
    if isinstance(value, list | tuple):
        return all(map(is_storable, value))
    return isinstance(value, str | int | float | None)


def write_archive(file: IO[bytes], state: Any) -> None:
    with zipfile.ZipFile(file, "w") as archive:

        def store(array: Any) -> str:
            name = f"{len(archive.filelist)}.npy"
            with archive.open(name, "w", force_zip64=True) as member:
                npy.write_array(member, np.asarray(array), (1, 0), allow_pickle=False)
            return name

        def encode(value: Any) -> Any:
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

        archive.writestr(_STATE, json.dumps(encode(state)))


def read_archive(path: Path) -> Any:
    """Checks every byte first, and raises if any is wrong."""
    with zipfile.ZipFile(path) as archive:
        if (damaged := archive.testzip()) is not None:
            raise ValueError(f"its {damaged} fails its checksum")

        def decode(node: dict[str, Any]) -> Any:
            [(kind, content)] = node.items()
            if kind == "bulk":
                return StoredArray(path, archive.getinfo(content).filename)
            if kind == "array":
                with archive.open(content) as member:
                    return npy.read_array(member, allow_pickle=False)
            if kind == "scalar":
                return np.dtype(content[0]).type(content[1])
            return {"dict": dict, "tuple": tuple}[kind](content)

        return json.loads(archive.read(_STATE), object_hook=decode)
