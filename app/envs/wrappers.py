"""Wrappers for Atari, action masks and raw rewards. SB3's own would load torch in workers."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from ..config.dotted import locate
from ..config.schema import Atari
from ..errors import RequestError, suggest
from ..trees import Array, Tree
from .api import Env, ResetResult, StepResult, Wrapper
from .infos import Info
from .spaces import Space

MASKS = "action_masks"  # sb3-contrib's name for the method


def emulator_arguments(atari: Atari) -> dict[str, float]:
    """Return the Atari emulator's arguments. It skips no frames, since the wrapper does."""
    sticky = atari.action_repeat_probability
    return {"frameskip": 1} | ({} if sticky is None else {"repeat_action_probability": sticky})


class AtariGame(Wrapper):
    """The standard Atari preprocessing, as SB3's `AtariWrapper` does it.

    To Gymnasium's frames it adds one episode a life, FIRE at the start, and reward clipping.
    """

    def __init__(self, env: Env, atari: Atari) -> None:
        sizes = (atari.noop_max, atari.frame_skip, atari.screen_size)
        super().__init__(gym.wrappers.AtariPreprocessing(env, *sizes, grayscale_newaxis=True))
        emulator: Any = env.unwrapped
        self._atari = atari
        self._ale = emulator.ale
        self._opening = (1, 2) if "FIRE" in emulator.get_action_meanings() else ()
        self._lives = 0
        self._over = True

    def step(self, action: Tree) -> StepResult:
        frame, reward, terminated, truncated, info = self.env.step(action)
        self._over = terminated or truncated
        before = self._lives
        self._lives = self._ale.lives()
        # Some games show no lives left for a while before they end.
        terminated |= self._atari.terminal_on_life_loss and 0 < self._lives < before
        reward = np.sign(float(reward)) if self._atari.clip_reward else reward
        return frame, reward, terminated, truncated, info

    def reset(self, **arguments: Any) -> ResetResult:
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
        self._lives = self._ale.lives()
        self._over = False
        return frame, info


class MaskReporter(Wrapper):
    """Adds the next action mask to each info, so that the learner need not ask for it."""

    def has_wrapper_attr(self, name: str) -> bool:
        """Answer for the env beneath, whose masks these are."""
        return self.env.has_wrapper_attr(name) if name == MASKS else super().has_wrapper_attr(name)

    def reset(self, **arguments: Any) -> ResetResult:
        observation, info = self.env.reset(**arguments)
        info = self._with_masks(info)
        wanted = mask_size(self.action_space)
        if wanted and (info[MASKS].size != wanted or info[MASKS].dtype.kind not in "biuf"):
            raise RequestError(
                f"The env's {MASKS}() returned {info[MASKS].dtype} of shape {info[MASKS].shape}. "
                f"For {self.action_space}, make it return {wanted} flags: in one array, or in one "
                "for each part of the action."
            )
        return observation, info

    def step(self, action: Tree) -> StepResult:
        observation, reward, terminated, truncated, info = self.env.step(action)
        info = info if terminated or truncated else self._with_masks(info)
        return observation, reward, terminated, truncated, info

    def _with_masks(self, info: Info) -> Info:
        return {**info, MASKS: self.action_masks()}

    def action_masks(self) -> Array:
        """Return the env's masks as one array. It may give one for each part of an action."""
        masks = self.env.get_wrapper_attr(MASKS)()
        space = self.action_space
        if isinstance(masks, Mapping):  # for a `Dict` of actions, in the order of its keys
            keys = getattr(self.unwrapped.action_space, "spaces", ())
            masks = [masks[key] for key in keys] if set(keys) == set(masks) else masks
        holds_objects = getattr(masks, "dtype", None) == np.dtype(object)
        if not (isinstance(masks, list | tuple) or holds_objects) or all(
            map(np.isscalar, masks[:1])
        ):
            return np.array(masks)
        parts = [np.ravel(part) for part in masks]
        sizes = [len(part) for part in parts]
        wanted = space.nvec.tolist() if isinstance(space, spaces.MultiDiscrete) else []
        if len(sizes) == len(wanted) and sizes != wanted:
            raise RequestError(
                f"The env's {MASKS}() returned arrays of {sizes} flags. For {space}, make it "
                f"return {wanted}."
            )
        return np.concatenate(parts)


class ActionMasker(Wrapper):
    """Replaces sb3-contrib's wrapper, which loads torch and sees only the outermost wrapper."""

    def __init__(self, env: Env, action_mask_fn: str) -> None:
        super().__init__(env)
        name = str(action_mask_fn)
        key = "env.wrappers: ActionMasker"
        self._masks: Callable[[], Tree]
        if "." in name or ":" in name:
            self._masks = functools.partial(locate(name, key), _AnyLayer(env))
        elif env.has_wrapper_attr(name) and callable(env.get_wrapper_attr(name)):
            self._masks = env.get_wrapper_attr(name)
        else:
            raise RequestError(
                f"{key}: the env has no method {name}.{suggest(name, dir(env.unwrapped))} As "
                "action_mask_fn, name one of its methods, or my_module.function that takes the env."
            )

    def action_masks(self) -> Tree:
        """Return which actions are allowed now."""
        return self._masks()


class _AnyLayer:
    """Exposes the attributes of all an env's layers, since a mask function expects the bare env."""

    def __init__(self, env: Env) -> None:
        self.__env = env

    def __getattr__(self, name: str) -> object:
        if name.startswith(("__", "_AnyLayer")):  # asked for while it is copied or unpickled
            raise AttributeError(name)
        return self.__env.get_wrapper_attr(name)


def mask_size(space: Space) -> int | None:
    """Return how many flags mask an action, or None if it cannot be masked."""
    if isinstance(space, spaces.Discrete):
        return int(space.n)
    if isinstance(space, spaces.MultiDiscrete):
        return int(space.nvec.sum())
    return 2 * math.prod(space.shape) if isinstance(space, spaces.MultiBinary) else None


def first_allowed(space: Any, masks: Array) -> Array:
    """Return the first action that each row of `masks` allows."""
    counts = [2] * math.prod(space.shape)
    if not isinstance(space, spaces.MultiBinary):
        counts = np.ravel(space.nvec if space.shape else space.n).tolist()
    parts = np.split(masks, np.cumsum(counts)[:-1], axis=1)
    choices = np.stack([part.argmax(1) for part in parts], 1).reshape(-1, *space.shape)
    return np.asarray(choices + getattr(space, "start", 0), space.dtype)


class OwnRewards:
    """Takes the place of the `step` beneath a `NormalizeReward`, and adds up the rewards.

    Above it their scale drifts with every step, so no two returns could be compared.
    """

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self._total: Tree = 0.0
        layer.step = self

    @classmethod
    def beneath(cls, wrappers: Sequence[object]) -> "OwnRewards | None":
        """Start counting beneath the first of the wrappers, from the inside, that normalises."""
        for wrapper in wrappers:
            if any(base.__name__ == "NormalizeReward" for base in type(wrapper).__mro__):
                return cls(vars(wrapper)["env"])
        return None

    def __call__(self, action: Tree) -> Tree:
        """Step the layer."""
        result = type(self._layer).step(self._layer, action)
        self._total = self._total + result[1]
        return result

    def take(self) -> Tree:
        """Return the rewards since the last call: a number, or an array for a batch."""
        total = self._total
        self._total = 0.0
        return total
