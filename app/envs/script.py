"""Step the envs of a user's own script in a worker, exactly as SB3's `SubprocVecEnv` does.

Nothing is added, converted, checked or seeded here: what the env returns reaches the script as it
is.
"""

import contextlib
import pickle
import traceback
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import gymnasium as gym
import numpy as np

from ..trees import Tree
from .api import Env, ResetArguments
from .arrays import Space, StepArrays, write_row
from .failures import EnvFailed, Phase
from .infos import Info, StepInfos
from .seeds import OwnGlobals, set_global_states
from .sharing import close_each, is_standard_env, own_copy
from .spaces import parts

T = TypeVar("T")

# Keys in an info, for what the shared arrays would round or reshape. The script never sees them.
REWARD = "berth.reward"
OBSERVATION = "berth.observation"


@dataclass(frozen=True)
class ScriptSpec:
    """What one worker needs to make its envs. Each is pickled alone, so that none share objects."""

    env_fns: Sequence[bytes]
    registered: Sequence[bytes]  # what the script has added to Gymnasium's registry
    shares: bool  # whether the script has asked that any envs share the worker


class ScriptEnvs:
    """The envs of one worker of `berth.SubprocVecEnv`."""

    def __init__(self, group_spec: ScriptSpec, indices: range) -> None:
        self._envs: dict[int, Env] = {}
        self._first = indices.start
        self._globals: dict[int, OwnGlobals] = {}
        self._registered = group_spec.registered
        for index, pickled in zip(indices, group_spec.env_fns, strict=True):
            if len(indices) > 1:
                self._globals[index] = OwnGlobals()
            try:
                self._envs[index] = _as_gymnasium(self._alone(index, self._make, pickled))
            except Exception as error:
                raise _failure(error, index, Phase.MAKE) from None
            if is_standard_env(self._envs[index]):  # it draws from its own generator alone
                self._globals.pop(index, None)
            elif not group_spec.shares:  # the others get workers of their own
                if own := self._globals.pop(index, None):
                    set_global_states(own.states)
                break

    def _make(self, pickled: bytes) -> object:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Overriding environment")  # as modules are imported
            # First, so that a class which both hold has the function's globals.
            make = pickle.loads(pickled)
            registered = self._registered
            self._registered = ()
            for each in registered:
                with contextlib.suppress(Exception):  # if it is needed, making the env will say so
                    spec = pickle.loads(each)
                    gym.registry[spec.id] = spec
            return make()

    def spaces(self) -> list[tuple[Space, Space]]:
        """Return the spaces to lay the shared arrays out by. Each env's own are its attributes."""
        first = self._envs[self._first]
        shaped = all(p.shape is not None and p.dtype for _, p in parts(first.observation_space))
        observations = first.observation_space if shaped else gym.spaces.Discrete(1)
        return [(observations, first.action_space)] * len(self._envs)

    def attach(self, arrays: StepArrays) -> None:
        """Set the arrays that results are written into."""
        self._arrays = arrays

    def reset(self, arguments: Mapping[int, ResetArguments]) -> dict[int, Info]:
        """Reset the envs with their keyword arguments, and return their infos."""
        infos = {}
        for index, named in arguments.items():
            self._arrays.current_env[self._first] = index
            try:
                observation, info = self._alone(index, self._envs[index].reset, **self._own(named))
                infos[index] = {**info, **self._shared(index, observation)}
            except Exception as error:
                raise _failure(error, index, Phase.RESET) from None
        return infos

    def step(self, actions: Tree) -> StepInfos:
        """Step every env, and start a new episode in those that end one."""
        arrays = self._arrays
        infos = []
        reset_infos = {}
        for (index, env), action in zip(self._envs.items(), actions, strict=True):
            arrays.current_env[self._first] = index
            try:
                apart = index in self._globals
                stepped = self._alone(index, env.step, action) if apart else env.step(action)
                observation, reward, terminated, truncated, info = stepped
                info = {**info, "TimeLimit.truncated": truncated and not terminated}
                arrays.dones[index] = done = bool(terminated or truncated)
                if done:
                    info["terminal_observation"] = observation
                    first = self._alone(index, env.reset) if apart else env.reset()
                    observation, reset_infos[index] = first
                info[REWARD] = reward
                infos.append(info | self._shared(index, observation))
            except Exception as error:
                raise _failure(error, index, Phase.STEP) from None
        return infos, reset_infos

    def apply(
        self, indices: Iterable[int], function: Callable[..., T], *rest: object
    ) -> dict[int, T]:
        """Return `function(env, *rest)` by index."""
        return {i: self._alone(i, function, self._envs[i], *self._own(rest)) for i in indices}

    change = apply

    def close(self) -> None:
        """Close every env, even if one fails."""
        closers = {i: partial(self._alone, i, env.close) for i, env in self._envs.items()}
        close_each(closers, partial(_failure, phase=Phase.CLOSE))

    def _own(self, arguments: T) -> T:
        return own_copy(arguments) if len(self._envs) > 1 else arguments

    def _alone(self, index: int, call: Callable[..., T], /, *rest: object, **named: object) -> T:
        """Under SB3 each env has a process, so one that calls `np.random.seed` affects no other."""
        own = self._globals.get(index)
        return own.call(call, *rest, **named) if own else call(*rest, **named)

    def _shared(self, index: int, observation: Tree) -> Info:
        """Write an observation into its row if it fits exactly. If not, return it to be sent."""
        rows = self._arrays.observations
        if not _fits(rows, observation):
            return {OBSERVATION: observation}
        if type(rows) is np.ndarray:
            rows[index] = observation
        else:
            write_row(rows, index, observation)
        return {}


def is_wrapped_in(env: object, kind: type) -> bool:
    """Return whether the env has a wrapper of that class."""
    while isinstance(env, gym.Wrapper) and not isinstance(env, kind):
        env = env.env
    return isinstance(env, gym.Wrapper)


def _fits(rows: Tree, value: Tree) -> bool:
    if type(rows) is np.ndarray:
        return type(value) is np.ndarray and (value.shape, value.dtype) == (
            rows.shape[1:],
            rows.dtype,
        )
    if isinstance(rows, dict):
        return isinstance(value, dict) and all(_fits(rows[k], value.get(k)) for k in rows)
    return type(value) is tuple and len(value) == len(rows) and all(map(_fits, rows, value))


def _as_gymnasium(env: object) -> Env:
    if isinstance(env, gym.Env):
        return env
    from stable_baselines3.common.vec_env.patch_gym import _patch_env  # for the old Gym's envs

    return _patch_env(env)


def _failure(error: Exception, index: int, phase: Phase) -> EnvFailed:
    trace = "".join(traceback.format_exception(error)).rstrip()
    return EnvFailed(f"Env {index} failed {phase.value}:\n{trace}")
