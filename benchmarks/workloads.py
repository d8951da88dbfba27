"""The training workloads, in a form that Berth and its peers can each run."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Timesteps:
    warm_up: int  # before the clock starts; they include an update
    slow: int = 0  # on the clock, for SB3 and SBX
    fast: int = 0  # on the clock, for Berth and RLtools, which would be through `slow` too soon
    whole: int = 0  # of a run that is timed from start to exit


@dataclass(frozen=True)
class Workload:
    algo: str
    env: str
    n_envs: int
    steps: Timesteps
    settings: dict[str, Any] = field(default_factory=dict)
    net_arch: list[int] | None = None
    # Whether RLtools runs it too. Then all use its ReLU, and the actions in [-1, 1] that it needs.
    for_rltools: bool = False

    @property
    def atari(self) -> bool:
        return self.env.startswith("ALE/")

    def overrides(self) -> list[str]:
        overrides = [f"algo={self.algo}", f"env={self.env}", f"vecenv.n_envs={self.n_envs}"]
        overrides += [f"algo.{key}={value}" for key, value in self.settings.items()]
        if self.net_arch:
            overrides.append(f"policy.net_arch={self.net_arch}")
        if self.for_rltools:
            wrapper = "{gymnasium.wrappers.RescaleAction: {min_action: -1, max_action: 1}}"
            overrides += [f"env.wrappers=[{wrapper}]", "policy.activation_fn=ReLU"]
        if self.atari:
            wrapper = "{gymnasium.wrappers.AtariPreprocessing: {grayscale_newaxis: true}}"
            overrides += [
                "env.kwargs.frameskip=1",
                f"env.wrappers=[{wrapper}]",
                "env.frame_stack=4",
            ]
        return [*overrides, "preset=none", "eval.every=0"]

    def updates_in(self, timesteps: int) -> int:
        """Return what SB3 counts in `_n_updates`: PPO's epochs, and the others' gradient steps."""
        settings = _SB3_DEFAULTS | self.settings
        if self.algo == "ppo":
            rollouts = timesteps // (settings["n_steps"] * self.n_envs)
            return int(rollouts * settings["n_epochs"])
        rollout = settings["train_freq"] * self.n_envs
        rollouts = timesteps // rollout - settings["learning_starts"] // rollout
        return int(rollouts * settings["gradient_steps"])


_SB3_DEFAULTS = {
    "n_steps": 2048,
    "n_epochs": 10,
    "learning_starts": 100,
    "train_freq": 1,
    "gradient_steps": 1,
}
_TUNED = {"n_steps": 32, "batch_size": 256, "n_epochs": 20}
_SMALL_PPO = {"n_steps": 512, "batch_size": 64, "n_epochs": 10}
_SMALL_SAC = {"batch_size": 100, "learning_starts": 100}
_DQN = {"batch_size": 64, "train_freq": 256, "gradient_steps": 128, "learning_starts": 1000}
_PONG = {"n_steps": 128, "batch_size": 256, "n_epochs": 4}

# Each count of timesteps is one of whole rollouts.
WORKLOADS = {
    "ppo-single": Workload("ppo", "CartPole-v1", 1, Timesteps(4096, 6144, 65_536, 71_680)),
    "ppo-tuned": Workload(
        "ppo", "CartPole-v1", 8, Timesteps(1024, 12_288, 81_920, 160_000), _TUNED
    ),
    "ppo-mujoco": Workload(
        "ppo", "HalfCheetah-v5", 8, Timesteps(4096, 8192, 40_960, 102_400), {"n_steps": 256}
    ),
    "ppo-small": Workload(
        "ppo", "Pendulum-v1", 4, Timesteps(4096, 6144, 65_536, 100_352), _SMALL_PPO, [64, 64], True
    ),
    "dqn": Workload(
        "dqn", "CartPole-v1", 1, Timesteps(1536, 4096, 12_288, 51_200), _DQN, [256, 256]
    ),
    "sac": Workload("sac", "Pendulum-v1", 1, Timesteps(200, 400, 800, 5000)),
    "sac-small": Workload(
        "sac", "Pendulum-v1", 1, Timesteps(200, 500, 8000, 100_000), _SMALL_SAC, [64, 64], True
    ),
    "pong-cnn": Workload("ppo", "ALE/Pong-v5", 8, Timesteps(2048, 2048, 2048, 10_240), _PONG),
}
