"""The standard Atari preprocessing, as SB3's `AtariWrapper` does it, without importing torch."""

import functools
import math
from collections.abc import Callable
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from ..config.dotted import locate
from ..config.schema import Atari
from ..errors import RequestError, suggest

MASKS = "action_masks"  # sb3-contrib's name for the method


def emulator_arguments(atari: Atari) -> dict[str, Any]:
    """The wrapper skips frames, so the emulator must not as well."""
    sticky = atari.action_repeat_probability
    return {"frameskip": 1} | ({} if sticky is None else {"repeat_action_probability": sticky})


class AtariGame(gym.Wrapper[Any, Any, Any, Any]):
    """Gymnasium's frames, with a life as an episode, a press of FIRE to start it, and clipping."""

    def __init__(self, env: gym.Env[Any, Any], atari: Atari) -> None:
        sizes = (atari.noop_max, atari.frame_skip, atari.screen_size)
        super().__init__(gym.wrappers.AtariPreprocessing(env, *sizes, grayscale_newaxis=True))
        emulator: Any = env.unwrapped
        self._atari, self._ale = atari, emulator.ale
        self._opening = (1, 2) if "FIRE" in emulator.get_action_meanings() else ()
        self._lives, self._over = 0, True

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        frame, reward, terminated, truncated, info = self.env.step(action)
        self._over = terminated or truncated
        before, self._lives = self._lives, self._ale.lives()
        # Some games show no lives left for a while before they end.
        terminated |= self._atari.terminal_on_life_loss and 0 < self._lives < before
        reward = np.sign(float(reward)) if self._atari.clip_reward else reward
        return frame, reward, terminated, truncated, info

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        goes_on = self._atari.terminal_on_life_loss and not self._over
        if goes_on and arguments.get("seed") is None:
            actions = (0, *self._opening)
        else:
            actions = self._opening
            frame, info = self.env.reset(**arguments)
        for action in actions:
            frame, _, terminated, truncated, info = self.env.step(action)
            if terminated or truncated:
                frame, info = self.env.reset()
        self._lives, self._over = self._ale.lives(), False
        return frame, info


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
