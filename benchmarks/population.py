"""Compare population-based training with random search, on the same space and number of steps.

Each method's winner is scored on episodes that had no part in choosing it.

Usage: python -m benchmarks.population [--seeds N]
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from berth.api.run import runs

RUNS, STEPS, GENERATIONS, EPISODES = 8, 102_400, 5, 50
TASKS = ("Pendulum-v1", "LunarLander-v3")
SPACE = (
    "algo.learning_rate=tag(log,interval(1e-5,1e-2))",
    "algo.gamma=interval(0.9,0.999)",
    "algo.ent_coef=tag(log,interval(1e-5,1e-1))",
    "algo.n_epochs=int(interval(2,12))",
)
SHARED = (
    *("preset=none", "device=cpu", "vecenv=dummy", "vecenv.n_envs=8", "algo.n_steps=256"),
    *(f"total_timesteps={STEPS}", f"eval.every={STEPS // GENERATIONS}"),
)
METHODS = {
    "population": (
        *("hydra/sweeper=pbt", f"hydra.sweeper.population={RUNS}"),
        f"hydra.sweeper.every={STEPS // GENERATIONS}",
    ),
    "random search": (
        *("hydra/sweeper=optuna", f"hydra.sweeper.n_trials={RUNS}"),
        *(f"hydra.sweeper.n_startup_trials={RUNS}", "hydra.sweeper.pruner=none"),
    ),
}


def command(*words: str) -> str:
    """Run `berth`, and return its output."""
    done = subprocess.run([sys.executable, "-m", "app", *words], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stdout + done.stderr)
    return done.stdout


def winners_return(method: str, task: str, seed: int, folder: Path) -> tuple[float, float]:
    """Return the winner's mean return on unseen episodes, and the seconds that finding it took."""
    seeds = f"seed={seed}", f"hydra.sweeper.seed={seed}"
    start = time.perf_counter()
    where = f"env={task}", f"hydra.sweep.dir={folder}"
    command("-m", *METHODS[method], *SHARED, *SPACE, *seeds, *where)
    seconds = time.perf_counter() - start
    winner = runs(folder, sort="return")[0]
    scored = command("evaluate", str(winner.path), "--json", f"eval.episodes={EPISODES}")
    return json.loads(scored)["mean_return"], seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = range(parser.parse_args().seeds)
    for task in TASKS:
        for method in METHODS:
            with tempfile.TemporaryDirectory() as top:
                results = [winners_return(method, task, n, Path(top, str(n))) for n in seeds]
            returns, seconds = zip(*results, strict=True)
            each = ", ".join(f"{value:.0f}" for value in returns)
            means = statistics.fmean(returns), statistics.fmean(seconds)
            print(f"{task}, {method}: {means[0]:.0f} ({each}), {means[1]:.0f} s", flush=True)


if __name__ == "__main__":
    main()
