"""A model's `VecEnv` as `Envs`. The model's own attributes hold the latest observations."""

from copy import deepcopy
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import on_policy_algorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from ..envs.infos import Info
from ..envs.spaces import Space
from ..jit.transfer import to_host
from ..learn.collect import Row, Step
from ..trees import Array, Tree

FINAL = "terminal_observation"
TIMEOUT = "TimeLimit.truncated"
STEP_LOCALS = ("new_obs", "rewards", "dones", "infos")  # SB3's names for what a step returns

_IMMUTABLE = {bool, float, int, str, np.bool_, np.float32, np.float64, np.int64}
_new_step = tuple.__new__  # in a third of the time that the class takes


def as_step(observations: Tree, rewards: Array, dones: Array, infos: list[Info]) -> Step:
    """Read what a `VecEnv` has returned."""
    ended = dones.tolist() if type(dones) is np.ndarray else list(map(bool, dones))
    if True not in ended:
        return _new_step(Step, (observations, rewards, dones, None, None, infos))
    pairs = list(zip(ended, infos, strict=False))
    timeouts = np.array([bool(done and info.get(TIMEOUT)) for done, info in pairs])
    finals = [info.get(FINAL) if done else None for done, info in pairs]
    return Step(observations, rewards, dones, timeouts, finals, infos)


class HostEnvs:
    """`DeviceEnvs` has the same methods."""

    is_on_device = False

    def __init__(self, model: Any, env: VecEnv) -> None:
        self.is_quick = False  # whether it may stand in for `DummyVecEnv.step`
        self.shows_infos = True  # whether anyone may keep those of a step that ends no episode
        self._model = model
        self._attributes = vars(model)
        self._env = env
        self._all_envs = env.num_envs * model.fast_engine.n_ranks

    @property
    def observations(self) -> Tree:
        return self._attributes["_last_obs"]

    @property
    def episode_starts(self) -> Tree:
        return self._attributes["_last_episode_starts"]

    def step(self, actions: Tree) -> Step:
        env = self._env
        if self.is_quick:
            step = as_step(*_step_quickly(env, actions, self.shows_infos))
        else:
            observations, rewards, dones, infos = env.step(actions)
            if self._model.fast_engine.reach.beyond_callbacks:
                self._check_results(observations, rewards, dones, infos)
            step = as_step(observations, rewards, dones, infos)
        self._model.num_timesteps += self._all_envs
        return step

    def check_observations(self, observations: Tree) -> None:
        """Leave to SB3 those of any other form than usual, which it may convert or refuse."""
        if not are_plain(observations, self._model):
            self._leave_to_sb3()

    def _check_results(self, observations: Tree, rewards: Tree, dones: Tree, infos: Tree) -> None:
        count = self._env.num_envs
        are_arrays = type(rewards) is type(dones) is np.ndarray
        if not (are_arrays and rewards.shape == dones.shape == (count,) == (len(infos),)):
            self._leave_to_sb3()
        self.check_observations(observations)

    def _leave_to_sb3(self) -> None:
        engine = self._model.fast_engine
        if engine.backend:
            engine.fall_back(None, "the envs' results are not plain arrays with a row for each env")
            engine.rebuild()

    def advance(self, step: Step) -> None:
        """Make a step's observations the current ones."""
        self._attributes["_last_obs"] = step.observations
        self._attributes["_last_episode_starts"] = step.dones

    def call_passive(self, callback: BaseCallback, step: Step) -> Step | None:
        """Call a callback that reads no locals. Return None if it ends training."""
        # First, since an evaluation may step these very envs, and write over the infos.
        has_episodes = step.timeouts is not None or _tell_of_episode(step.info)
        if not callback.on_step():
            return None
        if has_episodes:
            self._model._update_info_buffer(step.info, step.dones)
        return step

    def call(self, callback: BaseCallback, names: Row, arrays: Row, step: Step) -> Step | None:
        """Call a callback with these locals and the step's. Return the step as it has left that."""
        self.offer(callback, names, arrays, step)
        if not callback.on_step():
            return None
        self._model._update_info_buffer(step.info, step.dones)
        return as_step(step.observations, step.rewards, step.dones, step.info)

    def offer(self, callback: BaseCallback, names: Row, arrays: Row, step: Step) -> None:
        """Give a callback its locals. SB3 has `arrays` on the host, and `names` as they are."""
        names.update(arrays)
        names["new_obs"] = step.observations
        names["rewards"] = step.rewards
        names["dones"] = step.dones
        names["infos"] = step.info
        callback.update_locals(names)

    def fetch(self, value: Tree) -> Array:
        """Return an array or a tensor as the kind that these envs take."""
        return to_host(value)

    def as_tensors(self, observations: Tree) -> Tree:
        """Return observations as the policy takes them."""
        model = self._model
        is_plain = type(observations) is np.ndarray and model.fast_engine.backend
        if is_plain and model.fast_engine.is_on_cpu:
            return torch.from_numpy(observations)
        return on_policy_algorithm.obs_as_tensor(observations, model.device)  # type: ignore[attr-defined]

    def within_bounds(self, actions: Array, *, unscales: bool) -> Array:
        """Return an on-policy algorithm's actions as the envs are to get them."""
        space = self._model.action_space
        if not isinstance(space, spaces.Box):
            return actions
        policy = self._model.policy
        bounded: Array
        if unscales and policy.squash_output:
            bounded = policy.unscale_action(actions)
        else:
            bounded = actions.clip(space.low, space.high)
        return bounded


def are_plain(observations: Tree, model: Any) -> bool:
    """Say whether observations are arrays of the declared shapes, which torch takes as they are."""

    def is_plain(array: object, space: Space) -> bool:
        if type(array) is not np.ndarray or array.shape[1:] != space.shape:
            return False
        return array.shape[:1] == (model.n_envs,) and min(array.strides) >= 0

    space = model.observation_space
    if isinstance(space, spaces.Dict) and isinstance(observations, dict):
        return all(is_plain(observations.get(key), part) for key, part in space.items())
    return is_plain(observations, space)


def _tell_of_episode(infos: list[Info]) -> bool:
    for info in infos:  # noqa: SIM110 (`any` takes four times as long)
        if "episode" in info:
            return True
    return False


def _step_quickly(vec_env: Any, actions: Array, copies_infos: bool) -> VecEnvStepReturn:
    """Step a `DummyVecEnv` without the deep copies that take a fifth of a cheap env's step."""
    observations = vec_env.buf_obs[None]
    rewards = vec_env.buf_rews
    dones = vec_env.buf_dones
    infos = vec_env.buf_infos
    vec_env.actions = actions
    for index, env in enumerate(vec_env.envs):
        observation, rewards[index], terminated, truncated, info = env.step(actions[index])
        info[TIMEOUT] = truncated and not terminated
        infos[index] = info
        dones[index] = done = terminated or truncated
        if done:
            info[FINAL] = observation
            observation, vec_env.reset_infos[index] = env.reset()
        observations[index] = observation
        copies_infos = copies_infos or done or "episode" in info
    if copies_infos:
        is_flat = all(
            type(i) is dict and _IMMUTABLE.issuperset(map(type, i.values())) for i in infos
        )
        infos = [info.copy() for info in infos] if is_flat else deepcopy(infos)
    return observations.copy(), rewards.copy(), dones.copy(), infos
