"""One storage holds arrays and tensors alike, and computes what SB3's buffers do."""

import numpy as np
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.buffers import ReplayBuffer, RolloutBuffer

from berth.learn.collect import Step
from berth.learn.storage import NumpyRng, Replay, Rollout
from berth.sb3.host_envs import as_step
from berth.trees import tree_map

BOX = spaces.Box(-9, 9, (2,))
SIZES = st.integers(1, 5)


def columns_of(buffer, convert):
    return {k: convert(v) for k, v in vars(buffer).items() if isinstance(v, np.ndarray)}


@given(SIZES, SIZES, st.integers(0, 99), st.sampled_from([np.array, torch.tensor]))
def test_advantages(steps, envs, seed, convert):
    draw = np.random.default_rng(seed)
    theirs, cursor = (RolloutBuffer(steps, BOX, BOX, "cpu", 0.8, 0.9, envs) for _ in range(2))
    ours = Rollout(cursor, columns_of(cursor, convert), NumpyRng())
    for _ in range(steps):
        rewards, values = draw.normal(size=(2, envs)).astype(np.float32)
        starts, seen = draw.random(envs) < 0.3, np.zeros((envs, 2))
        theirs.add(seen, seen, rewards, starts, torch.tensor(values), torch.zeros(envs))
        row = {"rewards": rewards, "episode_starts": starts, "values": values[:, None]}
        ours.add(tree_map(convert, row))
    dones = draw.random(envs) < 0.3
    theirs.compute_returns_and_advantage(torch.tensor(values), dones)
    ours.estimate_advantages(convert(values), convert(dones), 0.9, 0.8)
    assert cursor.full
    for name in ("advantages", "returns"):
        np.testing.assert_allclose(ours.columns[name], getattr(theirs, name), atol=1e-5)


@given(SIZES, SIZES, SIZES, st.integers(0, 99), st.booleans(), st.booleans())
def test_transitions(rows, envs, steps, seed, timed, as_tensors):
    draw, convert = np.random.default_rng(seed), torch.tensor if as_tensors else np.array
    theirs, cursor = (ReplayBuffer(rows * envs, BOX, BOX, "cpu", envs, False, timed) for _ in "ab")
    ours = Replay(cursor, columns_of(cursor, convert), NumpyRng())
    for _ in range(2 * steps):
        before, after, finals, actions = draw.normal(size=(4, envs, 2)).astype(np.float32)
        rewards, dones = draw.random(envs, np.float32), draw.random(envs) < 0.4
        timeouts = dones & (draw.random(envs) < 0.5)
        pairs = zip(timeouts, finals, strict=True)
        infos = [{"TimeLimit.truncated": cut, "terminal_observation": last} for cut, last in pairs]
        theirs.add(before, np.where(dones[:, None], finals, after), actions, rewards, dones, infos)
        step = as_step(after, rewards, dones, infos)
        if as_tensors:
            step = Step(*map(convert, (after, rewards, dones, timeouts, finals)), {})
        ours.add_transition(convert(before), convert(actions), step, timed=timed)
    np.random.seed(seed)
    expected = theirs.sample(7)
    np.random.seed(seed)
    for name, column in ours.sample(convert(ours.draw(7))).items():
        np.testing.assert_array_equal(column, getattr(expected, name), name)
