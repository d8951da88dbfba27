"""An env or a schedule of the user's is spared the guards only if it has no way to the model."""

import enum
import random
import sys
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import CallbackList, EvalCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper, VecNormalize

import berth
from berth.sb3.reach import Reach
from berth.sb3.sealed import are_sealed
from tests.engine.test_data_readers import Shaping
from tests.engine.test_scripts import At, all_that_shows, assert_ends_alike, made

NETWORK = torch.nn.Identity()


class Side(enum.Enum):
    LEFT = -1
    RIGHT = 1


class Drifting(gym.Env):
    """It draws from every generator but torch's, and edits its actions and its bounds."""

    metadata: ClassVar = {"render_modes": []}

    def __init__(self):
        self.observation_space = spaces.Box(-9, 9, (2,))
        self.action_space = gym.spaces.Box(-1, 1, (1,))
        self.model = np.eye(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.uniform(-1, 1, 2)
        self.age = 0
        return self.place.astype(np.float32), {}

    def step(self, action):
        self.age += 1
        self.action_space.high[:] *= 0.97
        action *= 0.5
        self.place = self.model @ self.place + action * random.choice(list(Side)).value
        reward = np.random.rand() - abs(self.place[0])
        return self.place.astype(np.float32), reward, False, self.age == 7, {"age": self.age}


def env_with(**members):
    return type("Own", (Drifting,), members)()


def holding(value):
    env = Drifting()
    env.held = value
    return env


def in_array(value):
    array = np.empty(1, object)
    array[0] = value
    return array


class Number(int):
    def __abs__(self):
        return NETWORK


class Meta(type):
    def __call__(cls):
        return NETWORK


UNSEALED = {
    "a global": lambda: env_with(render=lambda self: NETWORK),
    "an attribute": lambda: holding({"opponents": [NETWORK]}),
    "an array": lambda: holding(in_array(NETWORK)),
    "a bound method": lambda: holding(NETWORK.forward),
    "a closure": lambda: holding((lambda held: lambda: held)(NETWORK)),
    "a number": lambda: holding(Number()),
    "a metaclass": lambda: holding(Meta("Made", (), {})),
    "its VecEnv": lambda: holding(DummyVecEnv([Drifting])),
    "a wrapper's function": lambda: gym.wrappers.TransformReward(Drifting(), lambda _: NETWORK),
    "torch": lambda: env_with(close=lambda self: torch.set_grad_enabled(False)),
    "sys": lambda: env_with(close=lambda self: sys.modules["__main__"]),
    "globals": lambda: env_with(close=lambda self: globals()["NETWORK"]),
    "another env": lambda: env_with(close=lambda self: gym.make("module:Other-v0")),
    "a patch": lambda: env_with(close=lambda self: setattr(np, "clip", None)),
}


@pytest.mark.parametrize("way", UNSEALED)
def test_one_that_may_reach_the_model_is_not_sealed(way):
    assert not are_sealed([Monitor(UNSEALED[way]())])


def test_a_patch_of_a_wrapper_counts(monkeypatch):
    env = gym.wrappers.TimeLimit(Drifting(), 5)
    assert are_sealed([env])
    monkeypatch.setattr(gym.Wrapper, "step", lambda *_: NETWORK)
    assert not are_sealed([env])


def test_a_wrapper_of_a_standard_env_is_sealed():
    kind = type("Halving", (gym.RewardWrapper,), {"reward": lambda self, reward: reward / 2})
    assert are_sealed([Monitor(kind(gym.make("Pendulum-v1")))])


class OwnVecEnv(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        return self.venv.step_wait()


def falling(start):
    return lambda remaining: start * remaining


def is_guarded(env, *callbacks, **settings):
    return Reach.of(made(berth, "SAC", env, **settings), CallbackList(list(callbacks))).anywhere


@pytest.mark.slow
def test_the_guards_are_spared_only_if_nothing_else_can_give_it_the_model():
    assert not is_guarded(Drifting())
    assert not is_guarded(VecNormalize(DummyVecEnv([Drifting])), Shaping())
    assert not is_guarded(Drifting(), EvalCallback(Drifting()))
    assert not is_guarded(Drifting(), learning_rate=falling(1e-3))
    assert is_guarded(Drifting(), learning_rate=lambda _: 1e-3 * NETWORK.training)
    assert is_guarded(Drifting(), EvalCallback(holding(NETWORK)))
    assert is_guarded(OwnVecEnv(DummyVecEnv([Drifting])))
    assert is_guarded(Drifting(), kind=type("Own", (berth.SAC,), {}))
    reach = Reach.of(made(berth, "SAC", Drifting()), At(print))
    assert reach.beyond_callbacks


@pytest.mark.parametrize("algo", ["PPO", "SAC", "TD3"])
@pytest.mark.slow
def test_it_trains_as_under_sb3(algo):
    def script(library):
        model = made(library, algo, Drifting(), learning_rate=falling(3e-3)).learn(48)
        return model, [episode["r"] for episode in model.ep_info_buffer]

    assert_ends_alike(script)


class Watching(Drifting):
    agent = None

    def step(self, action):
        self.seen = all_that_shows(self.agent)
        return super().step(action)


@pytest.mark.slow
def test_one_that_is_given_the_model_sees_what_sb3_shows():
    def script(library):
        env = Watching()
        env.agent = made(library, "SAC", env)
        return env.agent.learn(32), env.seen

    assert_ends_alike(script)
