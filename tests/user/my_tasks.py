"""A user's envs with masks, goals or a vector form."""

import fcntl
import os
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from my_envs import open_context


class Doors(gym.Env):
    """Two of five doors are open at a time, and trying a shut one is an error."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(5)
    asked = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._next(), {}

    def step(self, action):
        assert self._open[action], "that door is shut"
        info = {"door": action, "is_success": action > 2, "word": "knock"}
        return self._next(), float(action), False, False, info

    def action_masks(self):
        self.asked += 1
        return self._open

    def _next(self):
        self._open = self.np_random.permutation(5) < 2
        return self.np_random.random(1, np.float32)


class Walk(gym.Env):
    """Observes its position and its age. It ends at a wall, or is cut off."""

    observation_space, action_space = spaces.Box(-99, 99, (2,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.array([self.np_random.uniform(-1, 1), 0], np.float32)
        return self.state, {"fresh": True}

    def step(self, action):
        self.state = self.state + np.array([action - 0.5, 1], np.float32)
        position, age = self.state
        return self.state, 1.0, abs(position) > 1.5, age >= 6, {"age": age}


class DeafToMasks(VectorWrapper):
    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=seed)


class InTensors(VectorWrapper):
    def __init__(self, env, device):
        super().__init__(env)
        self.device = device

    def reset(self, **arguments):
        observations, info = self.env.reset(**arguments)
        return self._tensor(observations), info

    def step(self, actions):
        assert actions.device.type == self.device
        *arrays, info = self.env.step(actions.cpu().numpy())
        return *map(self._tensor, arrays), info

    def _tensor(self, array):
        import torch

        return torch.as_tensor(array, device=self.device)


def walks(num_envs, mode="NextStep", deaf=False, tensors=False, gpu=False):
    if gpu:
        open_context()
    env = SyncVectorEnv([Walk] * num_envs, autoreset_mode=AutoresetMode(mode))
    env = DeafToMasks(env) if deaf else env
    return InTensors(env, "cuda" if tensors == "cuda" else "cpu") if tensors else env


class Reach(gym.Env):
    action_space = spaces.Box(-1, 1, (1,))
    observation_space = spaces.Dict(
        dict.fromkeys(("observation", "achieved_goal", "desired_goal"), spaces.Box(-9, 9, (1,)))
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at, self.goal = self.np_random.uniform(-1, 1, (2, 1)).astype(np.float32)
        return self._observe(), {}

    def step(self, action):
        self.at = self.at + 0.2 * action
        reward = float(self.compute_reward(self.at, self.goal, {}))
        return self._observe(), reward, False, False, {"is_success": reward == 0}

    def compute_reward(self, achieved, desired, info):
        return -(np.abs(achieved - desired).sum(-1) > 0.2).astype(np.float32)

    def _observe(self):
        return {"observation": self.at, "achieved_goal": self.at, "desired_goal": self.goal}


class SlowJudge(Walk):
    """In evaluation's processes, it stands still until the file `go` exists."""

    def step(self, action):
        while sys.orig_argv[-1].startswith("berth eval"):
            if Path("go").exists():
                break
            time.sleep(0.02)
        return super().step(action)


class Gated(Walk):
    """Holds a context, and in training stands at its 20th step until the file `go` exists.

    With the file `slowly`, it only dawdles from there on.
    """

    def __init__(self, fail=False):
        open_context()
        self.fail, self.steps = fail, 0

    def step(self, action):
        self.steps += 1
        while self.steps >= 20 and not Path("go").exists():
            Path(f"gate-{os.getpid()}").touch()
            time.sleep(0.05)
            if Path("slowly").exists():
                break
        assert not self.fail, "it was asked to fail"
        return super().step(action)


class Alone(Walk):
    """Leaves the file `held-twice` if another process has one of these on its card."""

    def __init__(self):
        self.card = open(os.environ["CUDA_VISIBLE_DEVICES"], "a")  # noqa: SIM115
        try:
            fcntl.lockf(self.card, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            Path("held-twice").touch()

    def step(self, action):
        time.sleep(0.01)
        return super().step(action)


class Paying(Walk):
    """Its return is its pay. Job 0 waits for the file `go`."""

    def __init__(self, pay):
        open_context()
        self.pay = pay
        while "berth job 0" in sys.orig_argv and not Path("go").exists():
            time.sleep(0.02)

    def step(self, action):
        time.sleep(0.015)
        observation, *_ = super().step(action)
        return observation, self.pay, True, False, {}


gym.register("Gated-v0", Gated)
gym.register("Paying-v0", Paying)
gym.register("Doors-v0", Doors, max_episode_steps=7)
gym.register("Walk-v0", Walk, vector_entry_point=walks)
gym.register("Walks-v0", vector_entry_point=walks)
gym.register("Blind-v0", lambda render_mode: Walk())
gym.register("Reach-v0", Reach, max_episode_steps=10)
gym.register("SlowJudge-v0", SlowJudge)
