import io
import json
import pickle
import tracemalloc
import zipfile

import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from berth.errors import RequestError
from berth.stored.checkpoints import Bulk, Checkpoints, read_archive, write_archive

plain = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
numeric = st.sampled_from([np.uint8, np.int64, np.bool_]).flatmap(
    lambda dtype: arrays.arrays(dtype, arrays.array_shapes(min_dims=0, min_side=0))
)
states = st.recursive(
    plain | numeric | st.floats(allow_nan=False, width=32).map(np.float32),
    lambda inner: (
        st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text() | st.integers(), inner)
    ),
    max_leaves=8,
)


@given(states)
def test_a_state_comes_back_as_it_was(state):
    file = io.BytesIO()
    write_archive(file, state)
    assert repr(read_archive(file)) == repr(state)


def test_a_bulk_array_is_never_held_twice(tmp_path):
    large, target = np.arange(2**24).reshape(-1, 4), np.zeros((2**22 + 5, 4), int)
    tracemalloc.start()
    with (tmp_path / "a.zip").open("wb") as file:
        write_archive(file, Bulk(large))
    read_archive(tmp_path / "a.zip").read_into(target)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert data_equivalence(target[: len(large)], large, exact=True)
    assert peak < large.nbytes / 2


def test_pickled_code_is_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("state.json", json.dumps({"array": "0.npy"}))
        with archive.open("0.npy", "w") as member:
            np.save(member, np.array([Trap()]))
    with pytest.raises(ValueError, match="allow_pickle"):
        read_archive(tmp_path / "a.zip")
    assert not (tmp_path / "ran").exists()


def test_the_store_keeps_the_newest_and_refuses_what_it_cannot_trust(tmp_path):
    store = Checkpoints(tmp_path)
    store.write_config({})
    for step in (8, 9, 10):
        store.save(step, {"step": step}, keep=2)
    assert ([int(f.stem) for f in store.files()], store.latest()["step"]) == ([10, 9], 10)
    store.save(11, {"format": 3}, keep=2)
    with pytest.raises(RequestError, match="Upgrade Berth"):
        store.latest()
    for file in store.files():
        file.write_bytes(pickle.dumps("rubbish"))
    with pytest.raises(RequestError, match="Every checkpoint"):
        store.latest()
