"""A run's policy for use in a script, with its interface inside."""

import contextlib
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate
from stable_baselines3.common.vec_env import VecEnv

from ..config.schema import Config
from ..envs.api import Env
from ..envs.arrays import Space
from ..envs.spaces import parts, parts_of
from ..envs.vec_wrappers import rounded
from ..envs.wrappers import MASKS
from ..errors import RequestError
from ..sb3.loading import SavedModel
from ..sb3.observation_groups import unseen_by_actor
from ..trees import Array, tree_map
from .inside import InsideWrappers, Pipeline, goes_inside
from .single_env import single_env


def trained_policy(saved: SavedModel, config: Config, wrappers: object) -> "TrainedPolicy":
    """Return a policy with its wrappers where the user has asked for them."""
    if not goes_inside(wrappers, saved.interface, config):
        return TrainedPolicy(saved, config)
    with contextlib.closing(single_env(config, saved.interface)) as env:
        return WrappedPolicy(saved, config, env)


def checked_wrappers(saved: SavedModel, config: Config, env: Env) -> InsideWrappers:
    """Take an env's wrappers off it, after playing it with the bare policy."""
    bare = TrainedPolicy(saved, config)

    def act(observation: Any, starts: bool) -> Any:
        masks = {MASKS: env.get_wrapper_attr(MASKS)()} if config.algo.uses_masks else {}
        return bare.predict(observation, episode_start=starts, **masks)[0][()]

    return InsideWrappers(env, saved.interface, act)


class TrainedPolicy:
    """Acts on observations from beneath the normaliser, one at a time or in a batch.

    With frame stacking or an LSTM it remembers earlier ones, so tell it when an episode starts.
    """

    def __init__(self, saved: SavedModel, config: Config) -> None:
        self.policy, self.interface, self._config = saved.policy, saved.interface, config
        self._unseen = unseen_by_actor(self.policy) if self.interface.frames == 1 else []
        self.reset()

    def reset(self) -> None:
        """Forget the earlier observations, as at the start of an episode."""
        self._wrapped: VecEnv | None = None
        self._memory: Any = None
        self._was_given_state = False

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
        interface = self.interface
        if isinstance(observation, Mapping) and set(observation) == set(interface.keys):
            observation = {key: observation[key] for key in interface.keys}
        if interface.frames > 1 or (interface.normalizer and interface.normalizer.observations):
            observation = self._prepared(tree_map(np.asarray, observation), starts)
        is_given = state is not None
        if not (is_given or self._was_given_state):  # a caller who keeps it means None as a start
            state = self._memory
        self._was_given_state = is_given
        actions, self._memory = self.policy.predict(
            observation, state, starts, deterministic, **more
        )
        if interface.action_type:
            actions = rounded(actions, self.policy.action_space, interface.action_type)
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
        batch = tree_map(lambda part: part[None], observation) if alone else observation
        count = 1 if alone else len(first)
        if self._wrapped is None or self._wrapped.num_envs != count:
            self._source = _Source(count, _space_of(batch, space), self.policy.action_space)
            self._wrapped = self.interface.around(self._source, self._config, training=False)
            self._source.observations = batch
            prepared = self._wrapped.reset()
        else:
            self._source.observations = batch
            self._source.starts = np.broadcast_to(False if starts is None else starts, count)
            prepared = self._wrapped.step_wait()[0]
        return tree_map(lambda part: part[0], prepared) if alone else prepared


class WrappedPolicy(TrainedPolicy):
    """Takes an env's own observations and gives its own actions, with the wrappers inside."""

    def __init__(self, saved: SavedModel, config: Config, env: Env) -> None:
        super().__init__(saved, config)
        self._inside = checked_wrappers(saved, config, env)
        self._seen_space = env.observation_space
        self._observation_space = self._inside.bottom.observation_space
        self._action_space = self._inside.bottom.action_space

    def reset(self) -> None:
        super().reset()
        self._pipelines: list[Pipeline] = []

    def predict(
        self,
        observation: Any,
        state: tuple[Array, ...] | None = None,
        episode_start: Any = None,
        deterministic: bool = False,
        **more: Any,
    ) -> tuple[Any, tuple[Array, ...] | None]:
        space = self._observation_space
        count = _batch_size(space, observation)
        if isinstance(space, spaces.Box):
            observation = np.asarray(observation, space.dtype)
        rows = list(iterate(batch_space(space, count), observation)) if count else [observation]
        if len(self._pipelines) != len(rows):
            self._pipelines = [Pipeline(self._inside) for _ in rows]
        starts = np.broadcast_to(False if episode_start is None else episode_start, len(rows))
        each_env = zip(self._pipelines, rows, starts, strict=True)
        seen = [pipeline.observe(row, bool(start)) for pipeline, row, start in each_env]
        batch = _joined(self._seen_space, seen)
        actions, state = super().predict(batch, state, starts, deterministic, **more)
        own = [pipeline.act(one) for pipeline, one in zip(self._pipelines, actions, strict=True)]
        return _joined(self._action_space, own) if count else own[0], state


def _batch_size(space: Space, value: Any) -> int:
    """Return how many values of a space a batch holds, or 0 for one value alone."""
    path, part = next(parts(space))
    shape = np.shape(parts_of(space, value)[path])
    return shape[0] if len(shape) > len(part.shape or ()) else 0


def _joined(space: Space, values: list[Any]) -> Any:
    if isinstance(space, spaces.Box):
        return np.array([np.reshape(value, space.shape) for value in values], space.dtype)
    empty: Any = create_empty_array(space, len(values))
    return concatenate(space, values, empty)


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
        return tree_map(np.array, self.observations)

    def step_wait(self) -> Any:
        infos = [
            {"terminal_observation": tree_map(lambda part: part[0].copy(), self.observations)}
            for _ in self.starts
        ]
        return self.reset(), np.zeros(self.num_envs), self.starts, infos

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [None] * self.num_envs  # SB3 asks for the render mode

    close = step_async = set_attr = env_method = env_is_wrapped = NotImplemented
