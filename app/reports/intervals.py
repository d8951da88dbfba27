"""95% intervals that hold at a few seeds, where a percentile bootstrap's are far too narrow.

Each is over the last axis of its arrays, and has a first axis for its two ends. Both ends are NaN
where the scores say nothing about their own spread.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
ByEnv = Sequence[Floats]
Statistic = Callable[[ByEnv], Floats]

RESAMPLES = 2000
_LEVEL = 0.95
_NORMAL = 1.959964  # the quantile that Student's t tends to
_MOST_FREEDOM = 1000  # past which Student's t hardly changes
# A few scores show less skewness and bias than they have, by factors that simulation has set.
_LEAN = 3
_BIAS = 4  # it matters for a median of envs that nearly tie
_BATCH = 2**22  # values that are resampled at once


def stratified_interval(
    strata: ByEnv, statistic: Statistic, resamples: int = RESAMPLES, *, trimmed: bool = False
) -> Floats:
    """Return Student's t interval, with the standard error from resampling each stratum by itself.

    It is longer on the side that the resamples lean to, and on the side away from their bias. A few
    scores may also miss a tail altogether, so it has a margin of one part in as many. A `trimmed`
    mean of one stratum needs only the first of these, since resampling overstates its error.
    """
    value = np.asarray(statistic(strata))
    counts = np.array([stratum.shape[-1] for stratum in strata])
    if counts.min() < 2:
        return np.full((2, *value.shape), np.nan)
    drawn, means = _resample(strata, statistic, resamples)
    deviations = drawn - drawn.mean(axis=-1, keepdims=True)
    spread = deviations.std(axis=-1)
    varies = spread > 1e-12 * np.abs(drawn).max(axis=-1)
    deviations /= np.where(varies, spread, 1)[..., None]
    shares = _shares_of_variance(deviations, means)
    # Welch's degrees of freedom, and Bessel's correction of each stratum's part.
    freedom = 1 / (shares**2 / (counts - 1)).sum(axis=-1)
    error = spread * np.sqrt((shares * counts / (counts - 1)).sum(axis=-1))
    whole = np.clip(freedom + 1e-6, 1, _MOST_FREEDOM).astype(int)
    quantile = np.vectorize(student_quantile)(whole)
    lean = error * (deviations**3).mean(axis=-1) * (2 * quantile**2 + 1) / 6  # Cornish and Fisher's
    half = error * quantile
    bias = np.zeros_like(value)
    if not trimmed:
        half = half * (1 + 1 / (freedom + 1))
        lean = _LEAN * lean
        bias = _BIAS * (drawn.mean(axis=-1) - value)
    low = value - half + np.minimum(lean, 0) - np.maximum(bias, 0)
    high = value + half + np.maximum(lean, 0) - np.minimum(bias, 0)
    return np.where(varies, [low, high], np.nan)


def share_interval(share: ArrayLike, counts: Sequence[int]) -> Floats:
    """Return Wilson's interval, corrected for continuity, of a mean of shares of `counts` tries."""
    tries = len(counts) ** 2 / sum(1 / count for count in counts)
    ends = []
    for side in (-1, 1):
        moved = np.clip(np.asarray(share) + side * 0.5 / tries, 0, 1)
        half = _NORMAL * np.sqrt(tries * moved * (1 - moved) + _NORMAL**2 / 4)
        end = (tries * moved + _NORMAL**2 / 2 + side * half) / (tries + _NORMAL**2)
        ends.append(end.round(12))  # so that none of the tries gives 0, and all give 1
    return np.array(ends).clip(0, 1)


def ends_of(found: Floats) -> list[float] | None:
    """Return the ends of one interval as plain numbers, or None if there is no interval."""
    if not np.isfinite(found).all():
        return None
    return [float(end) for end in found]


@functools.cache
def student_quantile(freedom: int) -> float:
    """Return the t that Student's distribution stays within, either way, 95% of the time."""
    low = 0.0
    high = math.pi / 2
    for _ in range(40):
        angle = (low + high) / 2
        if _student_within(angle, freedom) < _LEVEL:
            low = angle
        else:
            high = angle
    return math.sqrt(freedom) * math.tan(high)


def _student_within(angle: float, freedom: int) -> float:
    """The chance that |t| is less than sqrt(freedom) * tan(angle), which is a finite series."""
    odd = freedom % 2
    term = math.sin(angle) * math.cos(angle) ** odd
    total = 0.0
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    if odd:
        return (angle + total) * 2 / math.pi
    return total


def _resample(strata: ByEnv, statistic: Statistic, resamples: int) -> tuple[Floats, Floats]:
    """The statistic of each resample (..., resample), and its means (..., stratum, resample)."""
    ordered = [np.sort(stratum, axis=-1) for stratum in strata]  # so that order makes no difference
    random = np.random.default_rng(0)

    def draw(stratum: Floats, pairs: int) -> Floats:
        # Each draw has its mirror image, so that symmetric scores get a symmetric interval.
        count = stratum.shape[-1]
        places = random.integers(count, size=(pairs, count))
        return stratum[..., np.concatenate([places, count - 1 - places])]

    pairs = resamples // 2
    size = sum(stratum.size for stratum in ordered) * resamples
    values = []
    means = []
    for batch in np.array_split(np.arange(pairs), min(pairs, 1 + size // _BATCH)):
        drawn = [draw(stratum, len(batch)) for stratum in ordered]
        values.append(statistic(drawn))
        means.append(np.stack([each.mean(axis=-1) for each in drawn], axis=-2))
    return np.concatenate(values, axis=-1), np.concatenate(means, axis=-1)


def _shares_of_variance(deviations: Floats, means: Floats) -> Floats:
    """How much of the statistic's variance follows each stratum's mean: (..., stratum)."""
    centred = means - means.mean(axis=-1, keepdims=True)
    covariances = (centred * deviations[..., None, :]).mean(axis=-1)
    tiny = np.finfo(float).tiny
    explained = covariances**2 / (centred.var(axis=-1) + tiny) + tiny
    shares: Floats = explained / explained.sum(axis=-1, keepdims=True)
    return shares
