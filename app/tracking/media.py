"""What can be logged besides numbers, in forms that need no torch."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Histogram:
    values: NDArray[np.float64]  # finite, and at least one


@dataclass(frozen=True)
class Picture:
    pixels: NDArray[np.uint8]  # height, width, and RGB or RGBA


@dataclass(frozen=True)
class Clip:
    gif: bytes


@dataclass(frozen=True)
class Hyperparameters:
    values: dict[str, bool | float | str | None]
    metrics: tuple[str, ...]  # those that TensorBoard shows beside them


Media = str | Histogram | Picture | Clip | Hyperparameters
