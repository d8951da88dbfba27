"""Check what an env returns, on its way into the arrays."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from app.envs.spaces import Space, describe, parts


class BadValue(Exception):
    """The message goes on from "Env N returned"."""

    remedy = "Make it return what its observation_space declares, or declare what it returns."


class NotFinite(BadValue):
    pass


class NotANumber(BadValue):
    remedy = "Make its step return one number as the reward, and one bool as each flag."


def as_number(value: Any, name: str) -> float:
    """A number, or the only element of an array, a tensor or a list."""
    with contextlib.suppress(TypeError, ValueError, RuntimeError, OverflowError):
        element = value.item() if hasattr(value, "item") else np.asarray(value, object).item()
        if not isinstance(element, str | bytes):
            return float(element.item() if hasattr(element, "item") else element)
    shape = f" and shape {tuple(value.shape)}" if getattr(value, "shape", None) else ""
    raise NotANumber(f"{name} of type {type(value).__name__}{shape}, which is not one number")


def write_row(arrays: Any, row: int, observation: Any, name: str = "an observation") -> None:
    if not isinstance(arrays, np.ndarray):
        for key in arrays if isinstance(arrays, dict) else range(len(arrays)):
            try:
                part = observation[key]
            except (LookupError, TypeError):
                raise BadValue(f"{name} with no part {key!r}, which its space has") from None
            write_row(arrays[key], row, part, f"{name} whose part {key!r} is one")
        return
    shape, problem = arrays.shape[1:], None
    try:
        array = np.asarray(observation)
    except (TypeError, ValueError, RuntimeError):
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        problem = f"type {type(observation).__name__}"
    # NumPy would repeat a smaller array to fill the row, and cut fractions off.
    elif array.shape != shape and array.squeeze().shape != tuple(n for n in shape if n != 1):
        problem = f"shape {array.shape}"
    elif array.dtype.kind == "f" and arrays.dtype.kind != "f" and (array % 1).any():
        problem = f"{array.dtype} with fractions"
    if problem:
        raise BadValue(f"{name} of {problem}, where its space has {arrays.dtype} of shape {shape}")
    arrays[row] = array.reshape(shape)


def write_all(arrays: Any, observations: Any) -> None:
    """A vector env's observations, which are one row of the arrays seen as a batch of batches."""

    def widened(part: Any) -> Any:
        if isinstance(part, np.ndarray):
            return part[None]
        if isinstance(part, dict):
            return {key: widened(each) for key, each in part.items()}
        return tuple(map(widened, part))

    write_row(widened(arrays), 0, observations, "a batch of observations")


def leaves(arrays: Any) -> Iterator[NDArray[Any]]:
    if isinstance(arrays, np.ndarray):
        yield arrays
    else:
        for part in arrays.values() if isinstance(arrays, dict) else arrays:
            yield from leaves(part)


def check_finite(arrays: Any, row: int, name: str) -> None:
    for array in leaves(arrays):
        if array.dtype.kind == "f" and not np.isfinite(array[row]).all():
            raise NotFinite(
                f"{name} with {'NaN' if np.isnan(array[row]).any() else 'infinity'} in it"
            )


def check_choices(space: Space, arrays: Any, rows: int | slice) -> None:
    """A network has no input for a choice that its space does not have."""
    for (path, part), array in zip(parts(space), leaves(arrays), strict=True):
        if isinstance(part, spaces.Discrete | spaces.MultiDiscrete):
            count = part.n if isinstance(part, spaces.Discrete) else part.nvec
            found = np.asarray(array[rows], np.int64)
            if (outside := (found < part.start) | (found - part.start >= count)).any():
                raise BadValue(f"{found[outside][0]}, where {describe('observation', path, part)}")
