"""Learning curves of the two engines over five seeds, drawn into docs/curves.png."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from matplotlib import pyplot

from berth.stored.metrics import METRICS
from berth.terminal import columns

SEEDS = 5
ENGINES = ("sb3", "fast")
TASKS = {
    "PPO, CartPole": "total_timesteps=20480 eval.every=2048",
    "DQN, CartPole": "algo=dqn total_timesteps=30720 eval.every=3072",
    "SAC, Pendulum": (
        "algo=sac env=Pendulum-v1 total_timesteps=6000 eval.every=600 policy.net_arch=[64,64]"
    ),
}


def curve(folder: Path) -> dict[int, float]:
    rows = map(json.loads, (folder / METRICS).read_text().splitlines())
    return {row["timesteps"]: row["eval/mean_reward"] for row in rows if "eval/mean_reward" in row}


def main() -> None:
    figure, panels = pyplot.subplots(1, len(TASKS), figsize=(12, 3.2), layout="constrained")
    table = [["mean return over the curve", *ENGINES]]
    for panel, (title, overrides) in zip(panels, TASKS.items(), strict=True):
        with tempfile.TemporaryDirectory() as sweep:
            command = [sys.executable, "-m", "app", "-m", f"engine={','.join(ENGINES)}"]
            command += [f"seed=range({SEEDS})", "device=cpu", f"hydra.sweep.dir={sweep}"]
            subprocess.run([*command, *overrides.split()], check=True, stdout=subprocess.DEVNULL)
            curves = [curve(Path(sweep, str(job))) for job in range(len(ENGINES) * SEEDS)]
        steps = list(curves[0])
        returns = np.array([list(c.values()) for c in curves]).reshape(len(ENGINES), SEEDS, -1)
        for engine, runs in zip(ENGINES, returns, strict=True):
            panel.plot(steps, runs.mean(0), "--" if engine == "fast" else "-", label=engine)
            panel.fill_between(steps, runs.min(0), runs.max(0), alpha=0.2)
        panel.set(title=title, xlabel="timesteps")
        table.append([title, *(f"{m.mean():.0f} +/- {m.std(ddof=1):.0f}" for m in returns.mean(2))])
    panels[0].set_ylabel("evaluation return")
    panels[0].legend(title="engine")
    figure.savefig(Path(__file__).parents[1] / "docs/curves.png", dpi=90)
    print(columns(table))


if __name__ == "__main__":
    main()
