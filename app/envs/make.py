"""Make and wrap one env."""

import inspect
import time
from collections.abc import Callable
from typing import Any, SupportsFloat

import gymnasium as gym

from app.config.dotted import import_users_module, locate
from app.config.schema import EnvConfig
from app.config.suites import suite_of
from app.envs.catalog import check_registered
from app.errors import RequestError, missing_extra

Env = gym.Env[Any, Any]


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


def make_env(config: EnvConfig) -> tuple[Env, EpisodeMeter]:
    module, _, name = config.id.rpartition(":")
    if module:
        import_users_module(module, f"env={config.id}")
    check_registered(name, config.id)
    suite = suite_of(config.id)
    # Gymnasium's own envs need no checking, and the checker slows each step.
    checker: dict[str, Any] = {"disable_env_checker": True} if suite else {}
    try:
        env = gym.make(name, **checker | config.kwargs)
    except gym.error.DependencyNotInstalled as error:
        if suite and suite.extra and suite.module and suite.module.lower() in str(error).lower():
            raise missing_extra(f"env={config.id}", suite.extra) from None
        raise RequestError(f"env={config.id}: {error}") from None
    except TypeError as error:
        about_ours = any(
            f"'{key}'" in str(error).partition(" was raised")[0] for key in config.kwargs
        )
        if not about_ours and "required" not in str(error):
            raise
        cause = str(error).partition(" was raised")[0]
        raise RequestError(f"env={config.id}: {cause}. Check env.kwargs.") from None
    env = meter = EpisodeMeter(env)
    for dotted, arguments in config.wrappers:
        wrapper = locate(dotted, "env.wrappers")
        _check_arguments(wrapper, dotted, arguments)
        env = wrapper(env, **arguments)
    return env, meter


def _check_arguments(wrapper: Callable[..., Env], name: str, arguments: dict[str, Any]) -> None:
    signature = inspect.signature(wrapper)
    try:
        signature.bind(None, **arguments)
    except TypeError as error:
        takes = ", ".join(list(signature.parameters)[1:]) or "no arguments"
        raise RequestError(f"env.wrappers: {name}: {error}. It takes {takes}.") from None
