"""The training workloads, in a form that Berth, stock SB3 and SBX can each run."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Workload:
    algo: str
    env: str
    n_envs: int
    warm_up: int  # timesteps before the clock starts, which include an update
    timed: int  # timesteps on the clock
    minute: int  # timesteps that take stock SB3 about a minute on two cores
    settings: dict[str, Any] = field(default_factory=dict)
    net_arch: list[int] | None = None

    @property
    def atari(self) -> bool:
        return self.env.startswith("ALE/")

    def overrides(self) -> list[str]:
        overrides = [f"algo={self.algo}", f"env={self.env}", f"vecenv.n_envs={self.n_envs}"]
        overrides += [f"algo.{key}={value}" for key, value in self.settings.items()]
        if self.net_arch:
            overrides.append(f"policy.net_arch={self.net_arch}")
        if self.atari:
            wrapper = "{gymnasium.wrappers.AtariPreprocessing: {grayscale_newaxis: true}}"
            overrides += [
                "env.kwargs.frameskip=1",
                f"env.wrappers=[{wrapper}]",
                "env.frame_stack=4",
            ]
        return [*overrides, "preset=none", "eval.every=0"]


_TUNED = {"n_steps": 32, "batch_size": 256, "n_epochs": 20}
_DQN = {"batch_size": 64, "train_freq": 256, "gradient_steps": 128, "learning_starts": 1000}
_PONG = {"n_steps": 128, "batch_size": 256, "n_epochs": 4}

WORKLOADS = {
    "ppo-tuned": Workload("ppo", "CartPole-v1", 8, 1024, 12_288, 160_000, _TUNED),
    "ppo-single": Workload("ppo", "CartPole-v1", 1, 4096, 6144, 71_680),
    "ppo-mujoco": Workload("ppo", "HalfCheetah-v5", 8, 4096, 8192, 102_400, {"n_steps": 256}),
    "sac": Workload("sac", "Pendulum-v1", 1, 200, 400, 5000),
    "dqn": Workload("dqn", "CartPole-v1", 1, 1536, 4096, 51_200, _DQN, [256, 256]),
    "pong-cnn": Workload("ppo", "ALE/Pong-v5", 8, 2048, 2048, 10_240, _PONG),
}
