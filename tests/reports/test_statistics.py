import numpy as np
import pytest

from berth.reports import statistics
from berth.reports.intervals import share_interval, stratified_interval, student_quantile
from berth.reports.statistics import interquartile_mean, interval, mean


@pytest.mark.parametrize(
    ("values", "expected"),
    [([7], 7), ([1, 2, 9], 4), ([100, 1, 2, 3], 2.5), ([8, 1, 3, 900, 5, 2, 6, -40], 4)],
)
def test_the_interquartile_mean(values, expected):
    assert interquartile_mean(values) == expected


def test_students_t_against_its_table():
    table = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 9: 2.262, 30: 2.042, 1000: 1.962}
    assert {freedom: round(student_quantile(freedom), 3) for freedom in table} == table


def test_symmetric_scores_get_students_interval_and_a_margin_and_skewed_ones_a_longer_side():
    half = 2.776 * np.std([2, 3, 4, 5, 6], ddof=1) / 5**0.5 * (1 + 1 / 5)
    assert interval([2, 3, 4, 5, 6], mean) == pytest.approx([4 - half, 4 + half], abs=0.03 * half)
    low, high = interval([2, 2, 3, 3, 10], mean)
    assert high - 4 > 1.3 * (4 - low)


@pytest.mark.parametrize("values", [[5], [500] * 10, [0.1] * 3, [1, 2, np.nan], [1, 2, np.inf]])
def test_there_is_no_interval_without_a_spread_to_go_by(values):
    assert interval(values, mean) is None and interval(values, interquartile_mean) is None


def test_a_rate_has_an_interval_though_all_succeed_and_stays_within_its_bounds():
    assert interval([1] * 10, mean) == pytest.approx([0.6555, 1], abs=1e-4)
    assert interval([0] * 10, mean) == pytest.approx([0, 0.3445], abs=1e-4)
    assert interval([0.7, 0.9, 1], mean, rate=True)[1] == 1
    assert share_interval(81 / 263, [263]) == pytest.approx([0.2535, 0.3682], abs=1e-4)


def test_a_large_sample_has_the_normal_interval():
    half = 1.96 * np.std(range(5000)) / 5000**0.5
    assert interval(range(5000), mean) == pytest.approx([2499.5 - half, 2499.5 + half], abs=4)


def test_each_row_has_its_own_interval():
    first, second, tied = np.transpose(interval([[3, 0, 9], [2, 4, 5], [7, 7, 7]], mean))
    assert first == pytest.approx(interval([3, 0, 9], mean))
    assert second == pytest.approx(interval([2, 4, 5], mean))
    assert np.isnan(tied).all()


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
    ],
)
def test_rliables_values_with_intervals_that_hold_its_own(statistic, strata, value, ends):
    assert statistic(strata) == pytest.approx(value, rel=1e-14)
    found = stratified_interval(strata, statistic, 5000)
    assert found[0] < ends[0] and ends[1] < found[1] and np.ptp(found) < 1.4 * np.ptp(ends)
    assert found == pytest.approx(stratified_interval([s[::-1] for s in strata], statistic, 5000))


def test_the_probability_of_improvement_against_rliable():
    chance = statistics.probability_of_improvement([*X, *Y])
    assert chance == pytest.approx(0.5591836734693878, rel=1e-14)
    low, high = statistics.improvement_interval([*X, *Y])
    assert 0.37 < low < 0.42 and 0.7 < high < 0.75  # rliable's is from 0.42 to 0.7


def test_a_performance_profile_against_rliable():
    marked = statistics.above(X, np.array([0.3, 0.7, 1]))
    assert statistics.overall_mean(marked) * 35 == pytest.approx([28, 8, 2])


def test_an_env_with_more_seeds_weighs_no_more():
    few, many = np.array([0.0, 0.2]), np.array([0.6, 1.0] * 10)
    for statistic in (statistics.overall_iqm, statistics.overall_mean, statistics.optimality_gap):
        assert statistic([few, many]) == pytest.approx(statistic([few, many[:2]]))
