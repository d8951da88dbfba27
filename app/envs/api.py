"""Gymnasium's env API: its types, and checks of an env's signature and first results.

There is no trial run, which would change the episodes of an env that keeps count, and would need a
second copy of one that allows only one. The first real reset and step are checked instead.
"""

import inspect
from typing import Any, Literal, Protocol, cast

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from ..errors import RequestError
from ..trees import Tree
from .arrays import as_number
from .infos import Info

Env = gym.Env[Tree, Tree]
Wrapper = gym.Wrapper[Tree, Tree, Tree, Tree]
Vector = gym.vector.VectorEnv[Tree, Tree, Tree]
ResetArguments = dict[str, Any]  # any of `seed` and `options`
ResetResult = tuple[Tree, Info]
StepResult = tuple[Tree, Tree, Tree, Tree, Info]  # observation, reward, terminated, truncated, info


class EnvView(Protocol):
    """One env of any group, as far as functions that are applied to it may count on."""

    def get_wrapper_attr(self, name: str) -> Any:
        """Return the attribute of the outermost layer that has it."""

    def has_wrapper_attr(self, name: str) -> bool:
        """Say whether any layer has it."""


NEW_API = (
    "In Gymnasium's API, an env is a gymnasium.Env with Gymnasium's spaces, "
    "reset(self, *, seed=None, options=None) returns (observation, info), and step returns five "
    "values: (observation, reward, terminated, truncated, info). Each info is a dict."
)


def old_api(env_id: str, sign: str) -> RequestError:
    """Return the error for an env that `sign` shows to be written for the old Gym API."""
    return RequestError(f"env={env_id} seems to have the old Gym API: {sign}. {NEW_API}")


def check_result(env_id: str, method: Literal["reset", "step"], result: object) -> None:
    """Raise unless a reset or a step returned the right number of values, ending in an info."""
    count = 2 if method == "reset" else 5
    if not isinstance(result, tuple | list):
        raise old_api(env_id, f"its {method} returned one {type(result).__name__}")
    if len(result) != count:
        raise old_api(env_id, f"its {method} returned {len(result)} values")
    if not isinstance(result[-1], dict):
        raise old_api(env_id, f"its {method} returned a {type(result[-1]).__name__} for the info")


def check_first_results(env: Wrapper, env_id: str) -> None:
    """Insert `FirstResults` beneath the wrappers of `gym.make`, which would fail obscurely."""
    holder = env
    while type(holder.env) in (TimeLimit, OrderEnforcing, PassiveEnvChecker):
        holder = cast(Wrapper, holder.env)
    try:
        inspect.signature(holder.env.reset).bind(seed=None, options=None)
    except TypeError:
        if holder is not env:  # Gymnasium's wrappers pass both
            raise old_api(env_id, "its reset does not take seed and options") from None
    holder.env = FirstResults(holder, env_id)


class FirstResults(Wrapper):
    """Checks what an env's first reset and step return.

    It then removes itself, unless the reward or the flags are lists that need converting.
    """

    def __init__(self, holder: Wrapper, env_id: str) -> None:
        super().__init__(holder.env)
        self._holder = holder
        self._env_id = env_id
        self._converts = False

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        return self.env.spec

    def reset(self, **kwargs: Any) -> ResetResult:  # Gymnasium's checker warns of any other name
        result = self.env.reset(**kwargs)
        check_result(self._env_id, "reset", result)
        return result

    def step(self, action: Tree) -> StepResult:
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
        terminated = bool(as_number(terminated or 0, "a flag"))
        truncated = bool(as_number(truncated or 0, "a flag"))
        return observation, as_number(reward, "a reward"), terminated, truncated, info


def _plain(value: Tree) -> Tree:
    """Unwrap a NumPy array of one element, so that Gymnasium's checker does not warn."""
    return value.item() if hasattr(value, "flat") and value.ndim else value
