"""Bring an env whose state cannot be read, such as a physics engine's, back by replaying it.

Its episode follows from how it stood at the last reset, and from the actions and the outside
changes since. A replay repeats whatever else a step does, so it is only for envs that allow it.
"""

import contextlib
from collections.abc import Mapping

import numpy as np

from ..state.graph import View
from ..state.keeper import assign, state_dicts
from ..state.kinds import SCALARS
from ..stored.checkpoints import State, is_storable
from ..trees import Tree
from .api import Env, ResetArguments

Settings = dict[str, dict[str, object]]  # the numbers and texts among each layer's attributes


class EpisodeRecorder:
    """Records up to `limit` steps of an env's current episode, and replays a saved one.

    Whoever resets the env calls `begin` first. Whoever steps it appends to `actions`, which saves
    a call at each step.
    """

    def __init__(self, env: Env, limit: int, view: View | None) -> None:
        """`view` has the env's layers, if any code of the user's can change them."""
        self._env = env
        self.limit = limit
        self._view = view
        self.actions: list[Tree] = []
        self._start: State | None = None
        self._changes: list[tuple[int, State]] = []  # each after that many actions; -1: the reset
        self._as_made = self.settings()

    def begin(self, arguments: ResetArguments) -> None:
        """Start a new episode's record, just before the env is reset with these arguments."""
        if not self.limit:
            return
        self._start = {"arguments": arguments, "random": self.generator_state()}
        self.actions = []
        self._changes = []
        if self._view:
            assigned = self._changed_since(self._as_made)
            first = {"assigned": assigned, "state_dicts": state_dicts(self._view)[0]}
            self._changes.append((-1, first))

    def forget(self) -> None:
        """Drop the record, since the env is no longer where that leads."""
        self._start = None

    def settings(self) -> Settings:
        """Return the layers' numbers and texts, as they are now."""
        if self._view is None:
            return {}
        return {
            name: {
                key: value
                for key, value in vars(layer).items()
                if _is_plain(value) and key not in self._view.skipped[id(layer)]
            }
            for name, layer in self._view.roots.items()
        }

    def note_changes(self, before: Settings) -> None:
        """Record what outside code, such as a callback, has set since `settings` gave `before`."""
        if len(self.actions) < self.limit and (assigned := self._changed_since(before)):
            self._changes.append((len(self.actions), {"assigned": assigned, "state_dicts": {}}))

    def save(self) -> State | None:
        """Return the episode, or None if it is too long or its reset cannot be stored."""
        if not self._start or len(self.actions) >= self.limit or not is_storable(self._start):
            return None
        return {**self._start, "actions": np.array(self.actions), "changes": list(self._changes)}

    def replay(self, episode: State, *, records_itself: bool = False) -> bool:
        """Replay a saved episode, and say whether it ran as far without an end."""
        changes: dict[int, list[State]] = {}
        for position, change in episode["changes"]:
            changes.setdefault(position, []).append(change)
        self._apply([{"assigned": self._as_made, "state_dicts": {}}, *changes.get(-1, ())])
        if episode["random"] is not None:
            self._env.np_random.bit_generator.state = episode["random"]
        self.begin(episode["arguments"])
        self._env.reset(**episode["arguments"])
        for position, action in enumerate(episode["actions"]):
            self._apply(changes.get(position, []))
            if not records_itself:
                self.actions.append(action.copy())
            _, _, terminated, truncated, _ = self._env.step(action.copy())
            if (terminated or truncated) and not records_itself:
                return False
        self._apply(changes.get(len(episode["actions"]), []))
        self._changes = list(episode["changes"])
        return True

    def generator_state(self) -> Mapping[str, object] | None:
        """Return the state of the env's `np_random`, or None if it has never been seeded."""
        # Not `np_random`, which gives an unseeded env a new generator with a meaningless state.
        with contextlib.suppress(AttributeError):
            return self._env.unwrapped._np_random.bit_generator.state  # type: ignore[union-attr]
        return None

    def _apply(self, changes: list[State]) -> None:
        for change in changes if self._view else ():
            assert self._view is not None
            assign(self._view, change)

    def _changed_since(self, before: Settings) -> Settings:
        changed = {
            name: {k: v for k, v in now.items() if k not in before[name] or before[name][k] != v}
            for name, now in self.settings().items()
        }
        return {name: values for name, values in changed.items() if values}


def _is_plain(value: object) -> bool:
    return type(value) in SCALARS or (isinstance(value, np.generic) and value.dtype.kind in "biuf")
