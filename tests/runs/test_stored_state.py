"""Whatever a `state_dict()` may hold comes back from a checkpoint as it went in."""

import io
from collections import Counter, OrderedDict, defaultdict, deque

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from berth.runs.checkpoints import read_archive, write_archive
from berth.runs.stored_state import revived, stored

KEYS = st.none() | st.booleans() | st.integers() | st.text(max_size=3) | st.just("berth.kind")
LEAVES = KEYS | st.floats() | st.binary(max_size=3) | st.frozensets(st.integers(0, 3))
LEAVES |= st.sampled_from(
    [
        *(np.float32(0.1), np.arange(6, dtype=np.int8).reshape(2, 3), np.array(True)),
        *(torch.tensor(3), torch.ones(2, dtype=torch.bfloat16) / 3, torch.zeros(0, 2)),
        *(Counter("aab"), defaultdict(list, a=[1]), np.random.default_rng(0).bit_generator.state),
    ]
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(KEYS | st.tuples(KEYS), inner, max_size=3)
        | st.dictionaries(KEYS, inner, max_size=2).map(OrderedDict)
        | st.lists(inner, max_size=2).map(lambda items: deque(items, 5))
    ),
    max_leaves=8,
)


@given(VALUES)
def test_a_state_survives_the_archive(value):
    archive = io.BytesIO()
    write_archive(archive, stored(value))
    assert repr(revived(read_archive(archive))) == repr(value)


@pytest.mark.parametrize("value", [object(), np.array([None]), {"rng": np.random.default_rng()}])
def test_nothing_is_pickled(value):
    with pytest.raises(TypeError, match="not a plain value"):
        stored(value)
