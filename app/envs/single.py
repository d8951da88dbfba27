"""Step separate Gymnasium envs one after another in one process."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from functools import partial
from typing import TypeVar

import numpy as np

from ..config.suites import is_standard
from ..errors import BerthError
from ..state.keeper import Neighbours
from ..state.wrappers import effect_of
from ..stored.checkpoints import State
from ..trees import Tree
from .api import Env, ResetArguments, ResetResult
from .arrays import NotFinite, StepArrays, as_number, check_choices, check_finite, write_row
from .failures import Phase, explain_failure
from .infos import Info, StepInfos, clean_episode_key, clean_last_info, episode_metrics
from .make import EpisodeMeter, GroupSpec, Purpose, WouldReset, make_env
from .resumable import ResumableEnv
from .seeds import OwnGlobals, SeedFor, derive_seed, global_states, seed_globals, set_global_states
from .sharing import close_each, own_copy
from .spaces import Space
from .state import wrappers_in

T = TypeVar("T")
_LARGEST = float(np.finfo(np.float32).max)
_NUMBERS = frozenset({float, int, np.float32, np.float64})


class SingleEnvs:
    """An `EnvGroup` of separate envs. `dummy` and `subproc` both use it, so they cannot differ."""

    def __init__(self, spec: GroupSpec, indices: range) -> None:
        self.envs: dict[int, Env] = {}
        self._meters: dict[int, EpisodeMeter] = {}
        self._spec = spec
        self._rows = slice(indices.start, indices.stop)
        self._shares_worker = spec.in_worker and len(indices) > 1
        self._globals: dict[int, OwnGlobals] = {}
        # In evaluation an env that ends an episode rests until it is reset, with its next seed.
        self._rests = spec.purpose is not Purpose.TRAINING
        self._resting: set[int] = set()
        self._first_infos: dict[int, Info] = {}
        first = spec.rank.first_env
        for index in indices:
            seed_globals(derive_seed(spec.seed, SeedFor.GLOBALS, first + index))
            try:
                self.envs[index], self._meters[index] = make_env(spec.env, spec.masks)
            except Exception as error:
                raise self._failure(error, index, Phase.MAKE) from None
            if self._shares_worker and not is_standard(spec.env):
                self._globals[index] = OwnGlobals(
                    derive_seed(spec.seed, SeedFor.GLOBALS, first + index + 1)
                )
        # Seed once more, since making an env may have imported torch.
        seed_globals(derive_seed(spec.seed, SeedFor.GLOBALS, first + indices.stop))
        # In the learner's process, envs and callbacks can hold the very same objects.
        self.neighbours = None if spec.in_worker else Neighbours()
        self._resumable = {
            index: ResumableEnv(index, env, self._meters[index], spec, self.neighbours)
            for index, env in self.envs.items()
        }
        # Only a wrapper whose reset does more than reset the env can go on after a lost life.
        _, added = wrappers_in(self.envs[indices[0]])
        self._pretends = self._rests and any(effect_of(type(w)).observations for w in added)
        self._recorders = {index: each.recorder for index, each in self._resumable.items()}

    def spaces(self) -> list[tuple[Space, Space]]:
        return [(env.observation_space, env.action_space) for env in self.envs.values()]

    def attach(self, arrays: StepArrays) -> None:
        self._arrays, self._probes = arrays, arrays.finite_probes(self._rows)
        # One number is written faster into these than into arrays.
        self._current_env = memoryview(arrays.current_env[self._rows])
        self._rewards: Tree = memoryview(arrays.rewards)
        self._dones = memoryview(arrays.dones)
        # An observation of this shape and dtype needs no checks. None does, if they have parts.
        is_flat = type(arrays.observations) is np.ndarray
        self._shape = arrays.observations.shape[1:] if is_flat else None
        self._dtype = arrays.observations.dtype if is_flat else None

    def reset(self, arguments: Mapping[int, ResetArguments]) -> dict[int, Info]:
        infos = {}
        for index, named in arguments.items():
            self._current_env[0] = index
            try:
                observation, infos[index] = self._reset(index, **self._own(named))
                self._write_checked(index, observation)
                check_choices(self.envs[index].observation_space, self._arrays.observations, index)
            except Exception as error:
                raise self._failure(error, index, Phase.RESET) from None
            self._meters[index].finished = None
            self._resting.discard(index)
        if self._rests:
            self._first_infos |= infos
        return infos

    def step(self, actions: Tree) -> StepInfos:
        current_env = self._current_env
        observations = self._arrays.observations
        rewards = self._rewards
        dones = self._dones
        originals = actions.copy()  # an env may change its action in place
        infos: list[Info] = []
        reset_infos = {}
        try:
            for index, env in self.envs.items():
                if index in self._resting:
                    rewards[index] = 0
                    dones[index] = False
                    infos.append(dict(self._first_infos[index]))
                    continue
                current_env[0] = index
                recorder = self._recorders[index]
                if len(recorder.actions) < recorder.limit:
                    recorder.actions.append(originals[len(infos)])
                if self._globals:
                    stepped = self._globals[index].call(env.step, actions[len(infos)])
                else:
                    stepped = env.step(actions[len(infos)])
                obs, reward, terminated, truncated, info = stepped
                # A copy, because an env may hand out the same dict again.
                info = {**info, "TimeLimit.truncated": bool(truncated and not terminated)}
                if type(reward) in _NUMBERS and -_LARGEST <= float(reward) <= _LARGEST:
                    rewards[index] = reward
                else:
                    rewards[index] = _checked(reward)
                if terminated or truncated:
                    dones[index] = True
                    obs, reset_infos[index] = self._end_episode(index, obs, info)
                else:
                    dones[index] = False
                    if "episode" in info:
                        clean_episode_key(info)
                if (
                    type(obs) is np.ndarray
                    and obs.shape == self._shape
                    and obs.dtype is self._dtype
                ):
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

    def apply(
        self, indices: Iterable[int], function: Callable[..., T], *rest: object
    ) -> dict[int, T]:
        return {i: self._alone(i, function, self.envs[i], *rest) for i in indices}

    def change(
        self, indices: Iterable[int], function: Callable[..., T], *rest: object
    ) -> dict[int, T]:
        results = {}
        for index in indices:
            recorders = self._resumable[index].recorders
            before = [recorder.settings() for recorder in recorders]
            own_function, own_rest = self._own((function, rest))
            results[index] = self._alone(index, own_function, self.envs[index], *own_rest)
            for recorder, settings in zip(recorders, before, strict=True):
                recorder.note_changes(settings)
        return results

    def save(self, indices: Iterable[int]) -> dict[int, State]:
        saved = {index: self._resumable[index].save() for index in indices}
        for index, each in saved.items():
            # In the learner's process they are the learner's, which saves them.
            has_own = self._spec.in_worker and each["state"]
            each["generators"] = self._alone(index, global_states) if has_own else None
        return saved

    def resume(self, saved: Mapping[int, State]) -> dict[int, str | None]:
        reasons = {}
        for index, each in saved.items():
            self._current_env[0] = index
            reasons[index] = self._alone(index, self._resumable[index].resume, each)
            self._meters[index].finished = None
        self._restore_generators(saved)
        return reasons

    def restore(self, saved: Mapping[int, State]) -> dict[int, None]:
        for index, each in saved.items():
            self._resumable[index].restore(each)
        self._restore_generators(saved)
        return dict.fromkeys(saved)

    def close(self) -> None:
        """Close every env, even if one fails. A failure is logged and does not spoil the run."""
        closers = {i: partial(self._alone, i, env.close) for i, env in self.envs.items()}
        close_each(closers, partial(self._failure, phase=Phase.CLOSE))

    def _restore_generators(self, saved: Mapping[int, State]) -> None:
        for index, each in saved.items():
            if self._spec.in_worker and each["generators"]:
                self._alone(index, set_global_states, each["generators"])

    def _alone(self, index: int, call: Callable[..., T], /, *rest: object, **named: object) -> T:
        """Call with the global generators that the env would have in a worker of its own."""
        own = self._globals.get(index)
        return own.call(call, *rest, **named) if own else call(*rest, **named)

    def _own(self, arguments: T) -> T:
        return own_copy(arguments) if self._shares_worker and self._spec.reached else arguments

    def _reset(self, index: int, **arguments: object) -> ResetResult:
        self._recorders[index].begin(arguments)
        return self._alone(index, self.envs[index].reset, **arguments)

    def _end_episode(self, index: int, last: Tree, info: Info) -> ResetResult:
        """Complete the last info of an episode, reset the env, and return the reset's result."""
        self._write_checked(index, last)
        # A copy, because the reset may write into the same array.
        info["terminal_observation"] = last.copy() if type(last) is np.ndarray else deepcopy(last)
        meter = self._meters[index]
        meter.finished = None
        first = self._rest(index, last, info) if self._rests else self._reset(index)
        keys = self._spec.env.info_keys
        episode = meter.finished and meter.finished | episode_metrics(info, keys)
        clean_last_info(info)
        if episode:
            info["episode"] = episode
        return first

    def _rest(self, index: int, last: Tree, info: Info) -> ResetResult:
        """Leave the env as it is, unless a wrapper has only pretended to end its episode."""
        meter = self._meters[index]
        if not (meter.has_ended or info["TimeLimit.truncated"]) and self._pretends:
            meter.refuses_reset = True
            try:
                with contextlib.suppress(WouldReset):
                    return self._reset(index)
            finally:
                meter.refuses_reset = False
        meter.finished = meter.episode_so_far()
        self._resting.add(index)
        return last, dict(self._first_infos[index])

    def _write_checked(self, index: int, observation: Tree) -> None:
        write_row(self._arrays.observations, index, observation)
        if any(dot(zeros) for dot, zeros in self._probes):
            check_finite(self._arrays.observations, index, "an observation")

    def _failure(self, error: Exception, index: int, phase: Phase) -> BerthError:
        meter = self._meters.get(index)
        step = int(meter.episode_so_far()["l"]) if meter else 0
        first = not meter or meter.at_first_results()
        return explain_failure(error, self._spec, index, phase, step, first)


def _checked(reward: object) -> float:
    number = as_number(reward, "a reward")
    if not -_LARGEST <= number <= _LARGEST:
        raise NotFinite(f"a reward of {'NaN' if number != number else number}")
    return number
