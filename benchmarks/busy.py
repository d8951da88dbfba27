"""Speed with the default threads beside two busy processes a core, as a share of one thread's.

The two take turns, so that they see the same machine. With `--load 0` it shows what threads gain.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from benchmarks.workloads import Timesteps, Workload
from berth.devices.host import usable_cores
from berth.terminal import columns

_MODULE = "benchmarks.busy"
_TURNS = 5
_TURN_SECONDS = 0.8  # a turn ends at the next rollout's start
_PPO = {"n_steps": 64, "batch_size": 64, "n_epochs": 4}
_CNN = {"n_steps": 16, "batch_size": 64, "n_epochs": 4}
_WORKLOADS = {
    "mlp": Workload("ppo", "CartPole-v1", 4, Timesteps(512), _PPO),
    "extractor": Workload("ppo", "CartPole-v1", 4, Timesteps(512), _PPO),
    "sac": Workload("sac", "Pendulum-v1", 1, Timesteps(110)),
    "cnn": Workload("ppo", "ALE/Pong-v5", 4, Timesteps(64), _CNN),
    "lstm": Workload("ppo_lstm", "CartPole-v1", 4, Timesteps(256), _PPO),
}


class Small(BaseFeaturesExtractor):
    def __init__(self, observation_space: Any) -> None:
        super().__init__(observation_space, 32)
        self.linear = torch.nn.Linear(observation_space.shape[0], 32)

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.linear(observations))


class Clock(BaseCallback):
    """Trains in turns with the other contender, and writes a line to its own file for each."""

    reads_locals = False

    def __init__(self, warm_up: int, folder: str, number: int) -> None:
        super().__init__()
        self._warm_up = warm_up
        self._own = Path(folder, str(number))
        self._other = Path(folder, str(1 - number))
        self._go = Path(folder, "go")
        self._number = number
        self._turns = 0
        self._began: tuple[int, float] | None = None

    def _on_rollout_start(self) -> None:
        steps = self.model.num_timesteps
        if steps < self._warm_up:
            return
        if self._began is None:
            self._own.touch()
        else:
            seconds = time.perf_counter() - self._began[1]
            if seconds < _TURN_SECONDS:
                return
            with self._own.open("a") as file:
                print(steps - self._began[0], seconds, torch.get_num_threads(), file=file)
            self._turns += 1
        others_turns = min(self._turns + self._number, _TURNS)
        while not self._go.exists() or self._other.read_text().count("\n") < others_turns:
            time.sleep(0.02)
        self._began = steps, time.perf_counter()

    def _on_step(self) -> bool:
        return self._turns < _TURNS


def script(name: str, folder: str, number: int) -> None:
    """Train as a script does, with torch imported before Berth has a say."""
    from stable_baselines3.common.env_util import make_atari_env, make_vec_env
    from stable_baselines3.common.vec_env import VecEnv, VecFrameStack

    import berth

    workload = _WORKLOADS[name]
    envs: VecEnv
    if workload.atari:
        envs = VecFrameStack(make_atari_env(f"ale_py:{workload.env}", workload.n_envs), 4)
    else:
        envs = make_vec_env(workload.env, workload.n_envs)
    algorithm = getattr(berth, {"sac": "SAC", "lstm": "RecurrentPPO"}.get(name, "PPO"))
    policy = {"cnn": "CnnPolicy", "lstm": "MlpLstmPolicy"}.get(name, "MlpPolicy")
    own = {"features_extractor_class": Small} if name == "extractor" else {}
    model = algorithm(policy, envs, policy_kwargs=own, seed=0, device="cpu", **workload.settings)
    model.learn(10**9, Clock(workload.steps.warm_up, folder, number))


def start(kind: str, name: str, folder: Path, number: int) -> "subprocess.Popen[bytes]":
    """Start contender 0, which has the defaults, or 1, which has one thread."""
    workload = _WORKLOADS[name]
    code = f"import {_MODULE} as b; b.script({name!r}, {str(folder)!r}, {number})"
    arguments = ["-c", code]
    if kind == "application":
        settings = f"warm_up: {workload.steps.warm_up}, folder: '{folder}', number: {number}"
        arguments = ["-m", "app", *workload.overrides(), "total_timesteps=1e9"]
        arguments += [f"callbacks=[{{{_MODULE}.Clock: {{{settings}}}}}]", "checkpoint.every=0"]
        arguments += ["snapshot=false", "device=cpu", "vecenv=dummy"]
        arguments.append(f"hydra.run.dir={folder}/run{number}")
        if name == "extractor":
            arguments.append(f"policy.features_extractor_class={_MODULE}.Small")
    environ = os.environ | ({"OMP_NUM_THREADS": "1"} if number else {})
    with (folder / "log").open("ab") as log:
        return subprocess.Popen([sys.executable, *arguments], env=environ, stdout=log, stderr=log)


def measure(kind: str, name: str, load: int) -> list[str]:
    """Return the default's threads and speed, one thread's speed, and the share."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        folder = Path(scratch)
        children = [start(kind, name, folder, number) for number in (0, 1)]
        for child in children:
            stack.callback(child.kill)
        files = folder / "0", folder / "1"
        while any(child.poll() is None for child in children):
            if any(child.poll() for child in children):
                sys.exit(f"The {kind} failed on {name}:\n{(folder / 'log').read_text()}")
            if all(map(Path.exists, files)) and not (folder / "go").exists():
                stack.enter_context(busy(load * usable_cores()))
                (folder / "go").touch()
            time.sleep(0.05)
        turns = [np.loadtxt(file) for file in files]
    speed, alone = (each[:, 0].sum() / each[:, 1].sum() for each in turns)
    return [f"{turns[0][0, 2]:.0f}", f"{speed:,.0f}", f"{alone:,.0f}", f"{speed / alone:.0%}"]


@contextlib.contextmanager
def busy(count: int) -> Iterator[None]:
    """Keep some processes spinning. Each ends by itself if this one is killed."""
    code = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(10**6))"
    processes = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(_WORKLOADS))
    parser.add_argument("--only", choices=("application", "script"))
    parser.add_argument("--load", type=int, default=2, help="busy processes a core")
    args = parser.parse_args()
    rows = [["workload", "as", "threads", "steps/s", "on one thread", "share"]]
    for name in args.workloads:
        for kind in [args.only] if args.only else ["application", "script"]:
            rows.append([name, kind, *measure(kind, name, args.load)])
    print(columns(rows))


if __name__ == "__main__":
    main()
