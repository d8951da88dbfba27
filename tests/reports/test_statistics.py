import numpy as np
import pytest

from berth.reports import statistics
from berth.reports.statistics import interquartile_mean, interval, mean


@pytest.mark.parametrize(
    ("values", "expected"),
    [([7], 7), ([1, 2, 9], 4), ([100, 1, 2, 3], 2.5), ([8, 1, 3, 900, 5, 2, 6, -40], 4)],
)
def test_the_interquartile_mean(values, expected):
    assert interquartile_mean(values) == expected


def test_intervals_against_resamples_counted_on_paper():
    assert interval([5], mean) is None
    # Of the 27 resamples of three values, one is all the lowest: 3.7%, past the 2.5% mark.
    assert interval([3, 0, 9], mean) == [0, 9]
    # The mean of five draws from {0, 0, 0, 0, 10} is 0 with chance 33%, at most 4 with 94.2% and
    # at most 6 with 99.3%. Their IQM is 0, 10/3 or 20/3 with at most 1, 2 or 3 tens.
    assert interval([0, 0, 10, 0, 0], mean) == [0, 6]
    assert interval([0, 0, 10, 0, 0], interquartile_mean) == pytest.approx([0, 20 / 3])


def test_a_large_sample_has_the_normal_interval():
    half = 1.96 * np.std(range(5000)) / 5000**0.5
    assert interval(range(5000), mean) == pytest.approx([2499.5 - half, 2499.5 + half], abs=4)


def test_each_row_has_its_own_interval():
    assert interval([[3, 0, 9], [1, 1, 1]], mean) == [[0, 1], [9, 1]]


# Seven runs on each of five envs, in tenths. The expected figures are those of rliable 1.2.0.
X = [[7, 4, 9, 9, 1, 6, 2], [8, 7, 8, 2, 6, -2, 5], [6, 12, 7, 5, 3, 5, 4], [4, 5, 4, 0, 8, 7, 4]]
Y = [[2, 5, 0, 8, 7, 6, 4], [5, 5, 8, 1, 5, 3, 8], [8, 1, 5, 5, 7, 5, 9], [3, 5, 3, 7, 10, 1, 0]]
X, Y = np.array([*X, [5, 5, 7, 2, 8, 7, 11]]) / 10, np.array([*Y, [5, 10, 12, 4, 3, 3, 2]]) / 10


@pytest.mark.parametrize(
    ("statistic", "strata", "value", "ends"),
    [
        (statistics.overall_iqm, [*X], 0.5578947368421051, [0.463, 0.653]),
        (statistics.overall_mean, [*X], 0.5457142857142857, [0.451, 0.637]),
        (statistics.overall_median, [*X], 0.5428571428571429, [0.429, 0.671]),
        (statistics.optimality_gap, [*X], 0.46285714285714297, [0.377, 0.554]),
        (statistics.probability_of_improvement, [*X, *Y], 0.5591836734693878, [0.42, 0.7]),
    ],
)
def test_against_rliable(statistic, strata, value, ends):
    assert statistic(strata) == pytest.approx(value, rel=1e-14)
    found = statistics.stratified_interval(strata, statistic, 5000)
    assert found == pytest.approx(ends, abs=0.016)
    assert found == statistics.stratified_interval([s[::-1] for s in strata], statistic, 5000)


def test_a_performance_profile_against_rliable():
    marked = statistics.above(X, np.array([0.3, 0.7, 1]))
    assert statistics.overall_mean(marked) * 35 == pytest.approx([28, 8, 2])
    band = statistics.stratified_interval(marked, statistics.overall_mean)
    assert np.allclose(band, [[0.657, 0.114, 0], [0.914, 0.371, 0.143]], atol=1.01 / 35)


def test_an_env_with_more_seeds_weighs_no_more():
    few, many = np.array([0.0, 0.2]), np.array([0.6, 1.0] * 10)
    for statistic in (statistics.overall_iqm, statistics.overall_mean, statistics.optimality_gap):
        assert statistic([few, many]) == pytest.approx(statistic([few, many[:2]]))
