"""`berth.Run`: a run's policy acts on the env's own observations as it did in training."""

import json
import shutil

import numpy as np
import pytest
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from berth import BerthError, Run
from berth.envs.arrays import copy_of
from tests.algorithms.parity import settings_for
from tests.making import saved_run_from
from tests.running import ROOT


@pytest.mark.parametrize(
    "case",
    [
        "ppo box env.normalize=true env.frame_stack=3",
        "td3 box env.normalize=true env.frame_stack=2",
        "dqn discrete env.kwargs.observe=image env.normalize.norm_obs=false env.frame_stack=2",
        "ppo box64 env.kwargs.observe=dict",
        "a2c discrete env.kwargs.observe=discrete",
    ],
)
def test_normalisation_and_stacking_are_inside(case, tmp_path):
    model = saved_run_from(tmp_path, settings_for(case), steps=48)
    if normalizer := unwrap_vec_normalize(model.env):
        normalizer.training = False
    random_state = np.random.get_state()[1].tolist()
    batched, alone = Run(tmp_path).policy(), Run(tmp_path).policy()
    assert np.random.get_state()[1].tolist() == random_state
    observations, starts, ends = model.env.reset(), np.ones(2, bool), 0
    for _ in range(25):
        raw = model.env.unwrapped.pool.arrays.observations
        wanted, _ = model.predict(observations, deterministic=True)
        ours, _ = batched.predict(copy_of(raw), None, starts, deterministic=True)
        first, _ = alone.predict(copy_of(raw, 0), episode_start=starts[0], deterministic=True)
        np.testing.assert_allclose([first, *ours], [wanted[0], *wanted], atol=1e-6)
        observations, _, starts, _ = model.env.step(wanted)
        ends += starts[0]
    assert ends


@pytest.mark.skipif(np.__version__ < "2", reason="NumPy 1 cannot read the pickles of NumPy 2")
def test_it_reads_the_releases_folders(tmp_path):
    for name in ("format-1-td3", "format-1-sweep"):
        shutil.copytree(ROOT / "tests/fixtures" / name, tmp_path / name)
    run = Run(tmp_path / "format-1-td3")
    assert (run.status, run.config.algo.name, run.config["env"]["id"][:8]) == (
        "finished",
        "td3",
        "Pendulum",
    )
    assert json.loads(json.dumps(run.config)) == run.config
    assert run.metrics()[-1]["timesteps"] == run.config.total_timesteps
    assert run.policy("best").predict([1.0, 0.0, 0.0])[0].shape == (1,)
    assert (
        Run(tmp_path / "format-1-sweep/1").config.seed
        != Run(tmp_path / "format-1-sweep/0").config.seed
    )
    with pytest.raises(BerthError, match="no policy called worst"):
        run.policy("worst")
    with pytest.raises(BerthError, match="holds no run"):
        Run(tmp_path)
