"""Make and wrap one env."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any, SupportsFloat, TypeVar

import gymnasium as gym
import numpy as np

from app.config.dotted import construct, import_users_module
from app.config.schema import EnvConfig
from app.config.suites import suite_of
from app.envs.atari import AtariGame, emulator_arguments
from app.envs.catalog import check_registered
from app.errors import RequestError, missing_extra

Env = gym.Env[Any, Any]
E = TypeVar("E")
MASKS = "action_masks"  # sb3-contrib's name for the method


class EpisodeMeter(gym.Wrapper[Any, Any, Any, Any]):
    """Adds up each episode beneath the user's wrappers, as SB3's `Monitor` does, without torch.

    An episode is what lies between two real resets, so a wrapper that ends one early counts, and
    one that only pretends to (as at a lost life) does not.
    """

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._started = time.time()
        self._return, self._length = 0.0, 0
        self.finished: dict[str, float] | None = None

    def episode_so_far(self) -> dict[str, float]:
        elapsed = time.time() - self._started
        return {"r": round(self._return, 6), "l": self._length, "t": round(elapsed, 6)}

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        if self._length and self.finished is None:
            self.finished = self.episode_so_far()
        self._return, self._length = 0.0, 0
        return self.env.reset(**arguments)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        result = self.env.step(action)
        self._return += float(result[1])
        self._length += 1
        return result


class MaskReporter(gym.Wrapper[Any, Any, Any, Any]):
    """Puts in each info the actions that are allowed next, so that they travel with the step."""

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**arguments)
        return observation, self._with_masks(info)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        info = info if terminated or truncated else self._with_masks(info)
        return observation, reward, terminated, truncated, info

    def _with_masks(self, info: dict[str, Any]) -> dict[str, Any]:
        return {**info, MASKS: np.array(self.env.get_wrapper_attr(MASKS)())}


def make_env(config: EnvConfig, masks: bool = False) -> tuple[Env, EpisodeMeter]:
    name = registered_name(config)
    # Gymnasium's own envs need no checking, and the checker slows each step.
    ours: dict[str, Any] = {"disable_env_checker": True} if suite_of(config.id) else {}
    ours |= emulator_arguments(config.atari) if config.atari else {}
    with creating(config):
        meter = EpisodeMeter(gym.make(name, **ours | config.kwargs))
    env = wrapped(_preprocessed(meter, config), config)
    return MaskReporter(env) if masks else env, meter


def registered_name(config: EnvConfig) -> str:
    module, _, name = config.id.rpartition(":")
    if module:
        import_users_module(module, f"env={config.id}")
    check_registered(name, config.id)
    return name


@contextlib.contextmanager
def creating(config: EnvConfig) -> Iterator[None]:
    """Tell what is wrong with the request from what is wrong with the env."""
    try:
        yield
    except gym.error.DependencyNotInstalled as error:
        suite = suite_of(config.id)
        if suite and suite.extra and suite.module and suite.module.lower() in str(error).lower():
            raise missing_extra(f"env={config.id}", suite.extra) from None
        raise RequestError(f"env={config.id}: {error}") from None
    except gym.error.Error as error:
        if "vector entry point" in str(error):
            remedy = "has no vector_entry_point. Add one, or use vecenv=subproc"
        elif "entry_point is not specified" in str(error):
            remedy = "is only a vector env. Use vecenv=native"
        else:
            raise
        raise RequestError(f"env={config.id} {remedy}.") from None
    except TypeError as error:
        cause = str(error).partition(" was raised")[0]
        if "'render_mode'" in cause:
            raise RequestError(
                f"env={config.id}: {cause}. To be filmed, it must take one."
            ) from None
        ours = [*config.kwargs, *(["frameskip"] if config.atari else [])]
        if not any(f"'{key}'" in cause for key in ours) and "required" not in cause:
            raise
        raise RequestError(f"env={config.id}: {cause}. Check env.kwargs and env.atari.") from None


def wrapped(env: E, config: EnvConfig) -> E:
    for dotted, named in config.wrappers:
        if dotted.startswith("gymnasium."):  # they insist on tuples, which YAML does not have
            named = {k: tuple(v) if isinstance(v, list) else v for k, v in named.items()}
        env = construct(dotted, "env.wrappers", env, **named)
    return env


def _preprocessed(env: Env, config: EnvConfig) -> Env:
    if config.atari is None:
        return env
    try:
        return AtariGame(env, config.atari)
    except ValueError as error:
        raise RequestError(f"env.atari: {error}. Set env.atari.frame_skip instead.") from None
