"""Envs in the process that uses them."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from app.devices.observe import Sighting
from app.envs.arrays import Space
from app.envs.batch import make_group
from app.envs.debugger import clear_the_way_for_breakpoints
from app.envs.group import StepInfos
from app.envs.make import Env
from app.envs.pool import Pool, common_spaces
from app.envs.recipe import Recipe
from app.envs.stall import StallWatch


class LocalPool(Pool):
    def __init__(self, recipe: Recipe, n_envs: int) -> None:
        self.n_envs = n_envs
        self._watch = StallWatch(lambda: self.name_env(range(n_envs)))
        self._closed = False
        clear_the_way_for_breakpoints()
        with self._watched():
            self._group = make_group(recipe, range(n_envs))

    def open(self) -> tuple[Space, Space]:
        spaces = common_spaces(self._group.spaces())
        self._group.attach(self.n_envs, None)
        self.arrays = self._group.arrays
        return spaces

    def begin_step(self, actions: Any) -> None:
        # A worker gets a copy too, so an env that changes its action in place changes nothing else.
        self._actions = actions.copy() if isinstance(actions, np.ndarray) else actions

    def finish_step(self) -> StepInfos:
        self._watch.calls += 1  # `_watched`, without its cost
        try:
            return self._group.step(self._actions)
        finally:
            self._watch.calls += 1

    def each(self, method: str, by_env: Mapping[int, Any], *shared: Any) -> dict[int, Any]:
        with self._watched():
            results: dict[int, Any] = getattr(self._group, method)(by_env, *shared)
        return results

    def live_envs(self) -> list[Env] | None:
        return self._group.live_envs()

    def observe(self) -> dict[str, Sighting]:
        return {}

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            with self._watched():
                self._group.close()
            self._watch.close()

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        self._watch.calls += 1
        try:
            yield
        finally:
            self._watch.calls += 1
