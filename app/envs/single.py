"""Step separate Gymnasium envs one after another in one process."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from typing import Any

import numpy as np

from ..errors import BerthError
from .api import Env, ResetResult
from .arrays import NotFinite, StepArrays, as_number, check_choices, check_finite, leaves, write_row
from .episode_replay import EpisodeReplay
from .failures import Phase, explain_failure
from .infos import Info, StepInfos, clean_episode_key, clean_last_info, episode_metrics
from .make import EpisodeMeter, Purpose, Recipe, make_env
from .seeds import SeedFor, derive_seed, seed_globals
from .spaces import Space
from .state import Snapshot

log = logging.getLogger(__name__)

_LARGEST = float(np.finfo(np.float32).max)


class SingleEnvs:
    """An `EnvGroup` of separate envs. `dummy` and `subproc` both use it, so they cannot differ."""

    def __init__(self, recipe: Recipe, indices: range) -> None:
        self.envs: dict[int, Env] = {}
        self._meters: dict[int, EpisodeMeter] = {}
        self._recipe, self._rows = recipe, slice(indices.start, indices.stop)
        for index in indices:
            seed_globals(derive_seed(recipe.seed, SeedFor.GLOBALS, index))
            try:
                self.envs[index], self._meters[index] = make_env(recipe.env, recipe.masks)
            except Exception as error:
                raise self._failure(error, index, Phase.MAKE) from None
        self._replays = {i: EpisodeReplay(env, recipe.replay_steps) for i, env in self.envs.items()}
        # Seed once more, since making an env may have imported torch.
        seed_globals(derive_seed(recipe.seed, SeedFor.GLOBALS, indices.stop))

    def spaces(self) -> list[tuple[Space, Space]]:
        return [(env.observation_space, env.action_space) for env in self.envs.values()]

    def attach(self, arrays: StepArrays) -> None:
        self._arrays, self._probes = arrays, arrays.finite_probes(self._rows)
        self._current_env = memoryview(arrays.current_env[self._rows])  # faster than an array

    def reset(self, arguments: Mapping[int, dict[str, Any]]) -> dict[int, Info]:
        infos = {}
        for index, named in arguments.items():
            self._current_env[0] = index
            try:
                observation, infos[index] = self._replays[index].reset(**named)
                self._write_checked(index, observation)
                check_choices(self.envs[index].observation_space, self._arrays.observations, index)
            except Exception as error:
                raise self._failure(error, index, Phase.RESET) from None
            self._meters[index].finished = None
        return infos

    def step(self, actions: Any) -> StepInfos:
        arrays, current_env = self._arrays, self._current_env
        observations, rewards, dones = arrays.observations, arrays.rewards, arrays.dones
        flat = type(observations) is np.ndarray
        form = (observations.shape[1:], observations.dtype) if flat else None
        originals = actions.copy()  # an env may change its action in place
        infos: list[Info] = []
        reset_infos = {}
        try:
            for index, env in self.envs.items():
                current_env[0], replay = index, self._replays[index]
                if len(replay.actions) < replay.limit:
                    replay.actions.append(originals[len(infos)])
                obs, reward, terminated, truncated, info = env.step(actions[len(infos)])
                # A copy, because an env may hand out the same dict again.
                info = {**info, "TimeLimit.truncated": bool(truncated and not terminated)}
                try:
                    rewards[index] = reward if -_LARGEST <= reward <= _LARGEST else _checked(reward)  # type: ignore[operator]
                except (TypeError, ValueError):
                    rewards[index] = _checked(reward)
                if terminated or truncated:
                    dones[index] = True
                    obs, reset_infos[index] = self._end_episode(index, obs, info)
                else:
                    dones[index] = False
                    if "episode" in info:
                        clean_episode_key(info)
                if type(obs) is np.ndarray and (obs.shape, obs.dtype) == form:
                    observations[index] = obs
                else:
                    write_row(observations, index, obs)
                infos.append(info)
            for dot, zeros in self._probes:
                if dot(zeros):
                    for index in self.envs:
                        check_finite(observations, index, "an observation")
        except Exception as error:
            raise self._failure(error, index, Phase.STEP) from None
        return infos, reset_infos

    def apply(self, indices: Iterable[int], function: Callable[..., Any], *rest: Any) -> Any:
        return {index: function(self.envs[index], *rest) for index in indices}

    def change(self, indices: Iterable[int], function: Callable[..., Any], *rest: Any) -> Any:
        self.settle(indices)
        self.watch(indices)
        try:
            return self.apply(indices, function, *rest)
        finally:
            self.settle(indices)

    def watch(self, indices: Iterable[int]) -> None:
        """Note how the envs stand, before outside code gets them."""
        for index in indices if self._recipe.purpose is Purpose.TRAINING else ():
            self._replays[index].state.watch()
            self._replays[index].handed_out = True

    def settle(self, indices: Iterable[int]) -> None:
        """Record what outside code has changed since `watch`, for a resume."""
        for index in indices:
            self._replays[index].note_changes()

    def save_state(self, indices: Iterable[int]) -> dict[int, Snapshot]:
        return {index: self._replays[index].state.snapshot() for index in indices}

    def load_state(self, saved: Mapping[int, Snapshot]) -> dict[int, None]:
        for index, state in saved.items():
            self.settle([index])
            of_env = self._replays[index].state
            of_env.watch()  # so that the episode's record ends on this state too
            of_env.restore(state)
            self.settle([index])
        return dict.fromkeys(saved)

    def save(self, indices: Iterable[int]) -> dict[int, Any]:
        episodes = {index: self._replays[index].save() for index in indices}
        return {i: saved and {**saved, "end": self._position(i)} for i, saved in episodes.items()}

    def fingerprints(self, indices: Iterable[int]) -> dict[int, Any]:
        """Return checksums of the state that each env and its wrappers keep between episodes."""
        return {index: self._replays[index].fingerprints() for index in indices}

    def replay(self, saved: Mapping[int, Any]) -> dict[int, bool]:
        """Replay each env's saved episode, and return whether it arrived where it had been."""
        arrived = dict.fromkeys(saved, False)
        for index, episode in saved.items():
            self._current_env[0] = index
            # An env that fails here has gone another way, and will be reset.
            with contextlib.suppress(Exception):
                if (observation := self._replays[index].replay(episode)) is not None:
                    write_row(self._arrays.observations, index, observation)
                    arrived[index] = all(map(np.array_equal, self._position(index), episode["end"]))
            self._meters[index].finished = None
        return arrived

    def close(self) -> None:
        """Close every env, even if one fails. A failure is logged and does not spoil the run."""
        for index, env in self.envs.items():
            try:
                env.close()
            except Exception as error:
                log.warning("%s", self._failure(error, index, Phase.CLOSE))

    def _position(self, index: int) -> list[Any]:
        """Return an env's return so far and its observation, to check a replay against."""
        observation = (array[index].copy() for array in leaves(self._arrays.observations))
        return [self._meters[index].episode_so_far()["r"], *observation]

    def _end_episode(self, index: int, last: Any, info: Info) -> ResetResult:
        """Complete the last info of an episode, reset the env, and return the reset's result."""
        self._write_checked(index, last)
        # A copy, because the reset may write into the same array.
        info["terminal_observation"] = last.copy() if type(last) is np.ndarray else deepcopy(last)
        meter = self._meters[index]
        meter.finished = None
        first = self._replays[index].reset()
        keys = self._recipe.env.info_keys
        episode = meter.finished and meter.finished | episode_metrics(info, keys)
        clean_last_info(info)
        if episode:
            info["episode"] = episode
        return first

    def _write_checked(self, index: int, observation: Any) -> None:
        write_row(self._arrays.observations, index, observation)
        if any(dot(zeros) for dot, zeros in self._probes):
            check_finite(self._arrays.observations, index, "an observation")

    def _failure(self, error: Exception, index: int, phase: Phase) -> BerthError:
        meter = self._meters.get(index)
        step = int(meter.episode_so_far()["l"]) if meter else 0
        first = not meter or meter.at_first_results()
        return explain_failure(error, self._recipe, index, phase, step, first)


def _checked(reward: object) -> float:
    number = as_number(reward, "a reward")
    if not -_LARGEST <= number <= _LARGEST:
        raise NotFinite(f"a reward of {'NaN' if number != number else number}")
    return number
