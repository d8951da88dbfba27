"""The manual's RND beside plain PPO on MountainCar, where only the flag ends the cost of -1."""

import argparse
import re
import runpy
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.env_util import make_vec_env

from berth.sb3.ppo import PPO
from berth.terminal import columns

_PAGE = Path(__file__).parents[1] / "docs/your-own-method.md"
_TIME_LIMIT = 150  # in the usual 200 steps, plain PPO finds the flag on some seeds


def manuals_rnd() -> Any:
    """Return the class, as the manual has it."""
    [source] = re.findall(r"(?ms)^# rnd\.py\n.*?(?=^```)", _PAGE.read_text())
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rnd.py").write_text(source)
        return runpy.run_path(f"{folder}/rnd.py")["RndPPO"]


def outcome(algorithm: Any, seed: int, steps: int) -> str:
    """Say how many of the last 100 episodes reached the flag, and their mean return."""
    envs = make_vec_env("MountainCar-v0", 16, env_kwargs={"max_episode_steps": _TIME_LIMIT})
    settings = {"n_steps": 128, "batch_size": 128, "ent_coef": 0.01}
    model = algorithm("MlpPolicy", envs, seed=seed, device="cpu", **settings).learn(steps)
    returns = np.array([episode["r"] for episode in model.ep_info_buffer])
    return f"{np.mean(returns > -_TIME_LIMIT):.0%} ({returns.mean():.0f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=500_000)
    args = parser.parse_args()
    torch.set_num_threads(1)
    seeds = range(args.seeds)
    rows = [["reached the flag (return)", *(f"seed {seed}" for seed in seeds)]]
    for name, algorithm in {"RND": manuals_rnd(), "PPO": PPO}.items():
        rows.append([name, *(outcome(algorithm, seed, args.steps) for seed in seeds)])
    print(columns(rows))


if __name__ == "__main__":
    main()
