"""The arrays that envs write each step into: one row an env, in memory that may be shared."""

import math
import mmap
import os
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import DTypeLike, NDArray

from app.envs.spaces import Space as Space
from app.envs.spaces import observation_refusal, parts
from app.errors import RequestError

_ALIGNMENT = 64
_ACTION_TYPES = (np.float32, np.float64, np.int64)


def anonymous_file() -> int:
    """Shared memory with no name, so none is left behind, and no size limit from /dev/shm."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("berth-envs")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class StepArrays:
    def __init__(self, observations: Space, actions: Space, n_envs: int, fd: int | None) -> None:
        """With `fd`, every process that passes the same arguments sees the same arrays."""
        if any(part.shape is None or part.dtype is None for _, part in parts(observations)):
            raise RequestError(f"In this env, {observation_refusal(observations)}")
        size = 0

        def measure(shape: tuple[int, ...], dtype: DTypeLike) -> None:
            nonlocal size
            size += n_envs * math.prod(shape) * np.dtype(dtype).itemsize
            size += -size % _ALIGNMENT

        def place(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
            array: NDArray[Any] = np.ndarray((n_envs, *shape), dtype, memory, size)
            measure(shape, dtype)
            return array

        _lay_out(observations, actions, measure)
        if fd is not None:
            os.ftruncate(fd, size)
        memory = bytearray(size) if fd is None else mmap.mmap(fd, size)
        size = 0
        self.observations, self.rewards, self.dones, self.at_work, room = _lay_out(
            observations, actions, place
        )
        # Envs get actions in the type that the learner chose, which need not be the space's.
        self.actions: dict[str, NDArray[Any]] = {
            np.dtype(t).char: np.ndarray(room.shape, t, room) for t in _ACTION_TYPES
        }


def _lay_out(observations: Space, actions: Space, make: Callable[..., Any]) -> tuple[Any, ...]:
    def nest(space: Space) -> Any:
        if isinstance(space, spaces.Dict):
            return {key: nest(part) for key, part in space.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(map(nest, space))
        return make(space.shape, space.dtype)

    rewards, dones = make((), np.float32), make((), np.bool_)
    # In a group's first row, the env that it is busy with: all that a crash leaves to go by.
    at_work = make((), np.int32)
    return nest(observations), rewards, dones, at_work, make(actions.shape or (), np.float64)


def copy_of(arrays: Any, rows: Any = ...) -> Any:
    if isinstance(arrays, np.ndarray):
        return arrays[rows].copy()
    if isinstance(arrays, dict):
        return {key: copy_of(part, rows) for key, part in arrays.items()}
    return tuple(copy_of(part, rows) for part in arrays)
