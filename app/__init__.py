"""Stable-Baselines3, several times faster, with every process on the device that you asked for.

Importing this loads neither torch nor Hydra: each name is loaded when it is first used.
"""

import importlib
from typing import TYPE_CHECKING

from .errors import BerthError, check_extra

if TYPE_CHECKING:
    from .api.run import Run, runs
    from .api.starting import sweep, train
    from .devices.placement import use_device
    from .envs.subproc import SubprocVecEnv
    from .sb3.a2c import A2C
    from .sb3.crossq import CrossQ as CrossQ
    from .sb3.dqn import DQN
    from .sb3.maskable_ppo import MaskablePPO as MaskablePPO
    from .sb3.maskable_recurrent_ppo import MaskableRecurrentPPO as MaskableRecurrentPPO
    from .sb3.ppo import PPO
    from .sb3.qrdqn import QRDQN as QRDQN
    from .sb3.recurrent_ppo import RecurrentPPO as RecurrentPPO
    from .sb3.sac import SAC
    from .sb3.td3 import DDPG, TD3
    from .sb3.tqc import TQC as TQC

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
    "runs",
    "sweep",
    "train",
    "use_device",
]

_HOMES = {
    "A2C": "sb3.a2c",
    "CrossQ": "sb3.crossq",
    "DDPG": "sb3.td3",
    "DQN": "sb3.dqn",
    "MaskablePPO": "sb3.maskable_ppo",  # it needs an extra, so `import *` leaves it out
    "MaskableRecurrentPPO": "sb3.maskable_recurrent_ppo",
    "PPO": "sb3.ppo",
    "QRDQN": "sb3.qrdqn",
    "RecurrentPPO": "sb3.recurrent_ppo",
    "SAC": "sb3.sac",
    "TD3": "sb3.td3",
    "TQC": "sb3.tqc",
    "Run": "api.run",
    "SubprocVecEnv": "envs.subproc",
    "runs": "api.run",
    "sweep": "api.starting",
    "train": "api.starting",
    "use_device": "devices.placement",
}

if not TYPE_CHECKING:  # or type checkers would accept any name at all

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'berth' has no attribute {name!r}")
        if name not in __all__:
            check_extra(f"berth.{name}", "contrib", "sb3_contrib")
        return getattr(importlib.import_module(f"berth.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
