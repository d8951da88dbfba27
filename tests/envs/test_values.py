import re

import numpy as np
import pytest

from berth.envs.arrays import BadValue, write_row

IMAGES, PARTS = np.zeros((2, 3, 3), np.uint8), {"a": np.zeros((2, 1)), "b": np.zeros(2, int)}


@pytest.mark.parametrize(
    ("arrays", "observation", "message"),
    [
        (IMAGES, np.ones(3), "of shape (3,)"),
        (IMAGES, np.full((3, 3), 0.5), "of float64 with fractions"),
        (IMAGES, None, "of type NoneType"),
        (IMAGES, (np.ones((3, 3)), {}), "of type tuple"),
        (PARTS, {"a": [1]}, "with no part 'b'"),
        (PARTS, {"a": [1], "b": "left"}, "part 'b' is one of type str"),
    ],
)
def test_an_observation_that_does_not_fit_is_described(arrays, observation, message):
    with pytest.raises(BadValue, match=re.escape(message)):
        write_row(arrays, 0, observation)


def test_one_that_loses_nothing_is_taken():
    write_row(PARTS, 1, {"a": 0.5, "b": np.array([2.0])})
    assert (PARTS["a"][1].tolist(), PARTS["b"][1]) == ([0.5], 2)
