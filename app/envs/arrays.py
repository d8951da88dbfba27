"""The arrays that envs write each step into: one row an env, in memory that may be shared."""

import contextlib
import math
import mmap
import os
import tempfile
from collections.abc import Callable
from types import EllipsisType

import numpy as np
from gymnasium import spaces
from numpy.typing import DTypeLike

from ..errors import RequestError
from ..trees import Array, Tree, tree_leaves, tree_map
from .spaces import Space as Space
from .spaces import describe, observation_refusal, parts

_ALIGNMENT = 64
_ACTION_TYPES = (np.float32, np.float64, np.int64)


def anonymous_file() -> int:
    """Open shared memory that has no name: none is left behind, and /dev/shm does not limit it."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("berth-envs")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class StepArrays:
    """The observations, rewards, dones and actions of one step, with a row for each env.

    With `fd`, they are in shared memory: processes that pass the same arguments see the same data.
    """

    def __init__(self, observations: Space, actions: Space, n_envs: int, fd: int | None) -> None:
        if any(part.shape is None or part.dtype is None for _, part in parts(observations)):
            raise RequestError(f"In this env, {observation_refusal(observations)}")
        size = 0

        def measure(shape: tuple[int, ...], dtype: DTypeLike) -> None:
            nonlocal size
            size += n_envs * math.prod(shape) * np.dtype(dtype).itemsize
            size += -size % _ALIGNMENT

        def place(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
            array: Array = np.ndarray((n_envs, *shape), dtype, memory, size)
            measure(shape, dtype)
            return array

        _lay_out(observations, actions, measure)
        if fd is not None:
            os.ftruncate(fd, size)
        memory = bytearray(size) if fd is None else mmap.mmap(fd, size)
        size = 0
        arrays = _lay_out(observations, actions, place)
        self.observations, self.rewards, self.dones, self.current_env, room = arrays
        # Envs get actions in the type that the learner chose, which need not be the space's.
        self.actions: dict[str, Array] = {
            np.dtype(t).char: np.ndarray(room.shape, t, room) for t in _ACTION_TYPES
        }

    def finite_probes(self, rows: slice) -> list[tuple[Callable[[Array], object], Array]]:
        """Return pairs `(dot, zeros)`: `dot(zeros)` is NaN if an observation is not finite.

        A product with zeros is the quickest way to tell, and the check runs at every step.
        """
        floats = [
            a[rows].reshape(-1) for a in tree_leaves(self.observations) if a.dtype.kind == "f"
        ]
        return [(array.dot, np.zeros_like(array)) for array in floats]


def _lay_out(observations: Space, actions: Space, make: Callable[..., Tree]) -> tuple[Tree, ...]:
    def nest(space: Space) -> Tree:
        if isinstance(space, spaces.Dict):
            return {key: nest(part) for key, part in space.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(map(nest, space))
        return make(space.shape, space.dtype)

    rewards = make((), np.float32)
    dones = make((), np.bool_)
    # A group writes in its first row which env it is running, so that a crash can be traced to it.
    current_env = make((), np.int32)
    return nest(observations), rewards, dones, current_env, make(actions.shape or (), np.float64)


def copy_of(arrays: Tree, rows: int | EllipsisType = ...) -> Tree:
    """Copy `rows` (by default all) of an array, or of each array in nested dicts and tuples."""
    if isinstance(arrays, np.ndarray):
        return arrays.copy() if rows is ... else arrays[rows].copy()
    return tree_map(lambda part: part[rows].copy(), arrays)


class BadValue(Exception):
    """An env returned a value that cannot be used. The message completes "Env N returned ..."."""

    remedy = "Make it return what its observation_space declares, or declare what it returns."


class NotFinite(BadValue):
    """An observation or a reward holds NaN or infinity."""


class NotANumber(BadValue):
    """A reward, or a terminated or truncated flag, is not a single number."""

    remedy = "Make its step return one number as the reward, and one bool as each flag."


def as_number(value: Tree, name: str) -> float:
    """Convert a number, or an array, tensor or list with one element, to a float."""
    with contextlib.suppress(TypeError, ValueError, RuntimeError, OverflowError):
        element = value.item() if hasattr(value, "item") else np.asarray(value, object).item()
        if not isinstance(element, str | bytes):
            return float(element.item() if hasattr(element, "item") else element)
    shape = f" and shape {tuple(value.shape)}" if getattr(value, "shape", None) else ""
    raise NotANumber(f"{name} of type {type(value).__name__}{shape}, which is not one number")


def write_row(arrays: Tree, row: int, observation: Tree, name: str = "an observation") -> None:
    """Write one env's observation into its row, or raise `BadValue` if it does not fit."""
    if not isinstance(arrays, np.ndarray):
        for key in arrays if isinstance(arrays, dict) else range(len(arrays)):
            try:
                part = observation[key]
            except (LookupError, TypeError):
                raise BadValue(f"{name} with no part {key!r}, which its space has") from None
            write_row(arrays[key], row, part, f"{name} whose part {key!r} is one")
        return
    shape = arrays.shape[1:]
    problem = None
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


def write_all(arrays: Tree, observations: Tree) -> None:
    """Write a vector env's observations into all rows, with the checks of `write_row`."""
    write_row(tree_map(lambda part: part[None], arrays), 0, observations, "a batch of observations")


def check_finite(arrays: Tree, row: int, name: str) -> None:
    """Raise `NotFinite` if the row holds NaN or infinity."""
    for array in tree_leaves(arrays):
        if array.dtype.kind == "f" and not np.isfinite(array[row]).all():
            found = "NaN" if np.isnan(array[row]).any() else "infinity"
            raise NotFinite(f"{name} with {found} in it")


def check_choices(space: Space, arrays: Tree, rows: int | slice = slice(None)) -> None:
    """Raise `BadValue` for a discrete observation out of range, which a network cannot encode."""
    for (path, part), array in zip(parts(space), tree_leaves(arrays), strict=True):
        if isinstance(part, spaces.Discrete | spaces.MultiDiscrete):
            count = part.n if isinstance(part, spaces.Discrete) else part.nvec
            found = np.asarray(array[rows], np.int64)
            if (outside := (found < part.start) | (found - part.start >= count)).any():
                raise BadValue(f"{found[outside][0]}, where {describe('observation', path, part)}")
