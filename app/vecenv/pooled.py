"""SB3's VecEnv contract over a pool of envs: `dummy` and `subproc` are both this class."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import (
    VecEnv,
    VecEnvIndices,
    VecEnvObs,
    VecEnvStepReturn,
)

from app.envs import group
from app.envs.arrays import copy_of
from app.envs.make import Env
from app.envs.pool import Pool
from app.envs.seeds import Stream, derive_seed
from app.errors import RequestError


class _LiveEnvs(list[Env]):
    def __setitem__(self, *_: Any) -> NoReturn:
        raise RequestError(
            "An env in training_env.envs can be changed, but not replaced. Name its wrapper in "
            "env.wrappers."
        )


class PooledVecEnv(VecEnv):
    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        super().__init__(pool.n_envs, *pool.open())
        self.metadata = self.get_attr("metadata", 0)[0]

    @property
    def envs(self) -> list[Env]:
        """The live envs, as SB3's `DummyVecEnv` has them."""
        if (envs := self.pool.live_envs()) is None:
            # Not an AttributeError: a callback that asks with `hasattr` would then do nothing.
            raise RequestError(
                "training_env.envs exists only with vecenv=dummy, and here the envs are in other "
                "processes or in one batch. Set vecenv=dummy, or reach them with "
                "training_env.get_attr, set_attr and env_method, which work with every vec-env."
            )
        return _LiveEnvs(envs)

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        if seed is None:
            seed = int(np.random.randint(2**31))
        return self.use_seeds([derive_seed(seed, Stream.TRAINING, i) for i in range(self.num_envs)])

    def use_seeds(self, seeds: Sequence[int]) -> Sequence[int | None]:
        """Give each env its seed for the next `reset`."""
        self._seeds = list(seeds)
        return self._seeds

    def reset(self) -> VecEnvObs:
        arguments = {
            index: {"seed": seed, **({"options": options} if options else {})}
            for index, (seed, options) in enumerate(zip(self._seeds, self._options, strict=True))
        }
        self.reset_infos = list(self.pool.each("reset", arguments).values())
        self._reset_seeds()
        self._reset_options()
        observations: VecEnvObs = copy_of(self.pool.arrays.observations)
        return observations

    def step_async(self, actions: NDArray[Any]) -> None:
        self.pool.begin_step(actions)

    def step_wait(self) -> VecEnvStepReturn:
        infos, reset_infos = self.pool.finish_step()
        for index, info in reset_infos.items():
            self.reset_infos[index] = info
        arrays = self.pool.arrays
        return copy_of(arrays.observations), arrays.rewards.copy(), arrays.dones.copy(), infos

    def close(self) -> None:
        self.pool.close()

    def get_images(self) -> Sequence[NDArray[Any] | None]:
        if self.render_mode != "rgb_array":
            warnings.warn("Images need env.kwargs.render_mode=rgb_array.", stacklevel=2)
            return [None] * self.num_envs
        return self.env_method("render")

    def has_attr(self, attr_name: str) -> bool:
        return all(self._apply(group.has_attr, None, attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._apply(group.get_attr, indices, attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._apply(group.set_attr, indices, attr_name, value)

    def env_method(
        self, method_name: str, *arguments: Any, indices: VecEnvIndices = None, **named: Any
    ) -> list[Any]:
        return self._apply(group.call_method, indices, method_name, arguments, named)

    def env_is_wrapped(
        self, wrapper_class: type[gym.Wrapper[Any, Any, Any, Any]], indices: VecEnvIndices = None
    ) -> list[bool]:
        if wrapper_class is Monitor:  # SB3 asks this to learn whether infos carry "episode"
            return [True for _ in self._get_indices(indices)]
        name = (wrapper_class.__module__, wrapper_class.__qualname__)
        return self._apply(group.is_wrapped, indices, *name)

    def _apply(self, function: Callable[..., Any], indices: VecEnvIndices, *rest: Any) -> list[Any]:
        wanted = [range(self.num_envs)[index] for index in self._get_indices(indices)]
        results = self.pool.each("apply", dict.fromkeys(wanted, rest), function)
        return [results[index] for index in wanted]
