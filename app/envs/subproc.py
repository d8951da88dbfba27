"""`berth.SubprocVecEnv`: SB3's class, on the workers that the application uses."""

import contextlib
import logging
import multiprocessing
import os
import pkgutil
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv, subproc_vec_env
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from ..devices.device_plan import ProcessPlan, Role
from ..devices.gpu import MASK
from ..devices.inventory import take_inventory
from ..devices.placement import Placement, place_workers
from ..devices.planner import THREADS, share_out
from ..devices.verification import verify
from ..errors import BerthError, RequestError, describe
from ..process.pickling import dumps
from ..trees import Array, Tree
from .api import Env, Wrapper
from .arrays import copy_of
from .infos import Info
from .script import OBSERVATION, REWARD, ScriptSpec, is_wrapped_in
from .vecenv import PooledVecEnv
from .workers import WorkerPool

log = logging.getLogger(__name__)


class SubprocVecEnv(PooledVecEnv, subproc_vec_env.SubprocVecEnv):
    """Steps envs in worker processes that are born on the right GPU, and end with this process.

    `env_fns` may be lambdas, and may use what a script or a notebook defines. `start_method` is
    accepted and has no effect, since each worker is a fresh interpreter that never reruns the
    script.

    `device` takes what `device=` does. With None the workers follow this process: the GPU of
    `use_device`, or else torch's current one if CUDA has started, or else the inherited mask.
    It waits for a card that another job has leased, unless `share` is set.

    Each env has a process to itself, as in SB3. Only the standard suites' envs share one for each
    core. With a number of `workers`, any envs share that many.

    A step that takes more than `step_timeout` seconds raises.
    """

    pool: WorkerPool

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Env]],
        start_method: str | None = None,
        *,
        device: object = None,
        share: bool = False,
        workers: int | Literal["auto"] = "auto",
        step_timeout: float | None = None,
    ) -> None:
        multiprocessing.get_context(start_method)  # refuses a name that SB3 would
        _check_arguments(len(env_fns), workers, step_timeout)
        pickled = list(map(_pickled, env_fns))
        registered = list(_registered())
        inventory = take_inventory()
        count = min(len(env_fns), inventory.cores if workers == "auto" else workers)
        placement = place_workers(device, inventory, share)
        threads = {name: inventory.environ.get(name, "1") for name in THREADS}
        variables = threads | placement.variables
        plan = ProcessPlan("env worker", Role.ENV, placement.gpu, placement.label, 1, variables)
        plans = [
            replace(plan, name=f"{plan.name} {number}", envs=envs)
            for number, envs in enumerate(share_out(len(env_fns), count))
        ]

        def group_spec(envs: range) -> ScriptSpec:
            return ScriptSpec(pickled[envs.start : envs.stop], registered, workers != "auto")

        self._gpus = inventory.gpus if MASK in variables else ()
        self.waiting = self.closed = self._abandoned = False
        with contextlib.ExitStack() as undo:
            undo.callback(placement.release)
            self.pool = WorkerPool([group_spec(each.envs) for each in plans], plans, step_timeout)
            self._close = weakref.finalize(self, _close, self.pool, placement, os.getpid())
            undo.callback(self._close)
            self.pool.spread(group_spec)
            super().__init__(self.pool)
            self.observation_space = self.get_attr("observation_space", 0)[0]
            undo.pop_all()

    @property
    def envs(self) -> list[Env]:
        """Raise, as SB3's class does: the envs are in other processes."""
        raise AttributeError("SubprocVecEnv has no envs. Use get_attr, set_attr and env_method.")

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        """Give env `i` the seed `seed + i` at the next reset, as SB3 does."""
        return VecEnv.seed(self, seed)

    def reset(self) -> VecEnvObs:
        """Reset every env, and return the observations."""
        with self._calling():
            super().reset()
        return self._observations(self.reset_infos)

    def step_async(self, actions: Array) -> None:
        """Start a step of every env."""
        if len(actions) != self.num_envs:
            raise ValueError(f"There are {self.num_envs} envs, and {len(actions)} actions.")
        if self._abandoned or self.closed:
            self._settle()
        self.waiting = self._abandoned = True  # until the answers have been read
        self.pool.begin_step(actions)

    def step_wait(self) -> VecEnvStepReturn:
        """Wait for the step, and return its observations, rewards, dones and infos."""
        infos, reset_infos = self.pool.finish_step()
        self.waiting = self._abandoned = False
        if reset_infos:  # a new list, since a script may have kept the earlier one
            self.reset_infos = [reset_infos.get(i, old) for i, old in enumerate(self.reset_infos)]
        rewards = np.array([info.pop(REWARD) for info in infos])
        observations = self._observations(infos)
        if self._gpus:  # after a first step, in which an env may open its context
            self._verify_placement()
        return observations, rewards, self.pool.arrays.dones.copy(), infos

    def close(self) -> None:
        """Close the envs, and end the workers and any lease."""
        self.closed = True
        self._close()

    def set_attr(self, attr_name: str, value: Tree, indices: VecEnvIndices = None) -> None:
        """Set an attribute on each env's outermost wrapper, as SB3 does."""
        self._apply(setattr, indices, attr_name, value)

    def env_is_wrapped(
        self, wrapper_class: type[Wrapper], indices: VecEnvIndices = None
    ) -> list[bool]:
        """Say for each env whether it has a wrapper of that class."""
        return self._apply(is_wrapped_in, indices, wrapper_class)

    def _apply(
        self,
        function: Callable[..., object],
        indices: VecEnvIndices,
        *rest: object,
        by: str = "apply",
    ) -> list[Any]:
        with self._calling():
            return super()._apply(function, indices, *rest)

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        self._settle()
        self._abandoned = True
        yield
        self._abandoned = False

    def _settle(self) -> None:
        if self.closed:
            raise RequestError("This SubprocVecEnv has been closed. Make another.")
        if self._abandoned:
            self.pool.discard_answers()
            self.waiting = self._abandoned = False

    def _observations(self, infos: Sequence[Info]) -> VecEnvObs:
        rows = self.pool.arrays.observations
        if not any(OBSERVATION in info for info in infos):
            observations: VecEnvObs = copy_of(rows)
            return observations
        each = [
            info.pop(OBSERVATION) if OBSERVATION in info else copy_of(rows, index)
            for index, info in enumerate(infos)
        ]
        return subproc_vec_env._stack_obs(each, self.observation_space)

    def _verify_placement(self) -> None:
        gpus = self._gpus
        self._gpus = ()
        with self._calling():
            verdict = verify(self.pool.plans, self.pool.observe(), gpus)
        for doubt in verdict.doubts:
            log.warning("%s", doubt)
        if verdict.violations:
            raise BerthError("\n".join(verdict.violations))


def _close(pool: WorkerPool, placement: Placement, owner: int) -> None:
    if os.getpid() == owner:  # and not a fork of it
        pool.close()
        placement.release()


def _check_arguments(n_envs: int, workers: object, step_timeout: object) -> None:
    if not n_envs:
        raise RequestError("SubprocVecEnv needs at least one env function.")
    if workers != "auto" and not (isinstance(workers, int | np.integer) and workers >= 1):
        raise RequestError(f"workers={workers!r}: expected 'auto', or a whole number of 1 or more.")
    if step_timeout is not None and not (
        isinstance(step_timeout, int | float) and step_timeout > 0
    ):
        raise RequestError(f"step_timeout={step_timeout!r}: expected None, or seconds above 0.")


def _pickled(env_fn: object) -> bytes:
    if not callable(env_fn):
        raise RequestError(
            f"SubprocVecEnv takes functions that make envs, and was given a "
            f"{type(env_fn).__name__}. Write [lambda: MyEnv()] * n."
        )
    try:
        return dumps(env_fn)
    except Exception as error:
        raise RequestError(
            f"An env function cannot be sent to a worker ({describe(error)}). Make what it uses, "
            "such as an open file or a connection, inside the function. A worker is never a fork: "
            "to share a value or a queue with it, take one from a multiprocessing.Manager()."
        ) from error


def _registered() -> Iterator[bytes]:
    """Pickle what this process has registered, since a worker does not rerun the script."""
    for spec in list(gym.registry.values()):
        with contextlib.suppress(Exception):  # if it is needed, making the env will say so
            if isinstance(entry := spec.entry_point, str) and entry.startswith("__main__:"):
                spec = replace(spec, entry_point=pkgutil.resolve_name(entry))
            yield dumps(spec)
