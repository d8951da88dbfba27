"""The learner's side of a pool of envs in worker processes. group.py has the workers' side."""

import logging
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..devices.cuda import ProcessReport
from ..devices.device_plan import ProcessPlan
from ..errors import BerthError
from ..process.child import ChildError, encode
from ..process.parent import CLOSE_SECONDS, Child, ChildLost, close_all
from ..trees import Tree
from .arrays import Space, StepArrays, anonymous_file, copy_of
from .failures import EnvFailed
from .group import EnvWorker
from .infos import StepInfos, unpack
from .make import GroupSpec
from .protocols import Pool, common_spaces
from .script import ScriptSpec
from .seeds import SeedFor, derive_seed

log = logging.getLogger(__name__)


class WorkerPool(Pool):
    """A pool whose envs are spread over worker processes, one for each plan.

    The constructor does not wait for them, so they start while the learner imports torch.
    """

    def __init__(
        self,
        specs: Sequence[GroupSpec | ScriptSpec],
        plans: Sequence[ProcessPlan],
        timeout: float | None,
        restarts: int = 0,
        seed: int = 0,
    ) -> None:
        """`seed` is the run's, from which a restarted worker's envs get theirs."""
        self.n_envs = plans[-1].envs.stop
        self._specs = list(specs)
        self.plans = list(plans)
        self._restarts_left = restarts
        self._seed = seed
        # Making an env, or replaying an episode, takes much longer than a step.
        self._step_timeout = timeout
        self._timeout = timeout and max(10 * timeout, 15)
        self._memory = anonymous_file()
        self._workers: list[Child] = []
        self._starting = set(range(len(plans)))  # those whose first answer is still to be read
        try:
            for number in range(len(plans)):
                self._workers.append(self._start(number))
        except BaseException:
            self.close()
            raise

    def spread(self, spec_for: Callable[[range], ScriptSpec]) -> None:
        """Start a worker for each env that its own worker left unmade. Call it before `open`."""
        self._gather(sorted(self._starting))
        self._starting.clear()
        counts = [len(spaces) for spaces in self._call_all("spaces")]
        plans = self.plans
        self.plans = []
        for plan, count in zip(plans, counts, strict=True):
            self.plans.append(replace(plan, envs=plan.envs[:count]))
            for index in plan.envs[count:]:
                number = len(self.plans)
                envs = range(index, index + 1)
                self.plans.append(replace(plan, name=f"env worker {len(self._workers)}", envs=envs))
                self._specs.insert(number, spec_for(envs))
                self._workers.insert(number, self._start(number))
                self._starting.add(number)

    def open(self) -> tuple[Space, Space]:
        if hasattr(self, "arrays"):  # evaluation plays on the training envs
            return common_spaces(self._call_all("spaces")[0])
        self._gather(sorted(self._starting))
        of_each = [pair for pairs in self._call_all("spaces") for pair in pairs]
        spaces = common_spaces(of_each)
        self.n_envs = len(of_each)
        if len(self.plans) == 1:  # a factory may have its own count
            self.plans = [replace(self.plans[0], envs=range(self.n_envs))]
        self.arrays = StepArrays(*spaces, self.n_envs, self._memory)
        self._step_calls = {t: encode(("step_shared", (t,))) for t in self.arrays.actions}
        self._call_all("attach", self.n_envs, self._memory)
        return spaces

    def begin_step(self, actions: Tree) -> None:
        if self._restarts_left:  # a worker that fails may leave its rows half written
            self._before = copy_of(self.arrays.observations)
        if isinstance(actions, np.ndarray):
            shared = self.arrays.actions.get(actions.dtype.char)
            if shared is not None and shared.shape == actions.shape:
                shared[...] = actions
                for worker in self._workers:
                    worker.repeat(self._step_calls[actions.dtype.char])
                os.sched_yield()  # a worker may be waiting for this core
                return
        for worker, plan in zip(self._workers, self.plans, strict=True):
            worker.request("step", actions[plan.envs.start : plan.envs.stop])

    def finish_step(self) -> StepInfos:
        infos = []
        reset_infos = {}
        for number in range(len(self._workers)):
            try:
                some, reset = self._result(number, self._step_timeout, infos=True)
            except EnvFailed as failure:
                if not self._restarts_left:
                    raise
                some, reset = self._replace(number, failure)
            infos += some
            reset_infos.update(reset)
        return infos, reset_infos

    def each(self, method: str, by_env: Mapping[int, object], *shared: object) -> dict[int, Any]:
        asked = []
        for number, plan in enumerate(self.plans):
            if share := {index: by_env[index] for index in plan.envs if index in by_env}:
                self._workers[number].request(method, share, *shared)
                asked.append(number)
        answers = self._gather(asked, infos=method == "reset")
        return {index: value for some in answers for index, value in some.items()}

    def observe(self) -> dict[str, ProcessReport]:
        names = (worker.name for worker in self._workers)
        return dict(zip(names, self._call_all("observe"), strict=True))

    def close(self) -> None:
        if self._memory >= 0:
            os.close(self._memory)
            self._memory = -1
            close_all(self._workers, CLOSE_SECONDS * max(len(plan.envs) for plan in self.plans))

    def discard_answers(self) -> None:
        """Read past the answers to calls that were abandoned, as after an error or Ctrl-C."""
        token = secrets.token_bytes(8)
        for worker in self._workers:
            worker.request("echo", token)
            try:
                worker.skip_to(token, self._timeout)
            except ChildLost as loss:
                raise EnvFailed(str(loss)) from None

    def _start(self, number: int) -> Child:
        plan = self.plans[number]
        build = (EnvWorker, self._specs[number], plan.envs)
        worker = Child(plan.name, plan.variables, *build, fds=[self._memory])
        if plan.core is not None:
            worker.hold_to_core(plan.core)
        return worker

    def _replace(self, number: int, failure: EnvFailed) -> StepInfos:
        """Start a new worker, and end the old one's episodes as if a time limit had."""
        self._restarts_left -= 1
        plan = self.plans[number]
        log.warning(
            "%s\nStarting a new %s (%d restarts left).", failure, plan.name, self._restarts_left
        )
        close_all([self._workers[number]])
        worker = self._workers[number] = self._start(number)
        worker.request("attach", self.n_envs, self._memory)
        self._gather([number, number])
        seed = derive_seed(self._seed, SeedFor.RESTART, self._restarts_left)
        seeds = {index: {"seed": derive_seed(seed, SeedFor.TRAINING, index)} for index in plan.envs}
        reset_infos = self.each("reset", seeds)
        self.arrays.rewards[plan.envs] = 0
        self.arrays.dones[plan.envs] = True
        ends = [copy_of(self._before, index) for index in plan.envs]
        infos = [{"TimeLimit.truncated": True, "terminal_observation": end} for end in ends]
        return infos, reset_infos

    def _call_all(self, method: str, *arguments: object) -> list[Any]:
        for worker in self._workers:
            worker.request(method, *arguments)
        return self._gather(range(len(self._workers)))

    def _gather(self, numbers: Sequence[int], infos: bool = False) -> list[Any]:
        results = []
        failures = []
        for number in numbers:
            try:
                results.append(self._result(number, self._timeout, infos))
            except ChildError as failure:
                # The caller may carry on, as after a missing attribute: read the other answers.
                failures.append(failure)
        if failures:
            raise failures[0].original() from failures[0]
        return results

    def _result(self, number: int, timeout: float | None, infos: bool = False) -> Any:
        """Wait for a worker's answer. `infos` says that it is the answer to a step or a reset."""
        try:
            return self._workers[number].result(timeout)
        except ChildLost as loss:
            raise EnvFailed(
                f"While running {self.name_env(self.plans[number].envs)}: {loss}"
            ) from None
        except ChildError as failure:
            if isinstance(error := failure.original(), BerthError):
                raise error from None
            if not infos:
                raise
        except Exception:
            if not infos:
                raise
        # An env's own exceptions arrive as BerthError, so an info failed to pickle or unpickle.
        self._workers[number].request("packed_infos")
        return unpack(self._result(number, timeout))
