"""Berth beside rsl_rl: learning an mjlab task, and the cost of an iteration on a cheap batch.

It needs mjlab, which brings rsl_rl. `make test-sim-mujoco` makes .venv-sim/mujoco for that.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from berth.terminal import columns

ROOT = Path(__file__).parents[1]
TASK, TASK_ENVS, GOAL, MOST_ITERATIONS = "Mjlab-Cartpole-Balance", 256, 49, 300
BATCH, BATCH_ITERATIONS, WARM_UP = "benchmarks.simulator_runs:Batch", 12, 2
CONTENDERS = ("rsl_rl", "berth")

Iterations = list[dict[str, float]]


def train(env: str, seed: int, device: str, contender: str) -> Iterations:
    """Train in a fresh process on one thread, and return each iteration's times and mean return."""
    with tempfile.TemporaryDirectory() as folder:
        rows = Path(folder, "iterations.json")
        limits = (GOAL, MOST_ITERATIONS) if env == TASK else ("inf", BATCH_ITERATIONS)
        command = ["benchmarks.simulator_runs", env, str(seed), device]
        if contender == "berth":
            command = ["app", f"env={env}", f"seed={seed}", f"device={device}", "eval.every=0"]
            command += [f"hydra.run.dir={folder}/run", "device.threads=1", "total_timesteps=1e9"]
            command += ["callbacks=[benchmarks.simulator_runs.Stopwatch]"]
            batch = ["vecenv=native", "preset=rsl_rl", "policy.net_arch=[64,64]"]
            command += [f"vecenv.n_envs={TASK_ENVS}"] if env == TASK else batch
        variables = {"OMP_NUM_THREADS": "1", "MUJOCO_GL": "disable"}
        variables["BENCHMARK"] = json.dumps([str(rows), *limits])
        done = subprocess.run(
            [sys.executable, "-m", *command],
            cwd=ROOT,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode:
            sys.exit(f"{contender} failed on {env}:\n{done.stderr[-3000:]}")
        return json.loads(rows.read_text())


def side_by_side(env: str, seed: int, device: str) -> dict[str, Iterations]:
    """On the CPU the two run at once, so that a busy machine slows them alike."""
    with ThreadPoolExecutor(2 if device == "cpu" else 1) as pool:
        runs = pool.map(partial(train, env, seed, device), CONTENDERS)
        return dict(zip(CONTENDERS, runs, strict=True))


def learning(seeds: int, device: str, failures: list[str]) -> dict[str, Any]:
    found: dict[str, Any] = {name: {"iterations": [], "seconds": []} for name in CONTENDERS}
    for seed in range(seeds):
        for name, rows in side_by_side(TASK, seed, device).items():
            if rows[-1]["return"] < GOAL:
                failures.append(
                    f"{name} did not reach {GOAL} in {len(rows)} iterations of seed {seed}."
                )
            found[name]["iterations"].append(len(rows))
            found[name]["seconds"].append(sum(row["collect"] + row["update"] for row in rows))
    return found


def overhead(rounds: int, device: str) -> dict[str, Any]:
    found: dict[str, Any] = {name: {"collect": [], "update": []} for name in CONTENDERS}
    for seed in range(rounds):
        for name, rows in side_by_side(BATCH, seed, device).items():
            for part, seconds in found[name].items():
                seconds.append(statistics.median(row[part] for row in rows[WARM_UP:]))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("learning", "overhead"))
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    results: dict[str, Any] = {}
    failures: list[str] = []
    if args.only != "learning":
        results["overhead"] = overhead(args.seeds, args.device)
    if args.only != "overhead":
        results["learning"] = learning(args.seeds, args.device, failures)
    rows = [["mean (each seed)", *CONTENDERS, "ratio"]]
    for part, found in results.items():
        for figure in found["berth"]:
            each = [found[name][figure] for name in CONTENDERS]
            theirs, ours = means = list(map(statistics.mean, each))
            shown = [", ".join(f"{value:.3g}" for value in values) for values in each]
            cells = [f"{mean:.3g} ({text})" for mean, text in zip(means, shown, strict=True)]
            rows.append([f"{part}: {figure}", *cells, f"{ours / theirs:.2f}"])
    print(json.dumps(results) if args.json else columns(rows))
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
