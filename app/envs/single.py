"""Several envs in one process. Both vec-envs step through this class, so they cannot differ."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from typing import Any

import numpy as np

from ..errors import BerthError
from .arrays import (
    NotFinite,
    Space,
    StepArrays,
    as_number,
    check_choices,
    check_finite,
    finite_probes,
    leaves,
    write_row,
)
from .episode_replay import EpisodeReplay
from .failures import Phase, explain
from .infos import Info, StepInfos, episode_metrics, settle_episode, settle_success
from .make import Env, EpisodeMeter, Recipe, make_env
from .seeds import SeedFor, derive_seed, seed_globals

log = logging.getLogger(__name__)

_LARGEST = float(np.finfo(np.float32).max)


class SingleEnvs:
    """Envs `indices` of a vec-env. Every method speaks of them by their index in the whole."""

    def __init__(self, recipe: Recipe, indices: range) -> None:
        self._envs: dict[int, Env] = {}
        self._meters: dict[int, EpisodeMeter] = {}
        self._recipe, self._rows = recipe, slice(indices.start, indices.stop)
        for index in indices:
            seed_globals(derive_seed(recipe.seed, SeedFor.GLOBALS, index))
            try:
                self._envs[index], self._meters[index] = make_env(recipe.env, recipe.masks)
            except Exception as error:
                raise self._failure(error, index, Phase.MAKE) from None
        self._replays = {
            i: EpisodeReplay(env, recipe.replay_steps) for i, env in self._envs.items()
        }
        # Again, since making an env may have imported torch.
        seed_globals(derive_seed(recipe.seed, SeedFor.GLOBALS, indices.stop))

    def spaces(self) -> list[tuple[Space, Space]]:
        return [(env.observation_space, env.action_space) for env in self._envs.values()]

    def live_envs(self) -> list[Env] | None:
        """The envs themselves, if each is an object of its own."""
        return list(self._envs.values())

    def attach(self, arrays: StepArrays) -> None:
        self._arrays, self._probes = arrays, finite_probes(arrays.observations, self._rows)
        self._at_work = memoryview(arrays.at_work[self._rows])  # quicker to write than an array

    def reset(self, arguments: Mapping[int, dict[str, Any]]) -> dict[int, Info]:
        infos = {}
        for index, named in arguments.items():
            self._at_work[0] = index
            try:
                observation, infos[index] = self._replays[index].reset(**named)
                self._write_checked(index, observation)
                check_choices(self._envs[index].observation_space, self._arrays.observations, index)
            except Exception as error:
                raise self._failure(error, index, Phase.RESET) from None
            self._meters[index].finished = None
        return infos

    def step(self, actions: Any) -> StepInfos:
        arrays, at_work = self._arrays, self._at_work
        observations, rewards, dones = arrays.observations, arrays.rewards, arrays.dones
        flat = type(observations) is np.ndarray
        form = (observations.shape[1:], observations.dtype) if flat else None
        pristine = actions.copy()  # an env may change its action in place
        infos: list[Info] = []
        reset_infos = {}
        try:
            for index, env in self._envs.items():
                at_work[0], episode = index, self._replays[index]
                if len(episode.actions) < episode.limit:
                    episode.actions.append(pristine[len(infos)])
                observation, reward, terminated, truncated, info = env.step(actions[len(infos)])
                # A copy, because an env may hand out the same dict again.
                info = {**info, "TimeLimit.truncated": bool(truncated and not terminated)}
                try:
                    rewards[index] = reward if -_LARGEST <= reward <= _LARGEST else _checked(reward)  # type: ignore[operator]
                except (TypeError, ValueError):
                    rewards[index] = _checked(reward)
                if terminated or truncated:
                    dones[index] = True
                    observation, reset_infos[index] = self._end_episode(index, observation, info)
                else:
                    dones[index] = False
                    if "episode" in info:
                        settle_episode(info)
                if (
                    type(observation) is np.ndarray
                    and (observation.shape, observation.dtype) == form
                ):
                    observations[index] = observation
                else:
                    write_row(observations, index, observation)
                infos.append(info)
            for dot, zeros in self._probes:
                if dot(zeros):
                    for index in self._envs:
                        check_finite(observations, index, "an observation")
        except Exception as error:
            raise self._failure(error, index, Phase.STEP) from None
        return infos, reset_infos

    def apply(self, indices: Iterable[int], function: Callable[..., Any], *rest: Any) -> Any:
        return {index: function(self._envs[index], *rest) for index in indices}

    def save(self, indices: Iterable[int]) -> dict[int, Any]:
        return {i: (t := self._replays[i].save()) and {**t, "end": self._end(i)} for i in indices}

    def fingerprints(self, indices: Iterable[int]) -> dict[int, Any]:
        return {index: self._replays[index].fingerprints() for index in indices}

    def replay(self, saved: Mapping[int, Any]) -> dict[int, bool]:
        """Whether each env, led through its saved episode, arrived where it had been."""
        arrived = dict.fromkeys(saved, False)
        for index, episode in saved.items():
            self._at_work[0] = index
            # An env that fails here has gone another way, and will be reset.
            with contextlib.suppress(Exception):
                if (observation := self._replays[index].replay(episode)) is not None:
                    write_row(self._arrays.observations, index, observation)
                    arrived[index] = all(map(np.array_equal, self._end(index), episode["end"]))
            self._meters[index].finished = None
        return arrived

    def close(self) -> None:
        """One env that fails to close neither spoils a finished run nor keeps the others open."""
        for index, env in self._envs.items():
            try:
                env.close()
            except Exception as error:
                log.warning("%s", self._failure(error, index, Phase.CLOSE))

    def _end(self, index: int) -> list[Any]:
        """Where an env stands: its return so far, and its observation."""
        observation = (array[index].copy() for array in leaves(self._arrays.observations))
        return [self._meters[index].episode_so_far()["r"], *observation]

    def _end_episode(self, index: int, last: Any, info: Info) -> tuple[Any, Info]:
        self._write_checked(index, last)
        # A copy, because the reset may write into the same array.
        info["terminal_observation"] = last.copy() if type(last) is np.ndarray else deepcopy(last)
        meter = self._meters[index]
        meter.finished = None
        first = self._replays[index].reset()
        whole = meter.finished and meter.finished | episode_metrics(
            info, self._recipe.env.info_keys
        )
        settle_success(info)
        if "episode" in info:
            settle_episode(info)
        if whole:
            info["episode"] = whole
        return first

    def _write_checked(self, index: int, observation: Any) -> None:
        write_row(self._arrays.observations, index, observation)
        if any(dot(zeros) for dot, zeros in self._probes):
            check_finite(self._arrays.observations, index, "an observation")

    def _failure(self, error: Exception, index: int, phase: Phase) -> BerthError:
        meter = self._meters.get(index)
        step, first = (
            (meter.episode_so_far()["l"], meter.at_first_results()) if meter else (0, True)
        )
        return explain(error, self._recipe, index, phase, int(step), first)


def _checked(reward: Any) -> float:
    number = as_number(reward, "a reward")
    if not -_LARGEST <= number <= _LARGEST:
        raise NotFinite(f"a reward of {'NaN' if number != number else number}")
    return number
