"""The off-policy engines choose and scale actions themselves, and must give what SB3 does."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.policies import BasePolicy

from berth.sb3.action_bounds import ActionBounds
from tests.engine.test_scripts import At, assert_ends_alike, made


@pytest.mark.parametrize("of_space", [np.float16, np.float32, np.float64, np.int32])
@pytest.mark.parametrize("shape", [(1, 1), (50, 3), (4, 2, 3)])
def test_actions_are_scaled_to_sb3s_bits(shape, of_space):
    draw = np.random.default_rng(0)
    low = draw.uniform(-9, 3, shape[1:]).astype(of_space)
    high = (low + draw.uniform(2, 9, shape[1:])).astype(of_space)
    policy = SimpleNamespace(action_space=spaces.Box(low, high, dtype=of_space))
    scaled = draw.uniform(-1, 1, shape).astype(np.float32)
    bounds = ActionBounds(policy.action_space, scaled)
    actions = BasePolicy.unscale_action(policy, scaled)
    np.testing.assert_array_equal(bounds.unscale(scaled), actions, strict=True)
    scaled_again = BasePolicy.scale_action(policy, actions)
    np.testing.assert_array_equal(bounds.scale(actions), scaled_again, strict=True)


def narrow(model):
    model.action_space.high[:] *= 0.99


class Narrowing(NormalActionNoise):
    model = None

    def __call__(self):
        narrow(self.model)
        return super().__call__()


@pytest.mark.parametrize("by", ["callback", "noise"])
@pytest.mark.slow
def test_the_bounds_may_be_edited_meanwhile(by):
    def script(library):
        noise = Narrowing(np.zeros(1), np.ones(1)) if by == "noise" else None
        model = made(library, "TD3", action_noise=noise)
        if noise:
            noise.model = model
        model.learn(32, None if noise else At(narrow))
        return model, model.replay_buffer.actions, model.replay_buffer.rewards

    assert_ends_alike(script)


class OneInfo(gym.Wrapper):
    """Gives the same dict at every step."""

    def __init__(self, env):
        super().__init__(env)
        self.info = {"count": 0}

    def step(self, action):
        self.info["count"] += 1
        return *self.env.step(action)[:4], self.info


class KeepingInfos(ReplayBuffer):
    kept = ()

    def add(self, *transition):
        self.kept += (transition[-1][0],)
        super().add(*transition)


@pytest.mark.slow
def test_a_buffer_may_keep_the_infos():
    def script(library):
        env = OneInfo(gym.make("Pendulum-v1"))
        model = made(library, "SAC", env, replay_buffer_class=KeepingInfos).learn(24)
        return model, [info["count"] for info in model.replay_buffer.kept]

    assert assert_ends_alike(script)[1] == list(range(1, 25))
