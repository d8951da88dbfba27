"""The share of a run that the default checkpoints take, by the run's own clock."""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.workloads import WORKLOADS
from berth.terminal import columns

# Long enough for a checkpoint by steps or by time, as well as the last one.
RUNS = {"ppo-tuned": 400_000, "dqn": 120_000, "sac": 11_000}


def main() -> None:
    rows = [["workload", "steps", "run, s", "saves", "saving, s", "share"]]
    for name, steps in RUNS.items():
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "app", *WORKLOADS[name].overrides()]
            command += [f"total_timesteps={steps}", f"hydra.run.dir={folder}"]
            start = time.perf_counter()
            subprocess.run(
                [*command, "hydra.verbose=berth.training.checkpointer"],
                check=True,
                stdout=subprocess.DEVNULL,
            )
            seconds, log = time.perf_counter() - start, Path(folder, "train.log").read_text()
        saves = list(map(float, re.findall(r"Saved at .* in (\S+) s", log)))
        metrics = [
            f"{seconds:.1f}",
            str(len(saves)),
            f"{sum(saves):.2f}",
            f"{sum(saves) / seconds:.2%}",
        ]
        rows.append([name, f"{steps:,}", *metrics])
    print(columns(rows))


if __name__ == "__main__":
    main()
