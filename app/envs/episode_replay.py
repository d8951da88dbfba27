"""Bring a new env to where an old one stood, with nothing asked of the env.

An env cannot be saved in general. But its episode follows from its random state at the last reset
and the actions since, so those are kept and replayed.
"""

import contextlib
from typing import Any

import gymnasium as gym
import numpy as np

from ..runs.checkpoints import is_storable
from ..runs.fingerprint import fingerprint, is_users
from .api import FirstResults
from .make import Env, EpisodeMeter

# Nothing that these keep has a say in what the env returns.
_BOOKKEEPERS = (
    EpisodeMeter,
    FirstResults,
    gym.wrappers.PassiveEnvChecker,
    gym.wrappers.RecordEpisodeStatistics,
)
_DESCRIPTIONS = ("spec", "_cached_spec", "_saved_kwargs", "_np_random_seed", "render_mode")


class EpisodeReplay:
    def __init__(self, env: Env, limit: int) -> None:
        """It follows an episode for `limit` steps."""
        self._env, self.limit = env, limit
        self._start: dict[str, Any] = {}
        self.actions: list[Any] = []

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        if self.limit:
            self._start = {"arguments": arguments, "random": self._random_state()}
            self.actions = []
        return self._env.reset(**arguments)

    def save(self) -> dict[str, Any] | None:
        """None if the episode has outrun the limit, or its reset's arguments cannot be stored."""
        if len(self.actions) >= self.limit or not is_storable(self._start):
            return None
        episode = {**self._start, "actions": np.array(self.actions), "now": self._random_state()}
        return episode | self.fingerprints()

    def fingerprints(self) -> dict[str, dict[str, int]]:
        """For the state that lasts from one episode to the next, which no replay brings back."""
        layers = [self._env]
        while isinstance(layers[-1], gym.Wrapper):
            layers.append(layers[-1].env)
        *wrappers, bare = layers
        # The learner seeds and samples the action space, and saves its random state itself.
        held = {*map(id, layers), id(self._env.action_space)}
        of_wrappers: dict[str, int] = {}
        for wrapper in wrappers:
            if type(wrapper) not in _BOOKKEEPERS:
                of_wrappers |= fingerprint(wrapper, _DESCRIPTIONS, held)
        of_env = fingerprint(bare, _DESCRIPTIONS, held) if is_users(bare) else {}
        return {"wrappers": of_wrappers, "env": of_env}

    def replay(self, saved: dict[str, Any]) -> Any:
        """The observation that it ends on, or None if it goes another way."""
        if saved["random"] is not None:
            self._env.np_random.bit_generator.state = saved["random"]
        observation, _ = self.reset(**saved["arguments"])
        for action in saved["actions"]:
            self.actions.append(action.copy())
            observation, _, terminated, truncated, _ = self._env.step(action)
            if terminated or truncated:
                return None
        return observation if _same(self._random_state(), saved["now"]) else None

    def _random_state(self) -> Any:
        # An env that has not been seeded makes up a generator when asked, which says nothing.
        with contextlib.suppress(AttributeError):
            return self._env.unwrapped._np_random.bit_generator.state  # type: ignore[union-attr]
        return None


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    return bool(np.array_equal(a, b))
