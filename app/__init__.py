"""Stable-Baselines3, several times faster, with every process on the device that you asked for.

Importing this loads neither torch nor Hydra: each name is loaded when it is first used.
"""

import importlib
from typing import TYPE_CHECKING

from .errors import BerthError

if TYPE_CHECKING:
    from .algorithms.a2c import A2C
    from .algorithms.dqn import DQN
    from .algorithms.ppo import PPO
    from .algorithms.sac import SAC
    from .algorithms.td3 import DDPG, TD3
    from .api.run import Run
    from .api.starting import sweep, train
    from .devices.placement import use_device
    from .envs.subproc import SubprocVecEnv

__all__ = [
    "A2C",
    "DDPG",
    "DQN",
    "PPO",
    "SAC",
    "TD3",
    "BerthError",
    "Run",
    "SubprocVecEnv",
    "sweep",
    "train",
    "use_device",
]

_HOMES = {
    "A2C": "algorithms.a2c",
    "DDPG": "algorithms.td3",
    "DQN": "algorithms.dqn",
    "PPO": "algorithms.ppo",
    "SAC": "algorithms.sac",
    "TD3": "algorithms.td3",
    "Run": "api.run",
    "SubprocVecEnv": "envs.subproc",
    "sweep": "api.starting",
    "train": "api.starting",
    "use_device": "devices.placement",
}

if not TYPE_CHECKING:  # or type checkers would accept any name at all

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'berth' has no attribute {name!r}")
        return getattr(importlib.import_module(f"berth.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
