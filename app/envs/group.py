"""Make the group of envs that one process holds, and serve it to the learner from a worker.

This is all that a worker imports, so it must not lead to torch, rich or OmegaConf.
"""

import copyreg
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..devices.cuda import observe
from .api import Env
from .arrays import Array, StepArrays
from .batched import BatchedEnvs
from .infos import Info, StepInfos, pack
from .make import Recipe
from .protocols import EnvGroup
from .single import SingleEnvs


def make_group(recipe: Recipe, indices: range) -> EnvGroup:
    """Make the envs `indices` in this process, as one vector env if the recipe asks for that."""
    batched = recipe.vecenv in ("native", "envpool")
    return (BatchedEnvs if batched else SingleEnvs)(recipe, indices)


class EnvWorker:
    """The object in a worker process: an `EnvGroup`, with what it needs to talk to the learner."""

    _answer: StepInfos | dict[int, Info]  # of the latest step or reset
    observe = staticmethod(observe)

    def __init__(self, recipe: Recipe, indices: range) -> None:
        self._group, self._rows = make_group(recipe, indices), slice(indices.start, indices.stop)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._group, name)

    def attach(self, n_envs: int, fd: int) -> None:
        """Map the shared memory `fd`, and have the envs write their results into it."""
        arrays = StepArrays(*self._group.spaces()[0], n_envs, fd)
        self._group.attach(arrays)
        self._actions = {dtype: array[self._rows] for dtype, array in arrays.actions.items()}
        # Infos are full of these types, and NumPy's own ways to pickle them are slow.
        copyreg.pickle(np.ndarray, _reduce_array)
        copyreg.pickle(np.float64, lambda value: (np.float64, (float(value),)))

    def reset(self, arguments: Mapping[int, dict[str, Any]]) -> dict[int, Info]:
        """Reset the envs, and keep their infos for `packed_infos`."""
        self._answer = infos = self._group.reset(arguments)
        return infos

    def step(self, actions: Array) -> StepInfos:
        """Step the envs, and keep their infos for `packed_infos`."""
        self._answer = infos = self._group.step(actions)
        return infos

    def step_shared(self, dtype: str) -> StepInfos:
        """Step the envs with the actions that the learner has left in shared memory."""
        self._answer = infos = self._group.step(self._actions[dtype].copy())
        return infos

    def packed_infos(self) -> Any:
        """Return the latest infos pickled value by value, after they failed to pickle whole."""
        return pack(self._answer)


def _reduce_array(array: Array) -> Any:
    if array.dtype.kind not in "biuf":
        return array.__reduce__()
    return np.ndarray, (array.shape, array.dtype.str, bytearray(array.tobytes()))


# For `EnvGroup.apply`. They are here so that a worker can unpickle them without importing SB3.


def call_method(env: Env, name: str, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """Call the env's method `name`, on whichever wrapper has it."""
    return env.get_wrapper_attr(name)(*arguments, **named)


def is_wrapped(env: Any, module: str, name: str) -> bool:
    """Return whether the env has a wrapper of the named class, or of a subclass of it."""
    while hasattr(env, "env"):
        if any((base.__module__, base.__qualname__) == (module, name) for base in type(env).mro()):
            return True
        env = env.env
    return False
