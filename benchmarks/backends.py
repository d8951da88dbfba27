"""Time one back end, or stock SB3, on PPO, SAC and a CNN. It prints JSON.

Every contender steps the same envs in its own process, so the figures compare the learners alone.
"""

import argparse
import json
import time
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger

from benchmarks.configs import config_for
from benchmarks.workloads import WORKLOADS
from berth.envs.pool import start_pool
from berth.envs.vecenv import vec_env_over
from berth.jit.program import Backend
from berth.sb3.algorithm import engine_of
from berth.sb3.build import build_model
from berth.sb3.compatibility import choose_policy

CONTENDERS = {
    "sb3": None,
    "eager": Backend("eager"),
    "graphs": Backend("eager", cuda_graphs=True),
    "compile": Backend("compile", cuda_graphs=True),
}
_CNN = "vecenv.n_envs=8 algo.n_steps=128 algo.batch_size=256 algo.n_epochs=4 preset=none"
_OVERRIDES = {
    "ppo": WORKLOADS["ppo-tuned"].overrides(),
    "sac": WORKLOADS["sac"].overrides(),
    "cnn": ["env=benchmarks.backends:Frames-v0", *_CNN.split()],
}


class Frames(gym.Env[Any, Any]):
    """Atari's spaces, with no emulator to wait for."""

    observation_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gym.spaces.Discrete(6)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._frames = self.np_random.integers(0, 256, (8, 4, 84, 84), np.uint8)
        return self._frames[0], {}

    def step(self, action: Any) -> Any:
        return self._frames[action], float(action == 1), False, False, {}


class Clock(BaseCallback):
    """Stops training `seconds` after the second update, by when all is recorded or compiled."""

    reads_locals = False

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self._seconds, self._warm_ups = seconds, 2
        self.marks: list[tuple[float, int]] = []

    def _on_rollout_start(self) -> None:
        if self.model._n_updates:
            self._warm_ups -= 1
        if self._warm_ups <= 0:
            self.marks.append((time.perf_counter(), self.model.num_timesteps))

    def _on_step(self) -> bool:
        return len(self.marks) < 2 or self.marks[-1][0] - self.marks[0][0] < self._seconds


def measure(overrides: list[str], device: str, backend: Backend | None, seconds: float) -> Any:
    config, clock, start = config_for(*overrides), Clock(seconds), time.perf_counter()
    with start_pool(config, config.vecenv.n_envs) as pool:
        envs = vec_env_over(pool, config)
        policy = choose_policy(config, envs.observation_space)
        model = build_model(config, envs, policy, device, backend)
        model.set_logger(Logger(None, []))
        model.learn(10**9, clock)
    (began, first), (ended, last) = clock.marks[0], clock.marks[-1]
    return {
        "steps_per_second": round((last - first) / (ended - began), 1),
        "warm_up_seconds": round(began - start, 1),
        "fallen_back": list(map(str, getattr(engine_of(model), "changes", []))),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender", choices=CONTENDERS)
    parser.add_argument("workloads", nargs="*", default=list(_OVERRIDES))
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--seconds", type=float, default=4)
    args = parser.parse_args()
    backend = CONTENDERS[args.contender]
    results = {
        name: measure(_OVERRIDES[name], args.device, backend, args.seconds)
        for name in args.workloads
    }
    print(json.dumps(results))


if __name__ == "__main__":
    main()
else:
    gym.register("Frames-v0", Frames)  # type: ignore[arg-type]
