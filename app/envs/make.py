"""Make one env from its config, with all its wrappers."""

import contextlib
import time
from collections.abc import Iterator
from copy import copy, deepcopy
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, TypeVar

import gymnasium as gym

from ..config.dotted import construct
from ..config.schema import EnvConfig
from ..config.suites import suite_of
from ..devices.device_plan import Rank
from ..errors import RequestError, missing_extra
from ..state.wrappers import layers_of
from ..trees import Tree
from .adapt import AdaptSpaces
from .api import NEW_API, Env, ResetResult, StepResult, Wrapper, check_first_results
from .arrays import as_number
from .episode_replay import EpisodeRecorder
from .naming import find_env, spec_for
from .own_files import OwnFiles
from .rank_files import RankFiles
from .time_limits import lift_shorter_limits, make_with_all
from .wrappers import MASKS, ActionMasker, AtariGame, MaskReporter, OwnRewards, emulator_arguments

E = TypeVar("E")
_NOT_GYMNASIUMS = ("Gym is incompatible", "must inherit from the gymnasium.Env")


class Purpose(Enum):
    """What a set of envs is made for."""

    TRAINING = auto()
    PERIODIC_EVALUATION = auto()
    EVALUATION = auto()  # of a saved policy


@dataclass(frozen=True)
class GroupSpec:
    """Everything that a process needs to make its share of a run's envs."""

    env: EnvConfig
    seed: int
    checkpointed: bool = False
    replay: bool | None = None  # `checkpoint.replay`; None is auto
    replay_steps: int = 0
    reached: bool = False  # whether code of the user's in the learner may change the envs
    in_worker: bool = False
    files: OwnFiles = field(default_factory=OwnFiles)
    rank_files: RankFiles | None = None  # on any rank but 0
    resumes: bool = False
    vecenv: str = "dummy"
    threads: int = 1  # for EnvPool
    # Whether each step reports the actions that are allowed next. None: if the env has masks.
    masks: bool | None = False
    purpose: Purpose = Purpose.TRAINING
    most_envs: int | None = None  # that are of use, for a factory that has a count of its own
    rank: Rank = field(default_factory=Rank)

    def guarding_files(self) -> contextlib.AbstractContextManager[None]:
        """Keep envs that are made within a block from emptying the files of training so far."""
        if self.purpose is not Purpose.TRAINING:
            return self.files.left_to_training()
        return self.files.kept() if self.resumes else contextlib.nullcontext()


class WouldReset(BaseException):
    """The wrappers have asked for a real reset of an env that is to rest."""


class EpisodeMeter(Wrapper):
    """Adds up each episode beneath the user's wrappers, as SB3's `Monitor` does, without torch.

    An episode is what lies between two real resets, so a wrapper that ends one early counts, and
    one that only pretends to (as at a lost life) does not.
    """

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._started = time.time()
        self._return = 0.0
        self._length = 0
        self.finished: dict[str, float] | None = None
        self._steps_before = 0  # in earlier episodes
        self.latest: Tree = None  # the env's own last observation
        self.has_ended = False  # whether the env's own last step ended its episode
        self.refuses_reset = False
        self._own_rewards = OwnRewards.beneath(layers_of(env)[-2::-1])
        self.recorder: EpisodeRecorder | None = None  # if the user's wrappers are above this

    def at_first_results(self) -> bool:
        """Return whether the env has taken at most one step since it was made."""
        return not self._steps_before and self._length <= 1

    def episode_so_far(self) -> dict[str, float]:
        """Return the current return, length and time, under the keys of SB3's `Monitor`."""
        elapsed = time.time() - self._started
        return {"r": round(self._return, 6), "l": self._length, "t": round(elapsed, 6)}

    def reset(self, **arguments: Any) -> ResetResult:
        if self.refuses_reset:
            raise WouldReset
        if self._length and self.finished is None:
            self.finished = self.episode_so_far()
        self._steps_before += self._length
        self._return = 0.0
        self._length = 0
        if self.recorder:
            self.recorder.begin(arguments)
        result = self.env.reset(**arguments)
        self.latest = result[0]
        if self._own_rewards:
            self._own_rewards.take()
        return result

    def step(self, action: Tree) -> StepResult:
        if self.recorder and len(self.recorder.actions) < self.recorder.limit:
            self.recorder.actions.append(copy(action))
        result = self.env.step(action)
        self.latest = result[0]
        self.has_ended = result[2] or result[3]
        try:
            reward = float(result[1])
        except (TypeError, ValueError):
            reward = as_number(result[1], "a reward")
            result = result[0], reward, *result[2:]
        if self._own_rewards:
            reward = as_number(self._own_rewards.take(), "a reward")
        self._return += reward
        self._length += 1
        return result


def make_env(config: EnvConfig, masks: bool | None = False) -> tuple[Env, EpisodeMeter]:
    """Make one wrapped env, and return it with the meter of its episodes."""
    found = find_env(config.id)
    name = found if isinstance(found, str) else spec_for(found, config.id)
    # Gymnasium's own envs need no checking, and the checker slows each step.
    ours: dict[str, object] = {"disable_env_checker": True} if suite_of(config.id) else {}
    ours |= emulator_arguments(config.atari) if config.atari else {}
    with explaining_make_errors(config):
        meter = EpisodeMeter(make_with_all(name, ours | deepcopy(config.kwargs)))
    if not suite_of(config.id):
        check_first_results(meter, config.id)
    try:
        env: Env = AtariGame(meter, config.atari) if config.atari else meter
    except ValueError as error:
        raise RequestError(f"env.atari: {error}. Set env.atari.frame_skip instead.") from None
    env = apply_wrappers(env, config)
    lift_shorter_limits(env, meter, config)
    env = AdaptSpaces(env) if config.adapt_spaces else env
    if masks is None:
        masks = env.has_wrapper_attr(MASKS)
    return MaskReporter(env) if masks else env, meter


@contextlib.contextmanager
def explaining_make_errors(config: EnvConfig) -> Iterator[None]:
    """Turn errors in making an env that the user's settings caused into a `RequestError`."""
    subject = f"env={config.id}"
    try:
        yield
    except gym.error.DependencyNotInstalled as error:
        suite = suite_of(config.id)
        if suite and suite.extra and suite.module and suite.module.lower() in str(error).lower():
            raise missing_extra(subject, suite.extra) from None
        raise RequestError(f"{subject}: {error}") from None
    except gym.error.Error as error:
        if "vector entry point" in str(error):
            remedy = "has no vector_entry_point. Add one, or use vecenv=subproc"
        elif "entry_point is not specified" in str(error):
            remedy = "is only a vector env. Use vecenv=native"
        else:
            raise
        raise RequestError(f"{subject} {remedy}.") from None
    except AttributeError as error:
        if "The environment must specify" not in str(error):
            raise
        raise RequestError(
            f"{subject} lacks a space. Give it an observation_space and an action_space."
        ) from None
    except TypeError as error:
        cause = str(error).partition(" was raised")[0]
        if any(words in cause for words in _NOT_GYMNASIUMS):
            raise RequestError(
                f"{subject} is not written for Gymnasium. Import gymnasium in place of the "
                f"old Gym. {NEW_API}"
            ) from None
        if "'render_mode'" in cause:
            raise RequestError(f"{subject}: {cause}. To be filmed, it must take one.") from None
        ours = [*config.kwargs, *(["frameskip"] if config.atari else [])]
        if not any(f"'{key}'" in cause for key in ours) and "required" not in cause:
            raise
        raise RequestError(f"{subject}: {cause}. Check env.kwargs and env.atari.") from None


def apply_wrappers(env: E, config: EnvConfig) -> E:
    """Apply the wrappers in `env.wrappers`, the first one innermost."""
    for dotted, named in config.wrappers:
        if dotted.startswith("gymnasium."):  # they insist on tuples, which YAML does not have
            named = {k: tuple(v) if isinstance(v, list) else v for k, v in named.items()}
        if dotted.startswith("sb3_contrib.") and dotted.endswith("ActionMasker"):
            dotted = f"{ActionMasker.__module__}.ActionMasker"
        env = construct(dotted, "env.wrappers", env, **deepcopy(named))
    return env
