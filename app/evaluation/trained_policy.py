"""A run's policy for use in a script, with its normalisation and frame stacking inside."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from ..algorithms.observation_groups import unseen_by_actor
from ..algorithms.saving import load_saved
from ..algorithms.torch_device import checked_device
from ..config.schema import Config, Normalize
from ..engine.buffers import each
from ..engine.rng import separate_rng
from ..envs.arrays import Array, Space
from ..envs.vecenv import normalised_and_stacked
from ..errors import RequestError


class TrainedPolicy:
    """Acts on an env's own observations, one at a time or in a batch.

    With frame stacking or an LSTM it remembers earlier ones, so tell it when an episode starts.
    """

    def __init__(self, run: Path, model: str, config: Config, device: str) -> None:
        with separate_rng(0):  # SB3's `load` seeds the global generators
            self.policy, self.normalizer = load_saved(
                run, model, config, str(checked_device(device))
            )
        settings = None
        if self.normalizer is not None and self.normalizer.norm_obs:
            settings = Normalize(
                **{key: getattr(self.normalizer, key) for key in vars(Normalize())}
            )
        self._config = replace(config, env=replace(config.env, normalize=settings))
        self._unseen = unseen_by_actor(self.policy) if config.env.frame_stack == 1 else []
        self.reset()

    def reset(self) -> None:
        """Forget the earlier observations, as at the start of an episode."""
        self._wrapped: VecEnv | None = None
        self._memory: Any = None

    def predict(
        self,
        observation: Any,
        state: tuple[Array, ...] | None = None,
        episode_start: Any = None,
        deterministic: bool = False,
        **more: Any,
    ) -> tuple[Array, tuple[Array, ...] | None]:
        """Return the action and any recurrent state, as SB3's `predict` does.

        `episode_start` is true, or has a flag for each env, where an observation is an episode's
        first. `more` is for `action_masks`.
        """
        starts = None if episode_start is None else np.atleast_1d(np.asarray(episode_start, bool))
        if isinstance(observation, Mapping) and self._unseen:
            observation = self._completed(observation)
        if self._config.env.normalize or self._config.env.frame_stack > 1:
            observation = self._prepared(each(np.asarray, observation), starts)
        state = self._memory if state is None else state
        actions, self._memory = self.policy.predict(
            observation, state, starts, deterministic, **more
        )
        return actions, self._memory

    def _completed(self, observation: Mapping[str, Any]) -> dict[str, Any]:
        """Fill in with zeros the keys that only the critic sees."""
        space: Any = self.policy.observation_space
        key = next(key for key in observation if key in space.spaces)
        rows = np.shape(observation[key])[: -len(space[key].shape) or None]
        zeros = {k: np.zeros(rows + space[k].shape, space[k].dtype) for k in self._unseen}
        return zeros | dict(observation)

    def _prepared(self, observation: Any, starts: Array | None) -> Any:
        """Pass the observation through the very wrappers that training had."""
        space: Any = self.policy.observation_space
        first, its_space = observation, space
        if isinstance(space, spaces.Dict):
            if not isinstance(observation, dict) or observation.keys() != space.keys():
                raise RequestError(f"This policy observes a dict with the keys {list(space)}.")
            first, its_space = next((observation[key], part) for key, part in space.items())
        alone = first.ndim == len(its_space.shape)
        batch = each(lambda part: part[None], observation) if alone else observation
        count = 1 if alone else len(first)
        if self._wrapped is None or self._wrapped.num_envs != count:
            self._source = _Source(count, _space_of(batch, space), self.policy.action_space)
            self._wrapped = normalised_and_stacked(self._source, self._config, training=False)
            if (own := unwrap_vec_normalize(self._wrapped)) and self.normalizer:
                own.obs_rms = self.normalizer.obs_rms
            self._source.observations = batch
            prepared = self._wrapped.reset()
        else:
            self._source.observations = batch
            self._source.starts = np.broadcast_to(False if starts is None else starts, count)
            prepared = self._wrapped.step_wait()[0]
        return each(lambda part: part[0], prepared) if alone else prepared


def _space_of(batch: Any, trained: Any) -> Space:
    """Work out the env's own space, from its observations and what the policy was trained on."""
    if isinstance(trained, spaces.Dict):
        return spaces.Dict({key: _space_of(batch[key], part) for key, part in trained.items()})
    if not isinstance(trained, spaces.Box):
        return cast(Space, trained)
    if batch.dtype == np.uint8 or trained.dtype == np.uint8:
        return spaces.Box(0, 255, batch.shape[1:], np.uint8)
    return spaces.Box(-np.inf, np.inf, batch.shape[1:], trained.dtype.type)


class _Source(VecEnv):
    """Hands the wrappers whichever observations it was last given."""

    observations: Any
    starts: Array

    def reset(self) -> Any:
        return each(np.array, self.observations)

    def step_wait(self) -> Any:
        infos = [
            {"terminal_observation": each(lambda part: part[0].copy(), self.observations)}
            for _ in self.starts
        ]
        return self.reset(), np.zeros(self.num_envs), self.starts, infos

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [None] * self.num_envs  # SB3 asks for the render mode

    close = step_async = set_attr = env_method = env_is_wrapped = NotImplemented
