"""Restore an env after a resume by replaying its current episode.

An env cannot be saved in general. But its episode follows from its state at the last reset, and
from the actions and outside changes since, so those are saved and replayed. It needs no support for
this.
"""

import contextlib
from typing import Any

import gymnasium as gym
import numpy as np

from ..runs.checkpoints import is_storable
from ..runs.fingerprint import fingerprint, is_users
from ..runs.stored_state import has_state_dict, is_same
from .api import Env, FirstResults, ResetResult
from .make import EpisodeMeter
from .state import EnvState, Snapshot, layers_of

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
        self._first_state: Snapshot = {}
        self.actions: list[Any] = []
        self.state = EnvState([each for each in layers_of(env) if type(each) is not FirstResults])
        self.handed_out = False  # whether outside code has had the env
        self._changes: list[tuple[int, Snapshot]] = []  # each after that many actions

    def reset(self, **arguments: Any) -> ResetResult:
        """Reset the env, and start recording a new episode."""
        if self.limit:
            self._start = {"arguments": arguments, "random": self._rng_state()}
            self._first_state, self.actions, self._changes = self.state.snapshot(), [], []
        return self._env.reset(**arguments)

    def note_changes(self) -> None:
        """Record what outside code has changed in the env since `state.watch()`."""
        if (changed := self.state.changed()) is not None and len(self.actions) < self.limit:
            if self._changes and self._changes[-1][0] == len(self.actions):
                self._changes.pop()
            self._changes.append((len(self.actions), changed))

    def save(self) -> dict[str, Any] | None:
        """Return the episode, or None if it is too long or its reset cannot be stored."""
        if len(self.actions) >= self.limit or not is_storable(self._start):
            return None
        episode = {**self._start, "actions": np.array(self.actions), "now": self._rng_state()}
        return (
            episode | {"state": self._first_state, "changes": self._changes} | self.fingerprints()
        )

    def fingerprints(self) -> dict[str, dict[str, int]]:
        """Return checksums of the state that outlasts an episode, which no replay restores."""
        *wrappers, bare = layers = layers_of(self._env)
        # The learner seeds and samples the action space, and saves its RNG state itself.
        held = {*map(id, layers), id(self._env.action_space)}
        of_wrappers: dict[str, int] = {}
        of_env = fingerprint(bare, _IGNORED_ATTRIBUTES, held) if is_users(bare) else {}
        for wrapper in wrappers:
            if type(wrapper) not in _PASSIVE_WRAPPERS:
                # What a `state_dict` leaves out may not matter, as with an env's own data.
                found = of_env if has_state_dict(wrapper) else of_wrappers
                found |= fingerprint(wrapper, _IGNORED_ATTRIBUTES, held)
        prints = {"wrappers": of_wrappers, "env": of_env}
        if self.handed_out and not is_users(bare):  # its data may have been edited in place
            prints["stock env"] = fingerprint(bare, _IGNORED_ATTRIBUTES, held)
        return prints

    def replay(self, saved: dict[str, Any]) -> Any:
        """Replay a saved episode, and return its last observation, or None if it diverges."""
        self.state.restore(saved.get("state", {}))  # older checkpoints have none
        self.handed_out |= "stock env" in saved
        if saved["random"] is not None:
            self._env.np_random.bit_generator.state = saved["random"]
        observation, _ = self.reset(**saved["arguments"])
        self._changes = list(saved.get("changes", ()))
        changes = dict(self._changes)
        for action in saved["actions"]:
            self.state.restore(changes.get(len(self.actions), {}))
            self.actions.append(action.copy())
            observation, _, terminated, truncated, _ = self._env.step(action)
            if terminated or truncated:
                return None
        self.state.restore(changes.get(len(self.actions), {}))
        return observation if is_same(self._rng_state(), saved["now"]) else None

    def _rng_state(self) -> Any:
        # Not `np_random`, which gives an unseeded env a new generator with a meaningless state.
        with contextlib.suppress(AttributeError):
            return self._env.unwrapped._np_random.bit_generator.state  # type: ignore[union-attr]
        return None
