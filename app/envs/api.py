"""Hold an env to Gymnasium's API: its signature when it is made, and its first results.

There is no trial run, which would change the episodes of an env that keeps count, and would need a
second copy of one that allows only one. The first real reset and step are checked instead.
"""

import inspect
from typing import Any, Literal

import gymnasium as gym
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from ..errors import RequestError
from .arrays import as_number

NEW_API = (
    "In Gymnasium's API, an env is a gymnasium.Env with Gymnasium's spaces, "
    "reset(self, *, seed=None, options=None) returns (observation, info), and step returns five "
    "values: (observation, reward, terminated, truncated, info). Each info is a dict."
)


def old_api(env_id: str, sign: str) -> RequestError:
    return RequestError(f"env={env_id} seems to have the old Gym API: {sign}. {NEW_API}")


def check_result(env_id: str, method: Literal["reset", "step"], result: Any) -> None:
    count = 2 if method == "reset" else 5
    if not isinstance(result, tuple | list):
        raise old_api(env_id, f"its {method} returned one {type(result).__name__}")
    if len(result) != count:
        raise old_api(env_id, f"its {method} returned {len(result)} values")
    if not isinstance(result[-1], dict):
        raise old_api(env_id, f"its {method} returned a {type(result[-1]).__name__} for the info")


def check_first_results(env: gym.Wrapper[Any, Any, Any, Any], env_id: str) -> None:
    """Put the check beneath the wrappers that `gym.make` adds, which trip over such results."""
    holder: Any = env
    while type(holder.env) in (TimeLimit, OrderEnforcing, PassiveEnvChecker):
        holder = holder.env
    try:
        inspect.signature(holder.env.reset).bind(seed=None, options=None)
    except TypeError:
        if holder is not env:  # Gymnasium's wrappers pass both
            raise old_api(env_id, "its reset does not take seed and options") from None
    holder.env = FirstResults(holder, env_id)


class FirstResults(gym.Wrapper[Any, Any, Any, Any]):
    """It takes itself out after one step, unless the reward or the flags need converting."""

    def __init__(self, holder: gym.Wrapper[Any, Any, Any, Any], env_id: str) -> None:
        super().__init__(holder.env)
        self._holder, self._env_id = holder, env_id
        self._converts = False

    @property
    def spec(self) -> Any:  # type: ignore[override]
        return self.env.spec

    def reset(self, **kwargs: Any) -> Any:  # Gymnasium's checker warns of any other name
        result = self.env.reset(**kwargs)
        check_result(self._env_id, "reset", result)
        return result

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        check_result(self._env_id, "step", result)
        observation, reward, terminated, truncated, info = result
        as_number(reward, "a reward")
        for flag in (terminated, truncated):
            as_number(False if flag is None else flag, "a flag")  # None is accepted as False
        self._converts |= any(isinstance(value, list | tuple) for value in result[1:4])
        if not self._converts:
            self._holder.env = self.env
            return observation, _plain(reward), _plain(terminated), _plain(truncated), info
        flags = (bool(as_number(flag or 0, "a flag")) for flag in (terminated, truncated))
        return observation, as_number(reward, "a reward"), *flags, info


def _plain(value: Any) -> Any:
    """The element of a NumPy array, so that Gymnasium's checker has nothing to warn of."""
    return value.item() if hasattr(value, "flat") and value.ndim else value
