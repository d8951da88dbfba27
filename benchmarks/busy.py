"""Speed with the default threads beside two busy processes a core, as a share of one thread's.

The load starts as training does. With `--load 0` it shows what threads gain.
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

import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from benchmarks.workloads import Workload
from berth.devices.host import usable_cores
from berth.terminal import columns

_MODULE = "benchmarks.busy"
_SECONDS = 5.0  # on the clock, which stops at the next rollout's start
_PPO = {"n_steps": 64, "batch_size": 64, "n_epochs": 4}
_CNN = {"n_steps": 16, "batch_size": 64, "n_epochs": 4}
_WORKLOADS = {
    "mlp": Workload("ppo", "CartPole-v1", 4, 512, 0, 0, _PPO),
    "extractor": Workload("ppo", "CartPole-v1", 4, 512, 0, 0, _PPO),
    "sac": Workload("sac", "Pendulum-v1", 1, 110, 0, 0),
    "cnn": Workload("ppo", "ALE/Pong-v5", 4, 64, 0, 0, _CNN),
    "lstm": Workload("ppo_lstm", "CartPole-v1", 4, 256, 0, 0, _PPO),
}


class Small(BaseFeaturesExtractor):
    def __init__(self, observation_space: Any) -> None:
        super().__init__(observation_space, 32)
        self.linear = torch.nn.Linear(observation_space.shape[0], 32)

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.linear(observations))


class Clock(BaseCallback):
    """Writes the speed of whole iterations and torch's threads to a file, and ends training."""

    reads_locals = False

    def __init__(self, warm_up: int, file: str) -> None:
        super().__init__()
        self._warm_up = warm_up
        self._file = Path(file)
        self._first: tuple[int, float] | None = None
        self._is_done = False

    def _on_training_start(self) -> None:
        self._file.touch()
        time.sleep(0.3)  # for the load to start

    def _on_rollout_start(self) -> None:
        steps = self.model.num_timesteps
        if self._first is None:
            if steps >= self._warm_up:
                self._first = steps, time.perf_counter()
            return
        seconds = time.perf_counter() - self._first[1]
        if seconds > _SECONDS:
            self._file.write_text(f"{(steps - self._first[0]) / seconds} {torch.get_num_threads()}")
            self._is_done = True

    def _on_step(self) -> bool:
        return not self._is_done


def script(name: str, file: str) -> None:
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
    model.learn(10**9, Clock(workload.warm_up, file))


def measure(kind: str, name: str, variables: dict[str, str], load: int) -> tuple[float, int]:
    """Return the steps a second, and the threads that torch had."""
    workload = _WORKLOADS[name]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "speed")
        arguments = ["-c", f"import {_MODULE} as b, sys; b.script(*sys.argv[1:])", name, str(file)]
        if kind == "application":
            clock = f"{_MODULE}.Clock: {{warm_up: {workload.warm_up}, file: '{file}'}}"
            arguments = ["-m", "app", *workload.overrides(), f"callbacks=[{{{clock}}}]"]
            arguments += ["total_timesteps=1e9", "checkpoint.every=0", "snapshot=false"]
            arguments += ["device=cpu", "vecenv=dummy", f"hydra.run.dir={folder}/run"]
            if name == "extractor":
                arguments.append(f"policy.features_extractor_class={_MODULE}.Small")
        environ = os.environ | variables
        log = Path(folder, "log")
        with log.open("wb") as output:
            command = [sys.executable, *arguments]
            child = subprocess.Popen(command, env=environ, stdout=output, stderr=output)
        while child.poll() is None and not file.exists():
            time.sleep(0.05)
        with busy(load * usable_cores()):
            if child.wait():
                sys.exit(f"The {kind} failed on {name}:\n{log.read_text()}")
        speed, threads = file.read_text().split()
    return float(speed), int(threads)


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
            speed, threads = measure(kind, name, {}, args.load)
            alone, _ = measure(kind, name, {"OMP_NUM_THREADS": "1"}, args.load)
            figures = f"{speed:,.0f}", f"{alone:,.0f}", f"{speed / alone:.0%}"
            rows.append([name, kind, str(threads), *figures])
    print(columns(rows))


if __name__ == "__main__":
    main()
