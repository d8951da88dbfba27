"""Train one workload with RLtools. With MKL it cannot share a process with torch.

Usage: python -m benchmarks.rltools_peer WORKLOAD TIMESTEPS FOLDER

It compiles with `-O3 -march=native -ffast-math`, into a cache under TMPDIR.
"""

import importlib
import json
import re
import sys
import time
from pathlib import Path
from typing import Any

import gymnasium as gym

from benchmarks.workloads import WORKLOADS, Workload

_LEARNING_RATE = 3e-4  # SB3's


class Envs:
    """Makes RLtools' envs, and counts their steps until the clock starts."""

    def __init__(self, name: str) -> None:
        self.steps = 0
        self._name = name
        self._made: list[Any] = []

    def __call__(self) -> Any:
        env: Any = gym.make(self._name, disable_env_checker=True)  # as in Berth
        env = gym.wrappers.RescaleAction(env, -1, 1)  # type: ignore[arg-type]
        env.reset(seed=len(self._made))
        step = env.step

        def counted(action: Any) -> Any:
            self.steps += 1
            return step(action)

        env.step = counted
        self._made.append(env)
        return env

    def stop_counting(self) -> None:
        for env in self._made:
            del env.step


def parameters_for(workload: Workload) -> dict[str, Any]:
    """Return the workload in RLtools' terms. They are compiled in, so they suit its longest run."""
    settings = workload.settings
    assert workload.net_arch
    [width] = set(workload.net_arch)
    named: dict[str, Any] = {"N_ENVIRONMENTS": workload.n_envs, "OPTIMIZER_ALPHA": _LEARNING_RATE}
    for network in ("ACTOR", "CRITIC"):
        named[f"{network}_HIDDEN_DIM"] = width
        named[f"{network}_NUM_LAYERS"] = len(workload.net_arch) + 1  # with the output layer
        named[f"{network}_ACTIVATION_FUNCTION"] = "RELU"
    if workload.algo == "ppo":
        return named | {
            "TOTAL_STEP_LIMIT": workload.steps.whole,
            "ON_POLICY_RUNNER_STEPS_PER_ENV": settings["n_steps"],
            "BATCH_SIZE": settings["batch_size"],
            "N_EPOCHS": settings["n_epochs"],
            "INITIAL_ACTION_STD": 1.0,
            "ACTION_ENTROPY_COEFFICIENT": 0.0,
        }
    return named | {
        "STEP_LIMIT": workload.steps.whole,
        "ACTOR_BATCH_SIZE": settings["batch_size"],
        "CRITIC_BATCH_SIZE": settings["batch_size"],
        "N_WARMUP_STEPS": settings["learning_starts"],
        "ALPHA": 1.0,
    }


def compiled_counts(cache: str, algo: str) -> dict[str, int]:
    """Read the whole numbers from the header that RLtools has compiled."""
    header = Path(cache, "template", f"rltools_{algo}_default", "loop_core_config.h").read_text()
    return {name: int(count) for name, count in re.findall(r"TI (\w+) = (\d+);", header)}


def updates_in(iterations: int, counts: dict[str, int]) -> int:
    """Count as SB3 does. An iteration is a rollout and its epochs, or one step of SAC."""
    if "N_EPOCHS" in counts:
        return iterations * counts["N_EPOCHS"]
    intervals = [count for name, count in counts.items() if name.endswith("_INTERVAL")]
    assert intervals == [1, 1, 1], "each step must train the actor, the critics and their targets"
    assert counts["N_WARMUP_STEPS_ACTOR"] == counts["N_WARMUP_STEPS_CRITIC"]
    return min(iterations, counts["STEP_LIMIT"]) - counts["N_WARMUP_STEPS_CRITIC"]


def main() -> None:
    name, timesteps, folder = sys.argv[1:]
    workload = WORKLOADS[name]
    rltools = importlib.import_module("rltools")
    envs = Envs(workload.env)
    algorithm = getattr(rltools, workload.algo.upper())
    # With `force_blas` the build fails, and is not just slower, where it finds no MKL.
    module = algorithm(envs, enable_evaluation=False, force_blas=True, **parameters_for(workload))
    counts = compiled_counts(rltools.CACHE_PATH, workload.algo)
    steps_at_once = counts["N_ENVIRONMENTS"] * counts.get("ON_POLICY_RUNNER_STEPS_PER_ENV", 1)
    iterations = int(timesteps) // steps_at_once
    warm_ups = workload.steps.warm_up // steps_at_once
    state = module.State(0)
    for _ in range(warm_ups):
        state.step()
    assert envs.steps == workload.steps.warm_up, f"it took {envs.steps} steps to warm up"
    envs.stop_counting()
    marks = {envs.steps: time.perf_counter()}
    for _ in range(iterations - warm_ups):
        state.step()
    marks[iterations * steps_at_once] = time.perf_counter()
    Path(folder, "policy.h").write_text(state.export_policy())
    Path(folder, "marks.json").write_text(json.dumps([updates_in(iterations, counts), marks]))
    assert "torch" not in sys.modules


if __name__ == "__main__":
    main()
