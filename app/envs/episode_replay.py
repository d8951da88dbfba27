"""Restore an env after a resume by replaying its current episode.

An env cannot be saved in general. But its episode follows from its RNG state at the last reset
and the actions since, so those are saved and replayed. The env needs no support for this.
"""

import contextlib
from typing import Any

import gymnasium as gym
import numpy as np

from ..runs.checkpoints import is_storable
from ..runs.fingerprint import fingerprint, is_users
from .api import Env, FirstResults, ResetResult
from .make import EpisodeMeter

# The state of these wrappers does not affect what the env returns, so it is not fingerprinted.
_PASSIVE_WRAPPERS = (
    EpisodeMeter,
    FirstResults,
    gym.wrappers.PassiveEnvChecker,
    gym.wrappers.RecordEpisodeStatistics,
)
_IGNORED_ATTRIBUTES = ("spec", "_cached_spec", "_saved_kwargs", "_np_random_seed", "render_mode")


class EpisodeReplay:
    """Records up to `limit` steps of an env's current episode, and replays a saved one.

    Whoever steps the env appends to `actions`, which saves a call at each step.
    """

    def __init__(self, env: Env, limit: int) -> None:
        self._env, self.limit = env, limit
        self._start: dict[str, Any] = {}
        self.actions: list[Any] = []

    def reset(self, **arguments: Any) -> ResetResult:
        """Reset the env, and start recording a new episode."""
        if self.limit:
            self._start = {"arguments": arguments, "random": self._rng_state()}
            self.actions = []
        return self._env.reset(**arguments)

    def save(self) -> dict[str, Any] | None:
        """Return the episode, or None if it is too long or its reset cannot be stored."""
        if len(self.actions) >= self.limit or not is_storable(self._start):
            return None
        episode = {**self._start, "actions": np.array(self.actions), "now": self._rng_state()}
        return episode | self.fingerprints()

    def fingerprints(self) -> dict[str, dict[str, int]]:
        """Return checksums of the state that outlasts an episode, which no replay restores."""
        layers = [self._env]
        while isinstance(layers[-1], gym.Wrapper):
            layers.append(layers[-1].env)
        *wrappers, bare = layers
        # The learner seeds and samples the action space, and saves its RNG state itself.
        held = {*map(id, layers), id(self._env.action_space)}
        of_wrappers: dict[str, int] = {}
        for wrapper in wrappers:
            if type(wrapper) not in _PASSIVE_WRAPPERS:
                of_wrappers |= fingerprint(wrapper, _IGNORED_ATTRIBUTES, held)
        of_env = fingerprint(bare, _IGNORED_ATTRIBUTES, held) if is_users(bare) else {}
        return {"wrappers": of_wrappers, "env": of_env}

    def replay(self, saved: dict[str, Any]) -> Any:
        """Replay a saved episode, and return its last observation, or None if it diverges."""
        if saved["random"] is not None:
            self._env.np_random.bit_generator.state = saved["random"]
        observation, _ = self.reset(**saved["arguments"])
        for action in saved["actions"]:
            self.actions.append(action.copy())
            observation, _, terminated, truncated, _ = self._env.step(action)
            if terminated or truncated:
                return None
        return observation if _same(self._rng_state(), saved["now"]) else None

    def _rng_state(self) -> Any:
        # Not `np_random`, which gives an unseeded env a new generator with a meaningless state.
        with contextlib.suppress(AttributeError):
            return self._env.unwrapped._np_random.bit_generator.state  # type: ignore[union-attr]
        return None


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    return bool(np.array_equal(a, b))
