"""A stock script with only its import changed, beside the application."""

import argparse
import statistics
import subprocess
import sys
import time
from typing import Any

from benchmarks.train import Bench, Contender
from benchmarks.workloads import WORKLOADS
from berth.terminal import columns

_RATIOS = {
    "the changed import, over the application": ("import", "application"),
    "SB3's train() in a subclass, over stock SB3": ("own train", "SB3"),
}


def script_speed(kind: str, name: str) -> float:
    """Train as a script would, with torch's own thread count unless it is stock SB3."""
    import stable_baselines3 as sb3
    import torch
    from stable_baselines3.common.env_util import make_vec_env

    from berth.sb3.ppo import PPO

    class OwnTrain(PPO):  # type: ignore[misc]
        train = sb3.PPO.train

    workload = WORKLOADS[name]
    classes = {"SB3": sb3.PPO, "own train": OwnTrain}
    algorithm: Any = classes.get(kind, PPO)
    envs = make_vec_env(workload.env, workload.n_envs)
    model: Any = algorithm("MlpPolicy", envs, seed=0, device="cpu", **workload.settings)
    if kind == "SB3":
        torch.set_num_threads(1)  # its best
    model.learn(workload.steps.warm_up)
    first, began = model.num_timesteps, time.perf_counter()
    timed = workload.steps.fast if kind == "import" else workload.steps.slow
    model.learn(timed, reset_num_timesteps=False)
    return float(model.num_timesteps - first) / (time.perf_counter() - began)


def measure(kind: str, name: str) -> float:
    if kind == "application":
        return Bench(name).speed(Contender("berth"))
    code = f"import {__spec__.name} as b, sys; print(b.script_speed(*sys.argv[1:]))"
    return float(subprocess.check_output([sys.executable, "-c", code, kind, name]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["ppo-single", "ppo-tuned"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    rows = [["speed", *args.workloads]]
    for title, (kind, reference) in _RATIOS.items():
        rows.append([title])
        for name in args.workloads:
            ratios = [measure(kind, name) / measure(reference, name) for _ in range(args.rounds)]
            rows[-1].append(f"{statistics.median(ratios):.2f}x")
    print(columns(rows))


if __name__ == "__main__":
    main()
