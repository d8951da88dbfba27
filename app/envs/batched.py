"""A group whose envs are one vector env. It turns each way of resetting into SB3's."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from ..errors import RequestError
from .adapt import AdaptBatch
from .arrays import BadValue, check_choices, check_finite, copy_of, leaves, write_all
from .failures import Phase
from .infos import Info, episode_metrics, settle_episode, settle_success, split_by_env
from .make import Recipe
from .seeds import SeedFor, derive_seed, seed_globals
from .single import EnvGroup, StepInfos
from .spaces import parts
from .vector import EnvPool, Source, Vector, make_vector

# Marks a step in which an env only reset itself. The learner replaces that transition.
RESET_STEP = "berth.filler"


def make_group(recipe: Recipe, indices: range) -> EnvGroup:
    batched = recipe.vecenv in ("native", "envpool")
    return (BatchGroup if batched else EnvGroup)(recipe, indices)


class BatchGroup(EnvGroup):
    def __init__(self, recipe: Recipe, indices: range) -> None:
        self._recipe, self._rows, count = recipe, slice(None), len(indices)
        self._meters, self.steps = {}, 0
        seed_globals(derive_seed(recipe.seed, SeedFor.GLOBALS, 0))
        self.vector: Vector
        self._source: Source
        try:
            if recipe.vecenv == "envpool":
                self.vector = self._source = EnvPool(recipe.env, count, recipe.threads)
            else:
                self.vector, self._source = make_vector(recipe.env, count)
            if recipe.env.adapt_spaces:
                self.vector = AdaptBatch(self.vector)
            self._mode = AutoresetMode(self.vector.metadata["autoreset_mode"])
            if self._mode == AutoresetMode.NEXT_STEP and _resets_singly(self.vector):
                self._mode = AutoresetMode.DISABLED
        except Exception as error:
            raise self._failure(error, 0, Phase.MAKE) from None
        rows: dict[int, Any] = {index: _Row(self, index) for index in indices}
        self._envs = self._meters = rows
        self.returns, self.lengths, self.born = np.zeros(count), np.zeros(count, int), time.time()
        self._waiting = np.zeros(count, bool)  # for the step in which they reset themselves

    def live_envs(self) -> None:
        return None

    def reset(self, arguments: Mapping[int, dict[str, Any]]) -> dict[int, Info]:
        try:
            observations, info = self.vector.reset(**arguments[0])
            write_all(self.arrays.observations, observations)
            check_choices(
                self.vector.single_observation_space, self.arrays.observations, self._rows
            )
        except Exception as error:
            raise self._failure(error, 0, Phase.RESET) from None
        self.returns[:], self.lengths[:], self._waiting[:] = 0, 0, False
        self._check_finite()
        self._answer = infos = dict(enumerate(split_by_env(info, len(self._envs))))
        return infos

    def step(self, actions: Any) -> StepInfos:
        try:
            self._answer = answer = self._step(actions)
            self.steps += 1
            return answer
        except Exception as error:
            raise self._failure(error, 0, Phase.STEP) from None

    def save(self, indices: Mapping[int, None]) -> dict[int, Any]:
        return dict(indices)

    def close(self) -> None:
        self._envs = {0: self.vector}  # type: ignore[dict-item]
        super().close()

    def _step(self, actions: Any) -> StepInfos:
        arrays, resetting = self.arrays, self._waiting
        before = {i: copy_of(arrays.observations, i) for i in np.flatnonzero(resetting).tolist()}
        observations, rewards, terminated, truncated, info = self.vector.step(actions)
        write_all(arrays.observations, observations)
        arrays.rewards[:] = rewards
        self.returns += np.where(resetting, 0, self._source.scores)
        self.lengths += ~resetting
        self._check_finite()
        ended = np.logical_or(terminated, truncated) & ~resetting
        infos, reset_infos = split_by_env(info, len(ended)), {}
        for index, last in before.items():
            infos[index] = {RESET_STEP: True, "terminal_observation": last}
        for index in np.flatnonzero(ended).tolist():
            if self._mode == AutoresetMode.SAME_STEP:
                reset_infos[index] = first = infos[index]
                last = _pop_final(first)
                final = first.pop("final_info", None)
                infos[index] = dict(final if isinstance(final, dict) and final else first)
            else:
                last = copy_of(arrays.observations, index)
            infos[index]["terminal_observation"] = last
            metrics = episode_metrics(infos[index], self._recipe.env.info_keys)
            settle_success(infos[index])
            if "episode" in infos[index]:
                settle_episode(infos[index])
            if np.broadcast_to(self._source.games_over, ended.shape)[index]:
                infos[index]["episode"] = self._meters[index].episode_so_far() | metrics
                self.returns[index] = self.lengths[index] = 0
        if "episode" in info:
            for index in np.flatnonzero(~ended).tolist():
                if "episode" in infos[index]:
                    settle_episode(infos[index])
        for each, cut in zip(infos, ended & ~np.asarray(terminated, bool), strict=True):
            each["TimeLimit.truncated"] = bool(cut)
        arrays.dones[:] = ended | resetting
        if self._mode == AutoresetMode.NEXT_STEP:
            self._waiting = ended
        elif self._mode == AutoresetMode.DISABLED and ended.any():
            observations, info = self.vector.reset(options={"reset_mask": ended})
            write_all(arrays.observations, observations)
            self._check_finite()
            reset_infos = {
                i: each for i, each in enumerate(split_by_env(info, len(ended))) if ended[i]
            }
        return infos, reset_infos

    def _check_finite(self) -> None:
        arrays = self.arrays
        if any(dot(zeros) for dot, zeros in self._probes) or not np.isfinite(arrays.rewards).all():
            for index in self._envs:
                try:
                    check_finite(arrays.observations, index, "an observation")
                    check_finite(arrays.rewards, index, "a reward")
                except BadValue as error:
                    raise self._failure(error, index, Phase.STEP) from None


class _Row:
    """One env of the batch, for `get_attr` and its kin. Attributes are the vector env's."""

    def __init__(self, group: BatchGroup, index: int) -> None:
        self._group, self._index = group, index
        self.observation_space = group.vector.single_observation_space
        self.action_space = group.vector.single_action_space

    def episode_so_far(self) -> dict[str, float]:
        group, index = self._group, self._index
        score, elapsed = round(float(group.returns[index]), 6), round(time.time() - group.born, 6)
        return {"r": score, "l": int(group.lengths[index]), "t": elapsed}

    def at_first_results(self) -> bool:
        return not self._group.steps

    def render(self) -> Any:
        frames: Any = self._group.vector.render()
        return frames[self._index]

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self if hasattr(self, name) else self._group.vector.unwrapped, name)

    def has_wrapper_attr(self, name: str) -> bool:
        return hasattr(self, name) or hasattr(self._group.vector.unwrapped, name)

    def set_wrapper_attr(self, name: str, value: Any) -> None:
        setattr(self._group.vector.unwrapped, name, value)


def _resets_singly(vector: Vector) -> bool:
    """Whether it honours `reset_mask`. Many ignore it and reset all, so the answer is by trial."""

    def last_env(observations: Any) -> bytes:
        return b"".join(array[-1].tobytes() for array in leaves(observations))

    if vector.num_envs == 1:
        return True
    if not _has_only_arrays(vector):
        return False  # it is about to be refused, with a better message than a trial would give
    vector.action_space.seed(0)
    vector.reset(seed=0)
    moved = last_env(vector.step(vector.action_space.sample())[0])
    try:
        mask = np.arange(vector.num_envs) == 0
        spared = last_env(vector.reset(options={"reset_mask": mask})[0]) == moved
    except Exception:
        return False
    return spared and last_env(vector.reset()[0]) != moved


def _has_only_arrays(vector: Vector) -> bool:
    return all(part.shape is not None for _, part in parts(vector.single_observation_space))


def _pop_final(info: Info) -> Any:
    if "final_obs" not in info:
        raise RequestError(
            "The env gave no info['final_obs'], which its autoreset_mode of SAME_STEP promises. "
            "Put there the observations on which its episodes end."
        )
    return info.pop("final_obs")
