import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.atari_wrappers import AtariWrapper

from berth.envs.make import make_env
from tests.making import config, vec_env

GAME = "SpaceInvadersNoFrameskip-v4"


def test_it_plays_as_sb3s_wrapper_does():
    ours, _ = make_env(config(f"env={GAME}").env)
    theirs = AtariWrapper(gym.make(GAME))
    ours.reset(seed=3), theirs.reset(seed=3)
    ends = 0
    for action in np.random.default_rng(0).integers(6, size=700):
        (frame, *rest), (expected, *expected_rest) = ours.step(action), theirs.step(action)
        assert rest[:3] == expected_rest[:3]
        if rest[1]:
            ends += 1
            frame, expected = ours.reset()[0], theirs.reset()[0]
        assert np.abs(frame.astype(int) - expected).mean() < 1
    assert ends >= 3


@pytest.mark.slow
def test_episodes_are_whole_games_with_their_true_score():
    for vecenv in ("subproc", "envpool"):
        envs = vec_env(config("env=ALE/SpaceInvaders-v5", f"vecenv={vecenv}", "vecenv.n_envs=1"))
        envs.seed(0)
        assert envs.reset().shape == (1, 84, 84, 1)
        clipped, lives, info = 0, 0, {}
        while "episode" not in info:
            _, [reward], [done], [info] = envs.step(np.array([1]))
            clipped, lives = clipped + reward, lives + done
        assert lives == 3
        assert info["episode"]["r"] >= 5 * clipped > 0
        if vecenv == "subproc":
            [loaded] = envs._apply(lambda env: "torch" in __import__("sys").modules, 0)
            assert not loaded
        envs.close()
