"""Where a set of envs lives: in this process, or spread over worker processes."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from app.config.schema import EnvConfig
from app.devices.channel import encode
from app.devices.child import Failure
from app.devices.observe import Sighting
from app.devices.plan import ProcessPlan
from app.devices.process import Child, ChildDied, close_all
from app.envs.arrays import Space, StepArrays, anonymous_file
from app.envs.group import EnvGroup, StepInfos
from app.errors import BerthError, RequestError


class Pool(ABC):
    n_envs: int
    arrays: StepArrays

    @abstractmethod
    def open(self) -> tuple[Space, Space]:
        """Wait for the envs, set up `arrays`, and return the observation and action spaces."""

    @abstractmethod
    def begin_step(self, actions: Any) -> None: ...

    @abstractmethod
    def finish_step(self) -> StepInfos: ...

    @abstractmethod
    def each(self, method: str, by_env: Mapping[int, Any], *shared: Any) -> dict[int, Any]:
        """Call a method of `EnvGroup` that takes, and returns, one entry for each env."""

    @abstractmethod
    def observe(self) -> dict[str, Sighting]:
        """What the pool's own processes see, by their names in the plan."""

    @abstractmethod
    def close(self) -> None: ...


def start_pool(config: EnvConfig, n_envs: int, seed: int, workers: Sequence[ProcessPlan]) -> Pool:
    return WorkerPool(config, seed, workers) if workers else LocalPool(config, n_envs, seed)


class LocalPool(Pool):
    def __init__(self, config: EnvConfig, n_envs: int, seed: int) -> None:
        self.n_envs = n_envs
        self._group = EnvGroup(config, range(n_envs), seed)
        self._closed = False

    def open(self) -> tuple[Space, Space]:
        spaces = _common(self._group.spaces())
        self._group.attach(self.n_envs, None)
        self.arrays = self._group.arrays
        return spaces

    def begin_step(self, actions: Any) -> None:
        # A worker gets a copy too, so an env that changes its action in place changes nothing else.
        self._actions = actions.copy() if isinstance(actions, np.ndarray) else actions

    def finish_step(self) -> StepInfos:
        return self._group.step(self._actions)

    def each(self, method: str, by_env: Mapping[int, Any], *shared: Any) -> dict[int, Any]:
        results: dict[int, Any] = getattr(self._group, method)(by_env, *shared)
        return results

    def observe(self) -> dict[str, Sighting]:
        return {}

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._group.close()


class WorkerPool(Pool):
    """It returns at once, so the workers start while the learner imports torch."""

    def __init__(self, config: EnvConfig, seed: int, workers: Sequence[ProcessPlan]) -> None:
        self.n_envs = workers[-1].envs.stop
        self._memory = anonymous_file()
        self._workers: dict[Child, range] = {}
        try:
            for plan in workers:
                group = (EnvGroup, config, plan.envs, seed)
                worker = Child(plan.name, plan.variables, *group, fds=[self._memory])
                self._workers[worker] = plan.envs
                if plan.core is not None:
                    worker.hold_to_core(plan.core)
        except BaseException:
            self.close()
            raise

    def open(self) -> tuple[Space, Space]:
        self._gather(self._workers)
        spaces = _common([pair for pairs in self._call_all("spaces") for pair in pairs])
        self.arrays = StepArrays(*spaces, self.n_envs, self._memory)
        self._step_calls = {t: encode(("step_shared", (t,))) for t in self.arrays.actions}
        self._call_all("attach", self.n_envs, self._memory)
        return spaces

    def begin_step(self, actions: Any) -> None:
        if isinstance(actions, np.ndarray):
            shared = self.arrays.actions.get(actions.dtype.char)
            if shared is not None and shared.shape == actions.shape:
                shared[...] = actions
                for worker in self._workers:
                    worker.repeat(self._step_calls[actions.dtype.char])
                os.sched_yield()  # one of them may be waiting for this core
                return
        for worker, envs in self._workers.items():
            worker.request("step", actions[envs.start : envs.stop])

    def finish_step(self) -> StepInfos:
        infos, reset_infos = [], {}
        for some, reset in self._gather(self._workers):
            infos += some
            reset_infos.update(reset)
        return infos, reset_infos

    def each(self, method: str, by_env: Mapping[int, Any], *shared: Any) -> dict[int, Any]:
        asked = {}
        for worker, envs in self._workers.items():
            if share := {index: by_env[index] for index in envs if index in by_env}:
                worker.request(method, share, *shared)
                asked[worker] = envs
        return {index: value for some in self._gather(asked) for index, value in some.items()}

    def observe(self) -> dict[str, Sighting]:
        names = (worker.name for worker in self._workers)
        return dict(zip(names, self._call_all("observe"), strict=True))

    def close(self) -> None:
        if self._memory >= 0:
            os.close(self._memory)
            self._memory = -1
            close_all(list(self._workers))

    def _call_all(self, method: str, *arguments: Any) -> list[Any]:
        for worker in self._workers:
            worker.request(method, *arguments)
        return self._gather(self._workers)

    def _gather(self, workers: Mapping[Child, range]) -> list[Any]:
        results, failures = [], []
        for worker, envs in workers.items():
            try:
                results.append(worker.result())
            except ChildDied as death:
                raise BerthError(f"{death} It held {_name(envs)}.") from None
            except Failure as failure:
                if isinstance(error := failure.original(), BerthError):
                    raise error from None
                # The caller may carry on, as after a missing attribute: read the other answers.
                failures.append(failure)
        if failures:
            raise failures[0].original() from failures[0]
        return results


def _name(envs: range) -> str:
    return f"env {envs[0]}" if len(envs) == 1 else f"envs {envs[0]} to {envs[-1]}"


def _common(spaces: Sequence[tuple[Space, Space]]) -> tuple[Space, Space]:
    for index, pair in enumerate(spaces):
        if [(type(s), s.shape) for s in pair] != [(type(s), s.shape) for s in spaces[0]]:
            raise RequestError(
                f"Env {index} has the spaces {pair}, but env 0 has {spaces[0]}. "
                "Make every copy of the env alike."
            )
    return spaces[0]
