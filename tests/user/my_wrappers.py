"""Wrappers of the kinds that people write, and envs that show what they are given."""

from collections import deque

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.classic_control import PendulumEnv
from gymnasium.wrappers.utils import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnvWrapper


class Arm(gym.Env):
    """Its observations are far from 0. Its return is a checksum of the episode's actions."""

    def __init__(self, limit=3.0, whole=False, reach=50.0):
        self.observation_space = spaces.Box(-reach, reach, (3,))
        self.action_space = spaces.Box(-limit, limit, (2,), np.int32 if whole else np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age, self.at = 0, np.float32(self.np_random.normal([20, -5, 1], 3))
        return self.at.copy(), {}

    def step(self, action):
        assert self.action_space.dtype.kind == "f" or self.action_space.contains(action)
        self.age += 1
        self.at += np.float32(self.np_random.normal([*action, 0], 1))
        return self.at.copy(), float(action[0] + 2 * action[1]) * self.age, False, self.age == 6, {}


class Parts(Arm):
    """The same, with its observations in a dict whose keys are in the given order."""

    def __init__(self, order="ab"):
        super().__init__()
        sizes = {"a": 1, "b": 2}
        self.observation_space = spaces.Dict([(k, spaces.Box(-50, 50, (sizes[k],))) for k in order])

    def reset(self, **arguments):
        super().reset(**arguments)
        return {"a": self.at[:1].copy(), "b": self.at[1:].copy()}, {}

    def step(self, action):
        _, *rest = super().step(action)
        return {"a": self.at[:1].copy(), "b": self.at[1:].copy()}, *rest


def normalised_arm():
    return gym.wrappers.NormalizeObservation(Arm())


def arms(num_envs):
    return gym.vector.SyncVectorEnv([Arm] * num_envs)


def normalised_arms(num_envs):
    return gym.vector.SyncVectorEnv([normalised_arm] * num_envs)


def unbounded(env, size=None):
    return spaces.Box(-np.inf, np.inf, (size,) if size else env.observation_space.shape)


class Features(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.observation_space = unbounded(env, 4)

    def observation(self, observation):
        x, y, *_ = observation.ravel()
        seen = np.zeros(4, np.float32)
        seen[:2] = np.array([np.arctan2(y, x), np.linalg.norm(observation) / 10])
        rest = seen[2:]
        rest += np.clip(observation.ravel()[-2:] / 5, -1, 1)
        return seen


class Welford(gym.ObservationWrapper):
    """Learns a mean, and has no switch to stop that."""

    def __init__(self, env):
        super().__init__(env)
        self.observation_space = unbounded(env)
        self.seen, self.centre = 0, np.zeros(env.observation_space.shape)

    def observation(self, observation):
        self.seen += 1
        self.centre += (observation - self.centre) / self.seen
        return np.float32(observation - self.centre)


class Peak(gym.Wrapper):
    """Learns a scale, and also has the episode's age."""

    peak = None

    def reset(self, **arguments):
        self.age = 0
        observation, info = self.env.reset(**arguments)
        return self.scaled(observation), info

    def step(self, action):
        self.age += 1
        observation, *rest = self.env.step(action)
        return self.scaled(observation), *rest

    def scaled(self, observation):
        self.peak = np.maximum(np.abs(observation), 1 if self.peak is None else self.peak)
        return np.float32(observation / self.peak + self.age / 10)


class Smoothed(gym.ObservationWrapper):
    """Has state that outlasts an episode, and yet learns nothing."""

    level = 0.0

    def observation(self, observation):
        self.level = 0.5 * self.level + 0.5 * observation
        return self.level


class Lagged(gym.Wrapper):
    """Gives the env the mean of the last two actions."""

    def reset(self, **arguments):
        self.recent = deque(maxlen=2)
        return self.env.reset(**arguments)

    def step(self, action):
        self.recent.append(action)
        return self.env.step(np.mean(self.recent, axis=0))


class Halved(gym.ActionWrapper):
    def action(self, action):
        return action[::-1] * 0.5


class Peeking(gym.ObservationWrapper):
    def observation(self, observation):
        return observation + self.unwrapped.age


class Rewarded(gym.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation + reward, reward, *rest


class Glitch(gym.ObservationWrapper):
    def observation(self, observation):
        return observation * (np.random.random() > 1e-6)


class Folded(gym.ObservationWrapper):
    def observation(self, observation):
        return observation if observation[0] > 0 else -observation


class Shaped(gym.Wrapper):
    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        reward -= abs(observation).max() + self.unwrapped.age
        return observation, reward, terminated, truncated, info


class Blinded(gym.Wrapper):
    def step(self, action):
        observation, *rest = self.env.step(action)
        view = observation[1:]
        view *= 0
        return observation, *rest


class VecCentred(VecEnvWrapper):
    def __init__(self, venv):
        super().__init__(venv)
        self.centre = np.zeros(3)

    def reset(self):
        return np.float32(self.venv.reset() - self.centre)

    def step_wait(self):
        observations, *rest = self.venv.step_wait()
        seen = np.float32(observations - self.centre)
        self.centre = 0.9 * self.centre + 0.1 * observations.mean(0)
        return seen, *rest


class Counted(gym.Env):
    """Pays the number of its resets so far, and ends only if it is told when."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, max_episode_steps=None, id=None):
        self.resets, self.given = 0, (max_episode_steps, id)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.resets, self.age = self.resets + 1, 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.age += 1
        return np.zeros(1, np.float32), self.resets * (self.age == 1), False, False, {}


class Passing(Counted):
    def __init__(self, **arguments):
        super().__init__(**arguments)


class Refusing(PendulumEnv):
    def __init__(self, **arguments):
        super().__init__(**arguments)


class Ended(gym.Wrapper):
    def step(self, action):
        observation, reward, _, truncated, info = self.env.step(action)
        return observation * 1, reward, self.unwrapped.age == 2, truncated, info


class Harbour(Counted):
    """Says `is_success` only in its first episode, and in every fourth after that."""

    def step(self, action):
        info = {"is_success": True} if self.resets % 4 == 1 else {}
        return np.zeros(1, np.float32), 0.0, True, False, info


class Shelves(Counted):
    action_space = spaces.MultiDiscrete([2, 3])

    def __init__(self, sizes=(2, 3)):
        super().__init__()
        self.sizes = sizes

    def action_masks(self):
        return tuple(np.arange(size) == size - 1 for size in self.sizes)

    def step(self, action):
        assert list(action) == [1, 2]
        return np.zeros(1, np.float32), 1.0, True, False, {}


class Change(Welford):
    """Learns, and also has the previous frame, which depends on what it has learnt."""

    def reset(self, **arguments):
        self.previous = 0
        return super().reset(**arguments)

    def observation(self, observation):
        now = super().observation(observation)
        change, self.previous = now - self.previous, now
        return change


class Windowed(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.centre = deque(maxlen=100)

    def observation(self, observation):
        self.centre.append(observation)
        return observation - np.mean(self.centre, axis=0)


class Ramp(gym.ActionWrapper):
    seen = 0

    def action(self, action):
        self.seen += 1
        return action * min(self.seen / 1000, 1)


class EachEpisode(gym.ObservationWrapper):
    """Its running moments are those of one episode."""

    def __init__(self, env):
        super().__init__(env)
        self.moments = RunningMeanStd(shape=env.observation_space.shape)

    def reset(self, **arguments):
        self.moments.__init__(shape=self.observation_space.shape)
        return super().reset(**arguments)

    def observation(self, observation):
        self.moments.update(observation[None])
        return np.float32(observation - self.moments.mean)


class Projected(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.weights = np.random.default_rng().normal(size=env.observation_space.shape)

    def observation(self, observation):
        return np.float32(np.cos(observation * self.weights))


class Centring:
    __slots__ = ("centre", "seen")

    def __init__(self):
        self.centre = self.seen = 0

    def __call__(self, observation):
        self.seen += 1
        self.centre += (observation - self.centre) / self.seen
        return observation - self.centre


def centred(env):
    return gym.wrappers.TransformObservation(env, Centring(), env.observation_space)


class VecScaled(VecEnvWrapper):
    largest = 1e-3

    def reset(self):
        return self.venv.reset() / self.largest

    def step_wait(self):
        observations, *rest = self.venv.step_wait()
        self.largest = max(self.largest, float(observations.max()))
        return observations / self.largest, *rest


def scaled_rewards():
    return gym.wrappers.NormalizeReward(gym.make("CartPole-v1", max_episode_steps=5))


def scaled_rewards_each(num_envs):
    return gym.vector.SyncVectorEnv([scaled_rewards] * num_envs)


def scaled_rewards_together(num_envs):
    envs = gym.make_vec("CartPole-v1", num_envs, "sync", max_episode_steps=5)
    return gym.wrappers.vector.NormalizeReward(envs)
