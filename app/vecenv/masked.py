"""A vec-env that has each step's action masks at hand, without another trip to the workers."""

from typing import Any

from stable_baselines3.common.vec_env.base_vec_env import (
    VecEnvIndices,
    VecEnvObs,
    VecEnvStepReturn,
)

from app.config.schema import Config
from app.envs.make import Env
from app.envs.masks import MASKS
from app.envs.pool import Pool
from app.errors import RequestError
from app.vecenv.pooled import PooledVecEnv


def vec_env_over(pool: Pool, config: Config) -> PooledVecEnv:
    if config.algo.name != "maskable_ppo":
        return PooledVecEnv(pool)
    envs = MaskedVecEnv(pool)
    if not envs.has_attr(MASKS):
        raise RequestError(
            f"algo=maskable_ppo needs an env with an {MASKS}() method, and {config.env.id} has "
            "none. Add it, in a wrapper if you like, or use algo=ppo."
        )
    return envs


class MaskedVecEnv(PooledVecEnv):
    _masks: list[Any] | None = None
    _lent = False  # once a callback holds the envs, what they allow may change at any time

    @property
    def envs(self) -> list[Env]:
        self._lent = True
        return super().envs

    def reset(self) -> VecEnvObs:
        self._masks = None
        return super().reset()

    def step_wait(self) -> VecEnvStepReturn:
        result = _, _, dones, infos = super().step_wait()
        self._masks = [
            (self.reset_infos if done else infos)[i][MASKS] for i, done in enumerate(dones)
        ]
        return result

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._masks = None
        super().set_attr(attr_name, value, indices)

    def env_method(
        self, method_name: str, *arguments: Any, indices: VecEnvIndices = None, **named: Any
    ) -> list[Any]:
        if method_name == MASKS and self._masks is not None and not self._lent:
            return [self._masks[index] for index in self._get_indices(indices)]
        self._masks = None  # any other method may change what is allowed
        return super().env_method(method_name, *arguments, indices=indices, **named)
