"""Make a Gymnasium vector env, and meet it with NumPy arrays whatever it computes with."""

import sys
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from app.config.schema import EnvConfig
from app.envs.make import creating, registered_name, wrapped
from app.errors import RequestError

Vector = VectorEnv[Any, Any, Any]
Step = tuple[Any, Any, Any, Any, dict[str, Any]]


class Source(VectorWrapper):
    """Beneath the user's wrappers. It keeps the env's own rewards, to add up its episodes."""

    scores: Any = 0.0
    games_over: Any = True  # which of the episodes that ended were not merely lives

    def __init__(self, env: Vector) -> None:
        super().__init__(env)
        self._device = None  # where its tensors are, if it deals in torch's

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        return self._to_host(self.env.reset(seed=seed, options=options))

    def step(self, actions: Any) -> Step:
        if self._device is not None:
            actions = sys.modules["torch"].as_tensor(actions, device=self._device)
        result: Step = self._to_host(self.env.step(actions))
        self.scores = result[1].copy()
        return result

    def _to_host(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._to_host(part) for key, part in value.items()}
        if type(value) is tuple:
            return tuple(map(self._to_host, value))
        if isinstance(value, np.ndarray) and value.dtype.hasobject and value.ndim == 1:
            return np.fromiter(map(self._to_host, value), object, len(value))
        if hasattr(value, "detach"):
            self._device = self._device or value.device
            return value.detach().cpu().numpy()
        if hasattr(value, "__dlpack__"):  # CuPy's arrays have `get`, and JAX's convert themselves
            return value.get() if hasattr(value, "get") else np.asarray(value)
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
    source = Source(env)
    return wrapped(source, config), source
