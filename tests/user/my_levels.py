"""Envs that are not registered, with a level that a curriculum sets. Workers load no torch."""

import gymnasium as gym
import numpy as np


class Reacher(gym.Env):
    """It has the name of one of Gymnasium's. The return is about ten times the level."""

    observation_space = gym.spaces.Box(-10, 10, (2,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, level=1, size=2):
        self.level, self.size = level, size
        self.observation_space = gym.spaces.Box(-10, 10, (size,))

    def set_level(self, level):
        self.level = level

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.observe(), {}

    def step(self, action):
        self.age += 1
        return self.observe(), self.level + 0.01 * action, self.age == 10, False, {}

    def observe(self):
        return np.full(self.size, self.age / 10 + self.np_random.random(), np.float32)


class Ageing(Reacher):
    """It gets harder by itself, and keeps that in a dict which is changed in place."""

    def __init__(self):
        super().__init__()
        self.history = {"episodes": 0, "bonus": 0}

    def add_bonus(self):
        self.history["bonus"] += 1

    def reset(self, **arguments):
        self.history["episodes"] += 1
        return super().reset(**arguments)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + sum(self.history.values()) * action, *rest

    def state_dict(self):
        return self.history

    def load_state_dict(self, state):
        self.history = state


def short(level=1):
    return gym.wrappers.TimeLimit(Reacher(level), 5)


def nothing():
    pass


class Forgetful(gym.Wrapper):
    steps = 0

    def step(self, action):
        self.steps += 1
        return super().step(action)


class Fading(Forgetful):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + action / self.steps, *rest

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]
