"""Statistics of runs' scores and their bootstrap intervals, each over an array's last axis.

Those over several envs follow Agarwal et al. (2021), "Deep Reinforcement Learning at the Edge of
the Statistical Precipice". They take an array for each env, and weigh every env the same.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
ByEnv = Sequence[Floats]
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
    scores = np.asarray(values, float)
    return stratified_interval([scores], lambda drawn: statistic(drawn[0]), resamples)


def stratified_interval(
    strata: ByEnv, statistic: Callable[[ByEnv], Floats], resamples: int = _RESAMPLES
) -> Any:
    """Return a 95% interval from resampling each stratum by itself, or None if none can vary."""
    if all(stratum.shape[-1] < 2 for stratum in strata):
        return None
    ordered = [np.sort(stratum, axis=-1) for stratum in strata]  # so that order makes no difference
    random = np.random.default_rng(0)

    def draw(stratum: Floats, times: int) -> Floats:
        return stratum[..., random.integers(count := stratum.shape[-1], size=(times, count))]

    # In batches, to bound the memory.
    size = sum(stratum.size for stratum in ordered) * resamples
    batches = np.array_split(np.arange(resamples), min(resamples, 1 + size // 2**22))
    drawn = [statistic([draw(stratum, len(batch)) for stratum in ordered]) for batch in batches]
    return np.percentile(np.concatenate(drawn, -1), [2.5, 97.5], axis=-1).tolist()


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
