"""Train with the default presets over three seeds, and score each policy on 100 episodes.

Usage: python -m benchmarks.presets [ALGO...]
"""

import json
import statistics
import subprocess
import sys
import tempfile
from datetime import datetime
from pathlib import Path

from berth.stored.folder import read_record
from berth.terminal import columns

SEEDS = 3
# The floor is RL Zoo's published mean less its deviation; for CartPole's 500 +/- 0, it is 475.
FLOORS = {
    ("ppo", "CartPole-v1"): 475,
    ("dqn", "CartPole-v1"): 475,
    ("ppo", "Pendulum-v1"): -172 - 104,
    ("sac", "Pendulum-v1"): -157 - 89,
    ("ppo", "LunarLander-v3"): 242 - 32,
}


def berth(*arguments: object) -> str:
    command = [sys.executable, "-m", "app", *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def score(runs: list[Path], policy: str) -> str:
    asked = ("--json", f"model={policy}", "eval.episodes=100")
    means = [json.loads(berth("evaluate", run, *asked))["mean_return"] for run in runs]
    return f"{statistics.fmean(means):.0f} ({', '.join(f'{mean:.0f}' for mean in means)})"


def seconds(run: Path) -> float:
    started, ended = (datetime.fromisoformat(read_record(run)[key]) for key in ("started", "ended"))
    return (ended - started).total_seconds()


def main() -> None:
    rows = [["algo", "env", "steps", "floor", "best/", "last", "s a run"]]
    for (algo, env), floor in FLOORS.items():
        if sys.argv[1:] and algo not in sys.argv[1:]:
            continue
        with tempfile.TemporaryDirectory() as sweep:
            task = (f"algo={algo}", f"env={env}", f"seed=range({SEEDS})")
            berth("-m", *task, f"hydra.sweep.dir={sweep}")
            runs = [Path(sweep, str(job)) for job in range(SEEDS)]
            steps = read_record(runs[0])["total_timesteps"]
            figures = [score(runs, "best"), score(runs, "last")]
            figures.append(f"{statistics.fmean(map(seconds, runs)):.0f}")
        rows.append([algo, env, f"{steps:,}", str(floor), *figures])
        print(*rows[-1], file=sys.stderr)
    print(columns(rows))


if __name__ == "__main__":
    main()
