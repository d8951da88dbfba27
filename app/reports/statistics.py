"""Means, interquartile means and their bootstrap intervals, each over an array's last axis."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

_RESAMPLES = 2000


def mean(values: ArrayLike) -> Any:
    return np.mean(np.asarray(values), axis=-1)


def interquartile_mean(values: ArrayLike) -> Any:
    """Without the lowest and the highest quarter, each rounded down, as rliable has it."""
    ordered = np.sort(values, axis=-1)
    count = ordered.shape[-1]
    return mean(ordered[..., count // 4 : count - count // 4])


def interval(
    values: ArrayLike, statistic: Callable[[NDArray[Any]], Any], resamples: int = _RESAMPLES
) -> Any:
    """The two ends of the 95% percentile-bootstrap interval; None for a single value."""
    ordered = np.sort(values, axis=-1)  # so that their order makes no difference
    count = ordered.shape[-1]
    if count < 2:
        return None
    random = np.random.default_rng(0)
    # In batches, to bound the memory.
    batches = np.array_split(np.arange(resamples), 1 + ordered.size * resamples // 2**22)
    drawn = [statistic(ordered[..., random.integers(count, size=(len(b), count))]) for b in batches]
    return np.percentile(np.concatenate(drawn, -1), [2.5, 97.5], axis=-1).tolist()
