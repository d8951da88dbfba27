"""Envs as a user would write them, importable from the folder that the tests run Berth in."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.classic_control import CartPoleEnv

MASK_AT_IMPORT = os.environ.get("CUDA_VISIBLE_DEVICES")


def open_context():
    """What a GPU simulator does with plain "cuda"."""
    cuda = ctypes.CDLL("libcuda.so.1")
    if cuda.cuInit(0) == 0:
        cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)


class Simulator(CartPoleEnv):
    def __init__(self, mask=None, helper_mask=None):
        super().__init__()
        if mask is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = mask
        open_context()
        if helper_mask is not None:
            code = "import my_envs, time; my_envs.open_context(); print(flush=True); time.sleep(99)"
            env = os.environ | {"CUDA_VISIBLE_DEVICES": helper_mask}
            self.helper = subprocess.Popen([sys.executable, "-c", code], env=env, stdout=-1)
            self.helper.stdout.readline()


class Telltale(CartPoleEnv):
    """Leaves a file that says what its process was like."""

    def __init__(self, helper=False):
        super().__init__()
        report = {"mask": MASK_AT_IMPORT, "environ": dict(os.environ)}
        Path(f"seen-{os.getpid()}.json").write_text(json.dumps(report))
        if helper:
            self.helper = subprocess.Popen(["sleep", "300"])
            Path(f"seen-{self.helper.pid}.json").write_text("{}")


class Faulty(Telltale):
    """Strikes when it is made (`at=0`), at that step, or at "close"; with `once`, in one env."""

    def __init__(self, fault, at=5, once=False, **rest):
        super().__init__(**rest)
        self.fault, self.at, self.once, self.steps = fault, at, once, 0
        if at == 0:
            self.strike()

    def step(self, action):
        self.steps += 1
        observation, reward, *rest = super().step(action)
        if self.steps == self.at:
            self.strike()
            reward = np.nan if self.fault == "nan_reward" else reward
            spoilt = {"inf_observation": observation + np.inf, "shape": observation[:1]}
            observation = spoilt.get(self.fault, observation)
        return observation, reward, *rest

    def close(self):
        if self.at == "close":
            self.strike()

    def strike(self):
        if self.once:
            try:
                Path("struck").touch(exist_ok=False)
            except FileExistsError:
                return
        if self.fault == "raise":
            raise ZeroDivisionError("the pole fell through the floor")
        if self.fault == "busy":
            raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")
        if self.fault == "oom":
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        if self.fault == "segfault":
            os.kill(os.getpid(), signal.SIGSEGV)
        if self.fault == "exit":
            os._exit(9)
        if self.fault == "quit":
            sys.exit(0)
        if self.fault == "vanish":
            os._exit(0)
        if self.fault == "hang":
            Path("hanging").touch()
            while True:
                ctypes.PyDLL(None).sleep(300)  # native code that holds the GIL
        while self.fault == "wait" and not Path("go").exists():
            Path("waiting").touch()
            time.sleep(0.02)


SPACES = {
    "box": lambda: spaces.Box(-1, 1, (2, 3)),
    "vector": lambda: spaces.Box(-1, 1, (3,)),
    "box64": lambda: spaces.Box(-1, 1, (2,), np.float64),
    "image": lambda: spaces.Box(0, 255, (36, 36, 3), np.uint8),
    "discrete": lambda: spaces.Discrete(4),
    "multi_discrete": lambda: spaces.MultiDiscrete([3, 4]),
    "multi_binary": lambda: spaces.MultiBinary(3),
    "dict": lambda: spaces.Dict(a=spaces.Box(-1, 1, (2,)), b=spaces.Discrete(3)),
    "tuple": lambda: spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (2,))]),
    "text": lambda: spaces.Text(5),
}


class Shapes(gym.Env):
    """Random observations of any space. Episodes end early at random, or are truncated."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 1}  # noqa: RUF012

    def __init__(self, observe="box", act="discrete", render_mode=None, delay=0.0):
        self.observation_space, self.action_space = SPACES[observe](), SPACES[act]()
        self.render_mode, self.delay = render_mode, delay
        self.gain = 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {
            "options": options,
            "draw": self.np_random.random(),
        }

    def step(self, action):
        time.sleep(self.delay)
        reward = self.gain * self.np_random.random()
        info = {"action": action, "is_success": reward > 0.5, "figure": np.float64(reward)}
        return self.observation_space.sample(), reward, reward < 0.15, False, info

    def render(self):
        return np.full((4, 4, 3), self.gain, np.uint8)

    def action_masks(self):
        return np.ones(4, bool)

    def scale(self, value, by=1):
        return value * by * self.gain


class Endless(gym.Env):
    """Draws from the global generator, as careless envs do."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, marker_at=None):
        self.marker_at, self.steps = marker_at, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.random.rand(1).astype(np.float32), {}

    def step(self, action):
        self.steps += 1
        if self.steps == self.marker_at:
            Path("far").touch()
        return np.random.rand(1).astype(np.float32), 1.0, False, False, {}


class ScaleReward(gym.RewardWrapper):
    def __init__(self, env, by):
        super().__init__(env)
        self.by = by

    def reward(self, reward):
        return reward * self.by


class Wall(gym.Wrapper):
    """At a wall, `np.array([min(x, 1)])` holds integers. The first episode to be cut ends so."""

    hit = False

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        if truncated and not terminated and not self.hit:
            self.hit, observation = True, np.ones(observation.shape, int)
        return observation, reward, terminated, truncated, info


for kind in (Simulator, Telltale, Faulty):
    gym.register(f"{kind.__name__}-v0", kind, max_episode_steps=50)
gym.register("Shapes-v0", Shapes, max_episode_steps=6)
gym.register("Endless-v0", Endless)


class Masked(gym.Wrapper):
    """Masks one choice in each part of the action, which changes with every step."""

    steps = 0

    def step(self, action):
        allowed = self.action_masks()
        starts = np.cumsum([0, *self.counts()[:-1]])
        assert allowed[starts + np.ravel(action).astype(int)].all()
        self.steps += 1
        return self.env.step(action)

    def counts(self):
        space = self.action_space
        if isinstance(space, spaces.MultiBinary):
            return [2] * space.n
        return np.ravel(space.nvec if hasattr(space, "nvec") else space.n)

    def action_masks(self):
        return np.concatenate([np.arange(n) != self.steps % n for n in self.counts()])
