"""Statistics of runs' scores and their intervals, each over an array's last axis.

Those over several envs follow Agarwal et al. (2021), "Deep Reinforcement Learning at the Edge of
the Statistical Precipice". They take an array for each env, and weigh every env the same.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .intervals import RESAMPLES, ByEnv, Floats, share_interval, stratified_interval


def mean(values: ArrayLike) -> Any:
    """Return the mean."""
    return np.mean(np.asarray(values), axis=-1)


def interquartile_mean(values: ArrayLike) -> Any:
    """Return the mean without the lowest and highest quarters, each rounded down as in rliable."""
    ordered = np.sort(values, axis=-1)
    count = ordered.shape[-1]
    return mean(ordered[..., count // 4 : count - count // 4])


def interval(
    values: ArrayLike,
    statistic: Callable[[Floats], Floats],
    resamples: int = RESAMPLES,
    *,
    rate: bool = False,
) -> Any:
    """Return the ends of the statistic's 95% interval, or None for one value or equal ones.

    With `rate`, the values lie from 0 to 1. Values that are all 0 or 1 are taken for a rate.
    """
    ends = band(np.asarray(values, float), statistic, resamples, rate=rate)
    if np.isnan(ends).all():
        return None
    return ends.tolist()


def band(
    scores: Floats, statistic: Callable[[Floats], Floats], resamples: int, *, rate: bool = False
) -> Floats:
    """Do as `interval` does for each row: the lower ends, then the upper, and NaN for none."""
    count = scores.shape[-1]
    if count < 2 or not np.isfinite(scores).all():
        return np.full((2, *scores.shape[:-1]), np.nan)
    trimmed = statistic is interquartile_mean and count >= 4
    ends = stratified_interval(
        [scores], lambda drawn: statistic(drawn[0]), resamples, trimmed=trimmed
    )
    binary = np.isin(scores, (0, 1)).all(axis=-1)
    if not rate and not binary.all():
        return ends
    low, high = share_interval(mean(scores), [count])
    if statistic is interquartile_mean:  # which goes from 0 to 1 as the rate goes from 1/4 to 3/4
        low = np.minimum(low, 2 * low - 0.5)
        high = np.maximum(high, 2 * high - 0.5)
    return np.clip(np.where(binary, [low, high], ends), 0, 1)


def overall_iqm(scores: ByEnv) -> Any:
    """Return the interquartile mean of all runs on all envs."""
    pooled = np.concatenate(scores, axis=-1)
    counts = [each.shape[-1] for each in scores]
    if len(set(counts)) == 1:
        return interquartile_mean(pooled)
    # Each run counts for its share of its env, and a run on a quartile for the part that is within.
    order = np.argsort(pooled, axis=-1)
    weights = np.repeat([1 / count / len(counts) for count in counts], counts)[order]
    ends = np.cumsum(weights, axis=-1)
    within = np.clip(ends, 0.25, 0.75) - np.clip(ends - weights, 0.25, 0.75)
    return 2 * (np.take_along_axis(pooled, order, axis=-1) * within).sum(axis=-1)


def overall_mean(scores: ByEnv) -> Any:
    """Return the mean of the envs' means."""
    return np.mean(list(map(mean, scores)), axis=0)


def overall_median(scores: ByEnv) -> Any:
    """Return the median of the envs' means."""
    return np.median(list(map(mean, scores)), axis=0)


def optimality_gap(scores: ByEnv) -> Any:
    """Return by how much runs fall short of a score of 1, on average."""
    return 1 - overall_mean([np.minimum(each, 1) for each in scores])


def above(scores: ByEnv, thresholds: Floats) -> list[Floats]:
    """Mark the runs above each threshold. The `overall_mean` of that is a performance profile."""
    return [(each > thresholds[:, None]).astype(float) for each in scores]


def probability_of_improvement(both: ByEnv) -> Any:
    """Return the chance that a run of one method beats one of another, on an env drawn at random.

    `both` has the first method's scores on each env, and then the second's. A tie counts half.
    """
    chances = []
    for ours, theirs in zip(both[: len(both) // 2], both[len(both) // 2 :], strict=True):
        signs = (mean(np.sign(ours[..., [n]] - theirs)) for n in range(ours.shape[-1]))
        chances.append((1 + sum(signs) / ours.shape[-1]) / 2)
    return np.mean(chances, axis=0)


def improvement_interval(both: ByEnv) -> Floats:
    """Return the interval of `probability_of_improvement`.

    On an env, that varies no more than a share of as many trials as the smaller side has runs.
    """
    half = len(both) // 2
    counts = [min(len(x), len(y)) for x, y in zip(both[:half], both[half:], strict=True)]
    if min(counts) < 2:
        return np.full(2, np.nan)
    return share_interval(probability_of_improvement(both), counts)
