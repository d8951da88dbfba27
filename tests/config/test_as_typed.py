"""A config means what was typed, and stays so when it is stored."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from berth.config.rules import checked_config
from berth.errors import RequestError, describe
from berth.hydra_adapter.request import CommandLine
from berth.hydra_adapter.storing import to_store
from berth.stored.typed_json import from_json, to_json
from tests.making import config

KEYS = st.booleans() | st.integers() | st.sampled_from(["1", "1e3", "!pairs", "!tuple", 0.5])
VALUES = st.recursive(
    KEYS | st.none() | st.binary(max_size=2),
    lambda inner: (
        st.lists(inner, max_size=2) | st.tuples(inner) | st.dictionaries(KEYS, inner, max_size=2)
    ),
    max_leaves=6,
)


@given(VALUES)
def test_storing_changes_no_value(value):
    assert repr(from_json(to_json(value).encode())) == repr(value)


@pytest.mark.parametrize(
    "typed", ["total_timesteps=100.000", "algo.n_steps='2.048'", "eval.every=10,000"]
)
def test_a_count_with_a_separator_is_refused(typed):
    with pytest.raises(RequestError, match="no point or comma"):
        config(typed)


def test_other_numbers_may_have_three_decimals():
    assert config("algo.gamma=1.000", "total_timesteps=100.0").algo.gamma == 1


@pytest.mark.parametrize(
    ("group", "text", "message"),
    [
        ("experiment", "seed: 1\ntotal_timesteps: 100.000", "line 2: total_timesteps: 100.000"),
        ("experiment", "eval: {episodes: 010}", "octal"),
        ("preset", "default:\n  n_timesteps: !!float 50.000", "line 2: n_timesteps"),
        ("preset", "default:\n  n_envs: 2\ngamma: 0.5", "line 3: gamma is in no env's entry"),
        ("preset", "default:\n  n_envs: 2\nenv_kwargs:\n  a: 1", "line 3: env_kwargs is in no"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, group, text, message):
    (tmp_path / "mine.yml").write_text(text)
    with pytest.raises(RequestError, match=message):
        config(f"{group}={tmp_path}/mine.yml")


def test_a_value_beside_the_entries_may_be_an_anchor(tmp_path):
    (tmp_path / "mine.yml").write_text("gamma: &g 0.5\ndefault:\n  gamma: *g")
    assert config(f"preset={tmp_path}/mine.yml").algo.gamma == 0.5


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("'Bearer ${oc.env:KEY}'", "Bearer made-up-key"),
        ("['${tracker.name}',{a:'${env.kwargs.first}'}]", ["local", {"a": "made-up-key"}]),
        ("'${oc.decode:${oc.env:BOTH}}'", {"key": "made-up-key"}),
        ("'${oc.env:UNSET,usual}'", "usual"),
    ],
)
def test_a_variable_is_stored_as_a_reference_and_read_by_the_job(
    monkeypatch, tmp_path, typed, value
):
    monkeypatch.setenv("KEY", "made-up-key")
    monkeypatch.setenv("BOTH", "{key: made-up-key}")
    monkeypatch.setenv("STEPS", "500")
    first = ("env.kwargs.first=${oc.env:KEY}", "total_timesteps=${oc.env:STEPS}")
    stored = to_store(CommandLine([*first, f"env.kwargs.it={typed}"]).compose())
    assert "made-up" not in repr(stored) and stored["total_timesteps"] == "500"
    assert checked_config(stored, tmp_path).env.kwargs["it"] == value
    assert describe(ValueError("made-up-key is wrong")) == "ValueError: ${oc.env:KEY} is wrong"
