"""The wrappers for an env whose allowed actions change, as `algo=maskable_ppo` needs."""

import functools
import math
from collections.abc import Callable
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from app.config.dotted import locate
from app.errors import RequestError, suggest

MASKS = "action_masks"  # sb3-contrib's name for the method


class MaskReporter(gym.Wrapper[Any, Any, Any, Any]):
    """Puts in each info the actions that are allowed next, so that they travel with the step."""

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**arguments)
        info = self._with_masks(info)
        wanted = _mask_size(self.action_space)
        if wanted and (info[MASKS].size != wanted or info[MASKS].dtype.kind not in "biuf"):
            raise RequestError(
                f"The env's {MASKS}() returned {info[MASKS].dtype} of shape {info[MASKS].shape}. "
                f"For {self.action_space}, make it return {wanted} flags in one array."
            )
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        info = info if terminated or truncated else self._with_masks(info)
        return observation, reward, terminated, truncated, info

    def _with_masks(self, info: dict[str, Any]) -> dict[str, Any]:
        return {**info, MASKS: np.array(self.env.get_wrapper_attr(MASKS)())}


class ActionMasker(gym.Wrapper[Any, Any, Any, Any]):
    """Stands in for sb3-contrib's, which loads torch and sees only the outermost wrapper."""

    def __init__(self, env: gym.Env[Any, Any], action_mask_fn: str) -> None:
        super().__init__(env)
        name, key = str(action_mask_fn), "env.wrappers: ActionMasker"
        self._masks: Callable[[], Any]
        if "." in name or ":" in name:
            self._masks = functools.partial(locate(name, key), _AnyLayer(env))
        elif env.has_wrapper_attr(name) and callable(env.get_wrapper_attr(name)):
            self._masks = env.get_wrapper_attr(name)
        else:
            raise RequestError(
                f"{key}: the env has no method {name}.{suggest(name, dir(env.unwrapped))} As "
                "action_mask_fn, name one of its methods, or my_module.function that takes the env."
            )

    def action_masks(self) -> Any:
        return self._masks()


class _AnyLayer:
    """An env with the attributes of all its layers: a mask function is written for the bare one."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        self.__env = env

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_AnyLayer")):  # asked for while it is copied or unpickled
            raise AttributeError(name)
        return self.__env.get_wrapper_attr(name)


def _mask_size(space: spaces.Space[Any]) -> int | None:
    if isinstance(space, spaces.Discrete):
        return int(space.n)
    if isinstance(space, spaces.MultiDiscrete):
        return int(space.nvec.sum())
    return 2 * math.prod(space.shape) if isinstance(space, spaces.MultiBinary) else None
