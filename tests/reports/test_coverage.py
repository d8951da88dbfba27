"""How often each kind of 95% interval holds the true value. `pytest -s` prints the figures."""

import math

import numpy as np
import pytest

from berth.reports import statistics
from berth.reports.aggregate import STATISTICS
from berth.reports.intervals import RESAMPLES, share_interval, stratified_interval
from berth.reports.statistics import band, interquartile_mean, mean

LEAST = 0.92
SIZES = range(3, 11)
SCORES = {
    "normal": lambda random, shape: random.normal(size=shape),
    "skewed": lambda random, shape: random.exponential(size=shape),
    "at a ceiling": lambda random, shape: np.minimum(random.normal(size=shape), 0.3),
    "two modes": lambda random, shape: random.normal(4 * random.integers(2, size=shape)),
}


def covered(ends, truth):
    """The share that hold it, of the intervals that there are."""
    low, high = ends
    return ((low <= truth) & (truth <= high)).sum() / np.isfinite(low).sum()


def check(name, shares):
    print(f"\n{name}: {min(shares):.3f} to {max(shares):.3f}")
    assert min(shares) >= LEAST


@pytest.mark.slow
@pytest.mark.parametrize("statistic", [mean, interquartile_mean])
@pytest.mark.parametrize("kind", SCORES)
def test_a_groups_or_an_evaluations_interval(kind, statistic):
    random = np.random.default_rng(0)
    truth = statistic(SCORES[kind](random, 10**5))
    shares = []
    for size in (3, 4, 5, 10):
        batches = SCORES[kind](random, (20, 30, size))
        ends = np.hstack([band(scores, statistic, RESAMPLES) for scores in batches])
        shares.append(covered(ends, truth))
    check(f"{statistic.__name__}, {kind}", shares)
    assert kind != "normal" or np.mean(shares) < 0.995  # and it is not wide for no reason


def test_a_curves_band():
    random = np.random.default_rng(0)
    bands = [band(random.normal(size=(500, size)), mean, 500) for size in SIZES]
    check("bands", [covered(ends, 0) for ends in bands])


@pytest.mark.slow
@pytest.mark.parametrize("key", STATISTICS)
@pytest.mark.parametrize("kind", ["normal", "skewed"])
def test_the_aggregate(kind, key):
    random = np.random.default_rng(0)
    name, statistic = STATISTICS[key]

    def scores(shape):
        envs = [(0.2, 0.05), (0.5, 0.2), (0.9, 0.3)]
        return [level + spread * SCORES[kind](random, shape) for level, spread in envs]

    truth = statistic(scores(10**5))
    found = [stratified_interval(scores((500, size)), statistic, 200) for size in (3, 5, 10)]
    check(f"the aggregate's {name}, {kind}", [covered(ends, truth) for ends in found])


@pytest.mark.parametrize("statistic", [mean, interquartile_mean])
def test_scores_that_are_0_or_1(statistic):
    """Worked out, and not drawn: the chance of each number of successes is known."""
    shares = []
    for size in SIZES:
        outcomes = np.tri(size + 1, size, -1)  # row k has k successes
        low, high = np.transpose([statistics.interval(row, statistic) for row in outcomes])
        for rate in np.linspace(0.005, 0.995, 199):
            truth = rate if statistic is mean else np.clip(2 * rate - 0.5, 0, 1)
            holding = np.flatnonzero((low <= truth) & (truth <= high))
            shares.append(
                sum(math.comb(size, k) * rate**k * (1 - rate) ** (size - k) for k in holding)
            )
    check(f"{statistic.__name__}, 0 or 1", shares)


def test_the_band_of_a_success_rate():
    random = np.random.default_rng(0)
    shares = []
    for rate in (0.05, 0.5, 0.8, 0.98):
        for size in (3, 5, 10):
            rates = random.binomial(10, rate, (500, size)) / 10
            shares.append(covered(band(rates, mean, 500, rate=True), rate))
    check("success rates", shares)


def test_a_profiles_band():
    random = np.random.default_rng(0)
    shares = []
    for rates in ([0.5], [0.97], [0.1, 0.9], [0.02, 0.02, 0.3]):
        for size in SIZES:
            counts = [size, 10, 5][: len(rates)]
            above = (random.binomial(counts, rates, (2000, len(rates))) / counts).mean(axis=1)
            shares.append(covered(share_interval(above, counts), np.mean(rates)))
    check("profiles", shares)


def test_the_probability_of_improvement():
    random = np.random.default_rng(0)
    shares = []
    for lead, spread in ((0, 1), (1, 1), (3, 1), (1, 0)):
        truth = (1 + math.erf(lead / math.sqrt(2 * (1 + spread**2)))) / 2
        for size in (3, 5, 10):
            ours = random.normal(lead, 1, (1000, size))
            theirs = random.normal(0, spread, (1000, size))
            chances = statistics.probability_of_improvement([ours, theirs])
            ends = share_interval(chances, [size])
            assert (ends[:, 0] == statistics.improvement_interval([ours[0], theirs[0]])).all()
            shares.append(covered(ends, truth))
    check("improvement", shares)
