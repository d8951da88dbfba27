"""Several envs in one process. Both vec-envs step through this class, so they cannot differ."""

import copy
import copyreg
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium.error import DependencyNotInstalled
from numpy.typing import NDArray

from app.config.schema import EnvConfig
from app.devices.observe import Sighting, observe
from app.envs.arrays import Space, StepArrays, write_row
from app.envs.make import Env, make_env
from app.envs.seeds import Stream, derive_seed, seed_globals
from app.errors import BerthError, RequestError

Info = dict[str, Any]
# Each env's info, and by index the reset info of those that began a new episode.
StepInfos = tuple[list[Info], dict[int, Info]]


class EnvFailed(BerthError):
    @classmethod
    def during(cls, phase: str, index: int) -> "EnvFailed":
        return cls(f"Env {index} failed {phase}:\n{traceback.format_exc().rstrip()}")


class EnvGroup:
    """Envs `indices` of a vec-env. Every method speaks of them by their index in the whole."""

    def __init__(self, config: EnvConfig, indices: range, seed: int) -> None:
        self._envs: dict[int, Env] = {}
        self._meters = {}
        self._rows = slice(indices.start, indices.stop)
        for index in indices:
            seed_globals(derive_seed(seed, Stream.GLOBALS, index))
            try:
                self._envs[index], self._meters[index] = make_env(config)
            except BerthError:
                raise
            except Exception:
                raise EnvFailed.during("while it was made", index) from None
        # Again, since making an env may have imported torch.
        seed_globals(derive_seed(seed, Stream.GLOBALS, indices.stop))

    def spaces(self) -> list[tuple[Space, Space]]:
        return [(env.observation_space, env.action_space) for env in self._envs.values()]

    def attach(self, n_envs: int, fd: int | None) -> None:
        self.arrays = StepArrays(*self.spaces()[0], n_envs, fd)
        if fd is not None:
            # Infos are full of these, and NumPy's own ways to pickle them are slow.
            copyreg.pickle(np.ndarray, _reduce_array)
            copyreg.pickle(np.float64, lambda value: (np.float64, (float(value),)))

    def reset(self, arguments: Mapping[int, dict[str, Any]]) -> dict[int, Info]:
        infos = {}
        for index, named in arguments.items():
            try:
                observation, infos[index] = self._envs[index].reset(**named)
                write_row(self.arrays.observations, index, observation)
            except DependencyNotInstalled as error:  # a renderer's, which is loaded late
                raise RequestError(str(error)) from None
            except Exception:
                raise EnvFailed.during("in reset", index) from None
            self._meters[index].finished = None
        return infos

    def step(self, actions: Any) -> StepInfos:
        arrays = self.arrays
        observations, rewards, dones = arrays.observations, arrays.rewards, arrays.dones
        flat = isinstance(observations, np.ndarray)
        infos: list[Info] = []
        reset_infos = {}
        for index, env in self._envs.items():
            try:
                observation, reward, terminated, truncated, info = env.step(actions[len(infos)])
                # A copy, because an env may hand out the same dict, or array, again.
                info = {**info, "TimeLimit.truncated": bool(truncated and not terminated)}
                rewards[index] = reward
                dones[index] = done = terminated or truncated
                if done:
                    info["terminal_observation"] = (
                        copy.copy(observation) if flat else copy.deepcopy(observation)
                    )
                    meter = self._meters[index]
                    meter.finished = None
                    observation, reset_infos[index] = env.reset()
                    if meter.finished is not None:
                        info["episode"] = meter.finished
                if flat:
                    observations[index] = observation
                else:
                    write_row(observations, index, observation)
            except Exception:
                raise EnvFailed.during("in step", index) from None
            infos.append(info)
        return infos, reset_infos

    def step_shared(self, dtype: str) -> StepInfos:
        """`step`, with the actions that the learner has left in the shared arrays."""
        return self.step(self.arrays.actions[dtype][self._rows].copy())

    def apply(self, calls: Mapping[int, tuple[Any, ...]], function: Callable[..., Any]) -> Any:
        return {index: function(self._envs[index], *rest) for index, rest in calls.items()}

    def observe(self) -> Sighting:
        return observe()

    def close(self) -> None:
        for env in self._envs.values():
            env.close()


def _reduce_array(array: NDArray[Any]) -> Any:
    if array.dtype.kind not in "biuf":
        return array.__reduce__()
    return np.ndarray, (array.shape, array.dtype.str, bytearray(array.tobytes()))


# What `apply` is used with. They are here so that a worker unpickles them without importing SB3.


def get_attr(env: Env, name: str) -> Any:
    return env.get_wrapper_attr(name)


def has_attr(env: Env, name: str) -> bool:
    return env.has_wrapper_attr(name)


def set_attr(env: Env, name: str, value: Any) -> None:
    env.set_wrapper_attr(name, value)


def call_method(env: Env, name: str, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    return env.get_wrapper_attr(name)(*arguments, **named)


def is_wrapped(env: Any, module: str, name: str) -> bool:
    while hasattr(env, "env"):
        if any((base.__module__, base.__qualname__) == (module, name) for base in type(env).mro()):
            return True
        env = env.env
    return False
