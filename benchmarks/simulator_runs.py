"""One timed run for `benchmarks.simulators`: rsl_rl's as a program, and Berth's as a callback."""

import dataclasses
import importlib
import json
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
from stable_baselines3.common.callbacks import BaseCallback

from benchmarks.simulators import TASK, TASK_ENVS


class Batch:
    """4,096 envs with 48 observations and 12 actions, whose step costs next to nothing."""

    num_actions, max_episode_length, cfg = 12, 500, None

    def __init__(self, num_envs: int = 4096) -> None:
        self.num_envs, self.device = num_envs, "cuda" if torch.cuda.is_available() else "cpu"
        self.state = torch.randn(num_envs, 48, device=self.device)
        self.effect = torch.randn(self.num_actions, 48, device=self.device) / 20
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=self.device)

    def get_observations(self) -> Any:
        from tensordict import TensorDict  # which comes with rsl_rl

        return TensorDict({"policy": self.state}, batch_size=[self.num_envs])

    def step(self, actions: torch.Tensor) -> tuple[Any, ...]:
        self.episode_length_buf += 1
        dones = self.episode_length_buf >= self.max_episode_length
        self.episode_length_buf *= ~dones
        moved = 0.95 * self.state + actions @ self.effect
        self.state = torch.where(dones[:, None], torch.randn_like(moved), moved)
        return self.get_observations(), -moved.square().mean(1), dones, {"time_outs": dones}


class Iterations:
    """Writes down each iteration, and says when the goal or the limit has been reached."""

    def __init__(self) -> None:
        self._file, self._goal, self._most = json.loads(os.environ["BENCHMARK"])
        self._rows: list[dict[str, float]] = []

    def add(self, collect: float, update: float, returns: list[float]) -> bool:
        mean = statistics.fmean(returns) if returns else 0.0
        self._rows.append({"collect": collect, "update": update, "return": mean})
        Path(self._file).write_text(json.dumps(self._rows))
        return bool(mean >= float(self._goal) or len(self._rows) >= self._most)


class Stopwatch(BaseCallback):
    """All that Berth does between two rollouts counts as its update, logging included."""

    reads_locals = False

    def __init__(self) -> None:
        super().__init__()
        self._iterations, self._done, self._began, self._collected = Iterations(), False, 0.0, 0.0

    def _on_rollout_start(self) -> None:
        now = _now()
        if self._collected:
            returns = [episode["r"] for episode in self.model.ep_info_buffer or ()]
            times = self._collected - self._began, now - self._collected
            self._done = self._iterations.add(*times, returns)
        self._began = _now()

    def _on_rollout_end(self) -> None:
        self._collected = _now()

    def _on_step(self) -> bool:
        return not self._done


def _now() -> float:
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()
    return time.perf_counter()


def train_rsl_rl(env_id: str, seed: int, device: str) -> None:
    """Train as mjlab's own script does, and take the times that rsl_rl itself reports."""
    import mjlab.rl as rl
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.tasks import registry

    importlib.import_module("mjlab.tasks")
    torch.manual_seed(seed)
    settings, device = registry.load_rl_cfg(TASK), "cuda:0" if device == "cuda" else device
    if env_id == TASK:
        task = registry.load_env_cfg(TASK)
        task.scene.num_envs, task.seed = TASK_ENVS, seed
        env = rl.RslRlVecEnvWrapper(ManagerBasedRlEnv(task, device), settings.clip_actions)
    else:
        env, settings = Batch(), rl.RslRlOnPolicyRunnerCfg(num_steps_per_env=24)
        settings.obs_groups = {"actor": ("policy",), "critic": ("policy",)}
        for network in (settings.actor, settings.critic):
            network.hidden_dims, network.obs_normalization = (64, 64), True
    iterations = Iterations()
    folder = Path(json.loads(os.environ["BENCHMARK"])[0]).parent
    plain = dataclasses.asdict(settings) | {"logger": "tensorboard"}
    runner = rl.MjlabOnPolicyRunner(env, plain, str(folder), device)
    log, runner.save = runner.logger.log, lambda *_: None

    def log_and_note(**named: Any) -> None:
        log(**named)
        if iterations.add(named["collect_time"], named["learn_time"], [*runner.logger.rewbuffer]):
            sys.exit()

    runner.logger.log = log_and_note
    runner.learn(10**6, init_at_random_ep_len=env_id == TASK)


if __name__ == "__main__":
    train_rsl_rl(sys.argv[1], int(sys.argv[2]), sys.argv[3])
