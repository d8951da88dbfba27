import numpy as np
import pytest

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
