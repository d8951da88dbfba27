"""A user's envs with odd spaces, results and infos."""

import copy
import threading

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

SPACES = {}  # a test in this process puts "observe" and "act" here


class AnySpaces(gym.Env):
    """It insists on actions from its own space."""

    def __init__(self):
        self.observation_space = copy.deepcopy(SPACES["observe"])
        self.action_space = copy.deepcopy(SPACES["act"])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.age = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        space = self.action_space
        if isinstance(space, spaces.Box):  # SB3 sends floats, which rounding may take past a bound
            assert np.shape(action) == space.shape
            assert np.allclose(action, np.clip(action, space.low, space.high), atol=1e-2)
        elif isinstance(space, spaces.MultiDiscrete):  # and it sends these as int64
            assert np.asarray(action, space.dtype) in space, action
        else:
            assert action in space, action
        self.action, self.age = action, self.age + 1
        return self.observation_space.sample(), 1.0, False, self.age == 3, {}


class OwnObservations(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.observation_space = spaces.Box(0, np.inf, (1,))

    def observation(self, observation):
        return np.float32([len(str(observation)) / 100])


class OwnActions(gym.ActionWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.action_space = spaces.Discrete(2)

    def action(self, action):
        return self.env.action_space.sample()


class Fussy(Exception):
    """It pickles, and then fails to unpickle."""

    def __init__(self, one, two):
        super().__init__(one)


VALUES = {
    "text": lambda: "yes",
    "none": lambda: None,
    "count": lambda: 1,
    "one": lambda: np.array([True]),
    "array": lambda: np.array([True, False, True]),
    "nan": lambda: np.nan,
    "dict": lambda: {"r": "much", 3: None},
    "figures": lambda: {"r": np.array([1.0]), "l": 2, 7: object(), "info/x": "?"},
    "lock": threading.Lock,
    "fussy": lambda: Fussy(1, 2),
}
RESULTS = {
    "plain": lambda o, r, end, info: (o, r, end, False, info),
    "arrays": lambda o, r, end, info: (o, np.array([r]), np.array([end]), np.array([[0]]), info),
    "lists": lambda o, r, end, info: (o, [r], [end], [False], info),
    "late_array": lambda o, r, end, info: (o, np.array([r]) if end else r, end, False, info),
    "four": lambda o, r, end, info: (o, r, end, info),
    "no_info": lambda o, r, end, info: (o, r, end, False, None),
    "no_reward": lambda o, r, end, info: (o, None, end, False, info),
    "two_rewards": lambda o, r, end, info: (o, np.ones(2), end, False, info),
    "two_flags": lambda o, r, end, info: (o, r, np.ones(2, bool), False, info),
    "short": lambda o, r, end, info: (o[:2], r, end, False, info),
}


class Toy(gym.Env):
    """Four steps, at half a point each."""

    observation_space, action_space = spaces.Box(-1, 1, (3,)), spaces.Discrete(2)

    def __init__(self, result="plain", value=None):
        self.result, self.value, self.allowed = result, value, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return np.zeros(3, np.float32), self._info()

    def step(self, action):
        self.age += 1
        return RESULTS[self.result](np.zeros(3, np.float32), 0.5, self.age == 4, self._info())

    def legal(self):
        return np.arange(2) == self.allowed

    def _info(self):
        keys = ("is_success", "episode", "other") if self.value else ()
        return {"age": self.age} | {key: VALUES[self.value]() for key in keys}


def legal(env):
    return env.legal()


def too_long(env):
    return [True] * 3


class OldReset(Toy):
    def reset(self):
        return super().reset()[0]


class BareReset(Toy):
    def reset(self, **arguments):
        return super().reset(**arguments)[0]


class OffByOne(Toy):
    observation_space = spaces.Discrete(3)

    def reset(self, **arguments):
        return 3, {}


class MissingPart(Toy):
    observation_space = spaces.Dict(a=spaces.Discrete(2), b=spaces.Discrete(2))

    def reset(self, **arguments):
        return {"a": 0}, {}


class Spaceless(gym.Env):
    pass


class NoEnv:
    pass


class OldWrapper(gym.Wrapper):
    def step(self, action):
        observation, reward, done, _, info = self.env.step(action)
        return observation, reward, done, info


class ArrayRewards(gym.RewardWrapper):
    def reward(self, reward):
        return np.array([reward])


class OneClient(Toy):
    connected = False

    def __init__(self):
        if OneClient.connected:
            raise ConnectionError("the simulator already has a client")
        OneClient.connected = True
        super().__init__()


class Debugged(Toy):
    asked = False

    def step(self, action):
        if not Debugged.asked:
            Debugged.asked = True
            breakpoint()
        return super().step(action)


class LogsToWandb(Toy):
    def step(self, action):
        import wandb

        wandb.log({"age": self.age})
        return super().step(action)


class Columns(VectorEnv):
    """A simulator in torch, whose rewards and flags are columns and whose info is of all sorts."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012
    single_observation_space, single_action_space = Toy.observation_space, Toy.action_space

    def __init__(self, num_envs):
        self.num_envs = num_envs

    def reset(self, *, seed=None, options=None):
        import torch

        self.age = 0
        return torch.zeros(self.num_envs, 3), {"level": torch.tensor(2)}

    def step(self, actions):
        import torch

        self.age += 1
        observations, ones = torch.zeros(self.num_envs, 3), torch.ones(self.num_envs, 1)
        info = {
            "mean": torch.tensor(0.25),
            "half": torch.tensor(0.5, dtype=torch.bfloat16),
            "sparse": torch.eye(2).to_sparse(),
            "each": torch.arange(self.num_envs),
            "fewer": np.arange(self.num_envs - 1),
            "more": list(range(self.num_envs + 1)),
            "_more": "no mask",
            "episode": {"reward/speed": torch.tensor(1.0)},
            "is_success": ones,
            "final_obs": observations,
            7: None,
        }
        return observations, ones / 2, ones * (self.age % 4 == 0), ones * 0, info


def any_batch(num_envs, mode="SameStep"):
    return SyncVectorEnv([AnySpaces] * num_envs, autoreset_mode=AutoresetMode(mode))


gym.register("AnySpaces-v0", AnySpaces, vector_entry_point=any_batch)
gym.register("Columns-v0", vector_entry_point=Columns)
for kind in (Toy, OldReset, BareReset, OffByOne, MissingPart, Spaceless, NoEnv):
    gym.register(f"{kind.__name__}-v0", kind, max_episode_steps=9)
for kind in (OneClient, Debugged, LogsToWandb):
    gym.register(f"{kind.__name__}-v0", kind)


class Loose(gym.Env):
    """It returns other types than its spaces say, and values that the application would refuse."""

    action_space = gym.spaces.Box(-1, 1, (1,))
    observation_space = gym.spaces.Dict(a=gym.spaces.Box(-1, 1, (2,)), b=gym.spaces.Discrete(3))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return {"a": self.np_random.random(2), "b": 1}, {"options": options}

    def step(self, action):
        seen = {"a": np.array([np.nan, action[0]]), "b": 2}
        return seen, 0.1 + float(action[0]), self.np_random.random() < 0.3, False, {"episode": "x"}
