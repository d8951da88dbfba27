"""Several ranks beside one on the 4,096-env workload, with a core or a GPU for each.

It also counts an iteration's collectives, and calculates from that how more GPUs would scale.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from benchmarks.simulator_runs import Batch
from berth.terminal import columns

ROOT = Path(__file__).parents[1]
ENVS, STEPS, ITERATIONS, WARM_UP = 4096, 24, 10, 2
RUN: tuple[str, ...] = (
    "env=benchmarks.ranks:PlainBatch",
    "vecenv=native",
    "preset=rsl_rl",
    "eval.every=0",
)
RUN += ("policy.net_arch=[64,64]", "device.threads=1", f"vecenv.n_envs={ENVS}")

# The calculation's assumptions: a legged robot's usual networks, and 4,096 envs on each GPU.
SECONDS_AN_ITERATION = 1.0
GRADIENT_BYTES = 4 * 400_000
# By GPUs and collectives: seconds for each hop of a ring, and bytes a second. 64 span machines.
LINKS = {(8, "nccl"): (5e-6, 10e9), (8, "gloo"): (100e-6, 2e9)}
LINKS |= {(64, "nccl"): (15e-6, 10e9), (64, "gloo"): (100e-6, 1.2e9)}


class PlainBatch(Batch):
    """The same batch, without rsl_rl's own class of dict."""

    def get_observations(self) -> Any:
        return {"policy": self.state}


class Stopwatch(BaseCallback):
    """Has rank 0 write down each iteration's seconds, collectives and gradient steps."""

    reads_locals = False

    def __init__(self, file: str) -> None:
        super().__init__()
        self._file = file
        self._marks: list[tuple[float, int]] = []

    def _on_rollout_start(self) -> None:
        model: Any = self.model
        ranks = model.fast_engine.jit.ranks
        self._marks.append((time.perf_counter(), ranks.collectives if ranks else 0))

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        model: Any = self.model
        pairs = list(zip(self._marks[WARM_UP:], self._marks[WARM_UP + 1 :], strict=False))
        found = {
            "seconds": statistics.median(end[0] - start[0] for start, end in pairs),
            "collectives": [end[1] - start[1] for start, end in pairs],
            "gradient_steps": model.n_epochs * ENVS * STEPS // model.batch_size,
        }
        Path(self._file).write_text(json.dumps(found))


def train(ranks: int, device: str) -> dict[str, Any]:
    """Train in a fresh process that may use one core for each rank."""
    cores = sorted(os.sched_getaffinity(0))[:ranks]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "run/times.json")
        command = [sys.executable, "-m", "app", *RUN, f"device={device}", f"device.count={ranks}"]
        command += [f"total_timesteps={ENVS * STEPS * (ITERATIONS + 1)}"]
        command += [f"callbacks=[{{benchmarks.ranks.Stopwatch:{{file:{file}}}}}]"]
        done = subprocess.run(
            [*command, f"hydra.run.dir={file.parent}"],
            cwd=ROOT,
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode:
            sys.exit(f"{ranks} rank(s) failed:\n{done.stderr[-3000:]}")
        return dict(json.loads(file.read_text()))


def efficiency(gpus: int, kind: str, gradient_steps: int, others: int) -> float:
    """Calculate the share of its time that a rank computes for, if none is slower than another."""

    def ring(links: tuple[float, float], size: int) -> float:
        latency, bandwidth = links
        return 2 * (gpus - 1) * (latency + size / gpus / bandwidth)

    exchanging = gradient_steps * ring(LINKS[gpus, kind], GRADIENT_BYTES)
    exchanging += others * ring(LINKS[gpus, "gloo"], 4096 * gpus)  # notes always go by gloo
    return SECONDS_AN_ITERATION / (SECONDS_AN_ITERATION + exchanging)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    rounds = [[train(count, args.device) for count in (1, args.ranks)] for _ in range(args.rounds)]
    rows = [["seconds an iteration", "1 rank", f"{args.ranks} ranks", "speed-up"]]
    for number, (one, several) in enumerate(rounds, 1):
        seconds = one["seconds"], several["seconds"], one["seconds"] / several["seconds"]
        rows.append([f"round {number}", *(f"{each:.3g}" for each in seconds)])
    last = rounds[-1][1]
    steps = last["gradient_steps"]
    others = [count - steps for count in last["collectives"]]
    print(columns(rows))
    fewest, most = min(last["collectives"]), max(last["collectives"])
    print(f"\nAn iteration has {steps} gradient steps, and {fewest} to {most} collectives.")
    usual = math.ceil(statistics.fmean(others))
    rows = [["calculated efficiency", "nccl", "gloo"]]
    for gpus in (8, 64):
        shares = (efficiency(gpus, kind, steps, usual) for kind in rows[0][1:])
        rows.append([f"{gpus} GPUs", *(f"{share:.0%}" for share in shares)])
    print(columns(rows))


if __name__ == "__main__":
    main()
