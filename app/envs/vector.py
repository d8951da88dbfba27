"""Make a Gymnasium vector env, and meet it with NumPy arrays whatever it computes with."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from app.config.schema import EnvConfig
from app.envs.api import check_result
from app.envs.make import creating, registered_name, wrapped
from app.envs.values import NotANumber
from app.errors import RequestError

Vector = VectorEnv[Any, Any, Any]
Step = tuple[Any, Any, Any, Any, dict[str, Any]]


class Source(VectorWrapper):
    """Beneath the user's wrappers. It keeps the env's own rewards, to add up its episodes."""

    scores: Any = 0.0
    games_over: Any = True  # which of the episodes that ended were not merely lives

    def __init__(self, env: Vector, env_id: str) -> None:
        super().__init__(env)
        self._env_id, self._shape = env_id, (env.num_envs,)
        self._device: Any = None  # where its tensors are, if it deals in torch's

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        result = self.env.reset(seed=seed, options=options)
        check_result(self._env_id, "reset", result)
        return self._to_host(result[0]), self._info_to_host(result[1])

    def step(self, actions: Any) -> Step:
        if self._device is not None:
            actions = self._to_device(actions)
        result = self.env.step(actions)
        check_result(self._env_id, "step", result)
        observations, rewards, terminated, truncated = map(self._to_host, result[:4])
        rewards = self._column(rewards, "rewards")
        self.scores = rewards.copy()
        flags = self._column(terminated, "flags"), self._column(truncated, "flags")
        return observations, rewards, *flags, self._info_to_host(result[4])

    def _column(self, values: Any, name: str) -> Any:
        """One number for each env, from any shape that holds as many, or from one for all."""
        array = np.asarray(values)
        if array.dtype.kind not in "biuf" or array.size not in (1, self._shape[0]):
            raise NotANumber(
                f"{name} of {array.dtype} and shape {array.shape}, not one for each of its "
                f"{self._shape[0]} envs"
            )
        return array if array.shape == self._shape else np.resize(array, self._shape)

    def _to_device(self, actions: Any) -> Any:
        if isinstance(actions, dict):
            return {key: self._to_device(part) for key, part in actions.items()}
        if type(actions) is tuple:
            return tuple(map(self._to_device, actions))
        return sys.modules["torch"].as_tensor(actions, device=self._device)

    def _to_host(self, value: Any) -> Any:
        return _map_leaves(self._noted_array, value)

    def _info_to_host(self, info: Any) -> Any:
        return _map_leaves(_array_or_itself, info)

    def _noted_array(self, value: Any) -> Any:
        if self._device is None and hasattr(value, "detach"):
            self._device = value.device
        return _array(value)


def _map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map_leaves(change, part) for key, part in value.items()}
    if type(value) is tuple:
        return tuple(_map_leaves(change, part) for part in value)
    if isinstance(value, np.ndarray):
        if value.dtype.hasobject and value.ndim == 1:
            return np.fromiter((_map_leaves(change, part) for part in value), object, len(value))
        return np.asarray(value)
    return change(value)


def _array(value: Any) -> Any:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        return (value.float() if value.dtype is sys.modules["torch"].bfloat16 else value).numpy()
    if hasattr(value, "__dlpack__"):  # CuPy's arrays have `get`, and JAX's convert themselves
        return value.get() if hasattr(value, "get") else np.asarray(value)
    return value


def _array_or_itself(value: Any) -> Any:
    """An info may hold a sparse tensor, or any object with a method of such a name."""
    if hasattr(value, "__dlpack__"):
        with contextlib.suppress(Exception):
            return _array(value)
    return value


def make_vector(config: EnvConfig, n_envs: int) -> tuple[Vector, Source]:
    name = registered_name(config)
    with creating(config):
        env = gym.make_vec(name, n_envs, "vector_entry_point", **config.kwargs)
    if "autoreset_mode" not in env.metadata:
        raise RequestError(
            f"{config.id} does not say when it resets an env whose episode has ended. Set its "
            f"metadata['autoreset_mode'] to one of {', '.join(map(str, AutoresetMode))}."
        )
    source = Source(env, config.id)
    return wrapped(source, config), source
