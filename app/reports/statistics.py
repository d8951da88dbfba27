"""Means, interquartile means and their bootstrap intervals, each over an array's last axis."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
_RESAMPLES = 2000


def mean(values: ArrayLike) -> Any:
    """Return the mean."""
    return np.mean(np.asarray(values), axis=-1)


def interquartile_mean(values: ArrayLike) -> Any:
    """Return the mean without the lowest and highest quarters, each rounded down as in rliable."""
    ordered = np.sort(values, axis=-1)
    count = ordered.shape[-1]
    return mean(ordered[..., count // 4 : count - count // 4])


def interval(
    values: ArrayLike, statistic: Callable[[Floats], Floats], resamples: int = _RESAMPLES
) -> Any:
    """Return both ends of the 95% percentile-bootstrap interval, or None for a single value."""
    ordered = np.sort(values, axis=-1)  # so that their order makes no difference
    count = ordered.shape[-1]
    if count < 2:
        return None
    random = np.random.default_rng(0)
    # In batches, to bound the memory.
    batches = np.array_split(np.arange(resamples), 1 + ordered.size * resamples // 2**22)
    drawn = [statistic(ordered[..., random.integers(count, size=(len(b), count))]) for b in batches]
    return np.percentile(np.concatenate(drawn, -1), [2.5, 97.5], axis=-1).tolist()
