"""The `VecEnvWrapper`s with which Berth adapts envs to a policy."""

from collections.abc import Sequence

import numpy as np
from gymnasium import spaces
from numpy.typing import DTypeLike
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from ..trees import Array, Tree
from .spaces import Space


def has_whole_actions(space: Space) -> bool:
    """Say whether actions are a `Box` of integers, whose fractions SB3 would cut off."""
    return isinstance(space, spaces.Box) and space.low.dtype.kind != "f"


def rounded(actions: Array, box: Space, dtype: DTypeLike) -> Array:
    """Return the nearest whole actions that are within a `Box`'s bounds."""
    assert isinstance(box, spaces.Box)
    nearest: Array = np.clip(np.rint(actions), box.low, box.high)
    return nearest.astype(dtype)


class RoundedActions(VecEnvWrapper):
    """Shows the policy a `Box` of floats, and gives the envs the nearest integers."""

    def __init__(self, venv: VecEnv) -> None:
        assert isinstance(venv.action_space, spaces.Box)
        self._whole = venv.action_space
        low = self._whole.low.astype(np.float32)
        high = self._whole.high.astype(np.float32)
        super().__init__(venv, action_space=spaces.Box(low, high))

    def reset(self) -> VecEnvObs:
        return self.venv.reset()

    def step_async(self, actions: Array) -> None:
        self.venv.step_async(rounded(actions, self._whole, self._whole.dtype))

    def step_wait(self) -> VecEnvStepReturn:
        return self.venv.step_wait()


class InKeyOrder(VecEnvWrapper):
    """Puts the keys of observations in the order in which a trained network joins them."""

    def __init__(self, venv: VecEnv, keys: Sequence[str]) -> None:
        self._keys = keys
        space = venv.observation_space
        assert isinstance(space, spaces.Dict)
        super().__init__(venv, spaces.Dict([(key, space[key]) for key in keys]))

    def reset(self) -> VecEnvObs:
        return self._ordered(self.venv.reset())

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        for info in infos:
            if "terminal_observation" in info:
                info["terminal_observation"] = self._ordered(info["terminal_observation"])
        return self._ordered(observations), rewards, dones, infos

    def _ordered(self, observations: Tree) -> dict[str, Array]:
        return {key: observations[key] for key in self._keys}
