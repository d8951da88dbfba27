"""Train one workload with stock SB3 or SBX, as their users would. It imports nothing of Berth's.

Usage: python -m benchmarks.peer LIBRARY WORKLOAD TIMESTEPS THREADS VECENV DEVICE FOLDER
"""

import importlib
import json
import sys
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack

from benchmarks.workloads import WORKLOADS


class Clock(BaseCallback):
    """Notes the time at the end of each rollout."""

    def __init__(self) -> None:
        super().__init__()
        self.marks: dict[int, float] = {}

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        self.marks[self.model.num_timesteps] = time.perf_counter()


def atari(name: str) -> gym.Env[Any, Any]:
    importlib.import_module("ale_py")
    return gym.wrappers.AtariPreprocessing(gym.make(name, frameskip=1), grayscale_newaxis=True)


def rescaled(env: gym.Env[Any, Any]) -> gym.Env[Any, Any]:
    return gym.wrappers.RescaleAction(env, -1, 1)  # type: ignore[arg-type]


def relu_of(library: str) -> object:
    return importlib.import_module("flax.linen").relu if library == "sbx" else torch.nn.ReLU


def main() -> None:
    library, name, timesteps, threads, vecenv, device, folder = sys.argv[1:]
    workload = WORKLOADS[name]
    torch.set_num_threads(int(threads))
    policy: dict[str, Any] = {"net_arch": workload.net_arch} if workload.net_arch else {}
    if workload.for_rltools:
        policy["activation_fn"] = relu_of(library)
    envs = make_vec_env(
        (lambda: atari(workload.env)) if workload.atari else workload.env,
        workload.n_envs,
        wrapper_class=rescaled if workload.for_rltools else None,
        vec_env_cls=SubprocVecEnv if vecenv == "subproc" else DummyVecEnv,
    )
    model = getattr(importlib.import_module(library), workload.algo.upper())(
        "CnnPolicy" if workload.atari else "MlpPolicy",
        VecFrameStack(envs, 4) if workload.atari else envs,
        policy_kwargs=policy or None,
        seed=0,
        device=device,
        **workload.settings,
    )
    clock = Clock()
    model.learn(int(timesteps), clock).save(Path(folder, "model.zip"))
    envs.close()
    Path(folder, "marks.json").write_text(json.dumps([model._n_updates, clock.marks]))


if __name__ == "__main__":
    main()
