"""One Gymnasium env with a run's wrappers, whose statistics are a saved model's and frozen."""

from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np

from ..config.schema import Config
from ..envs.api import Env, ResetResult, StepResult
from ..envs.arrays import copy_of
from ..envs.freezing import load_statistics
from ..envs.interface import Interface
from ..envs.layers import survey
from ..envs.make import make_env
from ..envs.own_files import OwnFiles
from ..envs.pool import filmed_apart, start_pool
from ..envs.statistics import load_drawn
from ..envs.vecenv import vec_env_over
from ..envs.wrapped import WrappedEnvs
from ..errors import RequestError


def single_env(config: Config, interface: Interface) -> Env:
    """Make the env that a run is evaluated on, up to where the bare policy begins."""
    if config.vecenv.batched or config.vecenv.wrappers:
        return _OneOfBatch(config, interface)
    with OwnFiles.of(config).left_to_training():
        env, _ = make_env(filmed_apart(config.eval_env), config.algo.uses_masks)
    interface.check_statistics(survey(env), training=False)
    load_drawn(env, interface.drawn_for(config))
    load_statistics(env, interface.statistics, frozen=True)
    return env


class _OneOfBatch(gym.Env[Any, Any]):
    """A batch of one env, or one under SB3's `VecEnvWrapper`s, as a Gymnasium env."""

    def __init__(self, config: Config, interface: Interface) -> None:
        name = config.vecenv.name if config.vecenv.batched else "dummy"
        config = replace(config, vecenv=replace(config.vecenv, name=name, workers=None))
        self._bare = vec_env_over(start_pool(config, 1, training=False), config)
        if self._bare.num_envs != 1:
            self._bare.close()
            raise RequestError(
                f"env={config.env.id} makes {self._bare.num_envs} envs, and cannot make just one. "
                "Use `berth evaluate`, or make the envs yourself."
            )
        with OwnFiles.of(config).left_to_training():
            wrapped = WrappedEnvs(self._bare, config)
        interface.check_statistics(wrapped.layers, training=False)
        wrapped.load_drawn(interface.drawn_for(config))
        wrapped.load(interface.statistics, frozen=True)
        self._envs = wrapped.envs
        self.observation_space = self._envs.observation_space
        self.action_space = self._envs.action_space
        self.render_mode, self.metadata = self._bare.render_mode, self._bare.metadata

    def reset(self, *, seed: int | None = None, options: Any = None) -> ResetResult:
        super().reset(seed=seed)
        if seed is not None:
            self._bare.use_seeds([seed])
        self._bare.set_options(options)
        return copy_of(self._envs.reset(), 0), self._bare.reset_infos[0]

    def step(self, action: Any) -> StepResult:
        observations, [reward], [done], [info] = self._envs.step(np.array([action]))
        truncated = bool(done and info.get("TimeLimit.truncated"))
        observation = info.get("terminal_observation", copy_of(observations, 0))
        return observation, float(reward), bool(done) and not truncated, truncated, info

    def action_masks(self) -> Any:
        """Return which actions are allowed now."""
        return self._bare.env_method("action_masks")[0]

    def render(self) -> Any:
        return self._bare.env_method("render")[0]

    def close(self) -> None:
        self._envs.close()
