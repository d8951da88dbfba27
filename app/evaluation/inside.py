"""`wrappers=inside`: take the wrappers that change observations or actions off their env.

Each goes in only if, cut off from the env, it repeats what it did in some real steps.
"""

import copy
import pickle
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..config.dotted import locate
from ..config.schema import Config
from ..envs.api import Env, ResetResult, StepResult, Wrapper
from ..envs.detached import Detached, NeedsEnv
from ..envs.interface import Interface
from ..envs.layers import Layer, named_wrappers, survey
from ..envs.learning import numbers_in
from ..envs.seeds import global_states
from ..envs.state import wrappers_in
from ..envs.statistics import copied_attributes, same_copy
from ..errors import RequestError, describe
from ..models.model_file import class_name
from ..state.wrappers import effect_of

INSIDE, OUTSIDE = "inside", "outside"
STEPS = 100
_IS_OWN = "has learnt statistics, and is a part of the env and not of env.wrappers"
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def goes_inside(asked: object, interface: Interface, config: Config) -> bool:
    """Say whether there are wrappers to put inside. Raise if the user has yet to say where."""
    if asked not in (None, INSIDE, OUTSIDE):
        raise RequestError(f"wrappers={asked}: expected inside or outside.")
    layers = interface.outside() if interface.wrappers is not None else _from_config(config)
    names = list(dict.fromkeys([*(layer.name for layer in layers), *interface.statistics]))
    for layer in layers:
        if layer.own and asked != OUTSIDE:
            raise cannot_go_in(layer.name, _IS_OWN)
    if names and asked is None:
        raise RequestError(
            f"This policy was trained under {', '.join(names)}, which may change its observations "
            "or its actions. Say wrappers=inside for a policy that takes the env's own "
            "observations and gives its own actions, or wrappers=outside for the bare policy, "
            "around which you put them yourself, as `Run.make_env()` does."
        )
    if asked != INSIDE or not names:
        return False
    if config.env.atari:
        raise cannot_go_in("Atari's preprocessing", "repeats actions, and reads the emulator")
    of_batch = [class_name(name) for name, _ in config.vecenv.wrappers]
    for name in names:
        if name in of_batch or config.vecenv.batched:
            raise cannot_go_in(name, "wraps a whole batch of envs")
    return True


def _from_config(config: Config) -> list[Layer]:
    """Tell the wrappers of a model of format 1, which did not record them."""
    names = ["AtariGame"] if config.env.atari else []
    for dotted, _ in (*config.env.wrappers, *config.vecenv.wrappers):
        kind = locate(dotted, "env.wrappers")
        if not isinstance(kind, type) or any(vars(effect_of(kind)).values()):
            names.append(class_name(dotted))
    names += ["AdaptSpaces"] if config.env.adapt_spaces else []
    return [Layer(name, observations=True, actions=True, own=False) for name in names]


def cannot_go_in(name: str, reason: str) -> RequestError:
    """Return the error for a wrapper that must stay outside. `reason` completes "It ..."."""
    return RequestError(
        f"{name} cannot go inside: it {reason}. Say wrappers=outside, and apply the wrappers "
        "yourself, as `Run.make_env()` does."
    )


class Event(NamedTuple):
    """A reset or a step, as it passed between two layers."""

    is_reset: bool
    action: Any
    observation: Any


class Tap(Wrapper):
    """Keeps a copy of what passes through it."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self.events: list[Event] = []

    def reset(self, **arguments: Any) -> ResetResult:
        result = self.env.reset(**arguments)
        self.events.append(Event(True, None, copy.deepcopy(result[0])))
        return result

    def step(self, action: Any) -> StepResult:
        taken = copy.deepcopy(action)
        result = self.env.step(action)
        self.events.append(Event(False, taken, copy.deepcopy(result[0])))
        return result


@dataclass
class Checked:
    """A detached wrapper, with what it was given and what it made of that in real steps."""

    layer: Layer
    detached: Detached
    observations: list[tuple[Any, Any]] = field(default_factory=list)
    actions: list[tuple[Any, Any]] = field(default_factory=list)
    keeps_state: bool = False

    @property
    def name(self) -> str:
        """Its class's name."""
        return self.layer.name


class InsideWrappers:
    """An env's wrappers that change observations or actions, from the inside out."""

    def __init__(self, env: Env, interface: Interface, act: Callable[[Any, bool], Any]) -> None:
        """Play `env`, whose statistics are frozen. `act` gets whether an episode starts, too."""
        named: dict[str, Any] = named_wrappers(env)
        self.wrappers = []
        for layer in survey(env):
            if layer.own and layer.name in interface.statistics:
                raise cannot_go_in(layer.name, _IS_OWN)
            if layer.changes and not layer.own:
                self.wrappers.append(Checked(layer, _detached(named[layer.name], layer.name)))
        added: list[Any] = wrappers_in(env)[1]
        for wrapper in added:
            wrapper.env = Tap(wrapper.env)
        self.bottom: Tap = added[0].env  # which lies on the env that `env=` names
        top = Tap(env)
        _play(top, act)
        taps = [*(wrapper.env for wrapper in added), top]
        for checked in reversed(self.wrappers):
            place = added.index(named[checked.name])
            _repeat(checked, taps[place].events, taps[place + 1].events)


def _detached(wrapper: Wrapper, name: str) -> Detached:
    try:
        return Detached(wrapper)
    except Exception as error:
        raise cannot_go_in(name, f"cannot be copied ({describe(error)})") from None


def _play(env: Env, act: Callable[[Any, bool], Any]) -> None:
    observation, starts = env.reset(seed=0)[0], True
    for _ in range(STEPS):
        observation, _, terminated, truncated, _ = env.step(act(observation, starts))
        starts = bool(terminated or truncated)
        if starts:
            observation = env.reset()[0]


def _repeat(checked: Checked, beneath: Sequence[Event], above: Sequence[Event]) -> None:
    """Raise unless a copy of the wrapper makes of the events `beneath` it those `above`."""
    if [event.is_reset for event in beneath] != [event.is_reset for event in above]:
        raise cannot_go_in(
            checked.name, "does not take exactly one step of the env for each action"
        )
    trial = copy.deepcopy(checked.detached)
    before, generators = copied_attributes(trial.layer), pickle.dumps(global_states())
    checked.keeps_state = any(isinstance(each, _GENERATORS) for each in vars(trial.layer).values())
    try:
        for inner, outer in zip(beneath, above, strict=True):
            if outer.is_reset:
                seen = trial.begin(inner.observation)
            else:
                checked.actions.append((outer.action, inner.action))
                if not is_close(_acted(checked, trial, outer.action), inner.action):
                    raise NeedsEnv("gives other actions when it is cut off from the env")
                seen = trial.observe(inner.observation)
            checked.observations.append((inner.observation, outer.observation))
            if pickle.dumps(global_states()) != generators:
                raise NeedsEnv("draws random numbers")
            if not is_close(seen, outer.observation):
                raise NeedsEnv("gives other observations when it is cut off from the env")
            now = copied_attributes(trial.layer)
            checked.keeps_state |= not all(same_copy(now[key], before.get(key)) for key in now)
    except NeedsEnv as reason:
        raise cannot_go_in(checked.name, str(reason)) from None
    except Exception as error:  # it is the user's code, and may raise anything
        raise cannot_go_in(checked.name, f"needs its env ({describe(error)})") from None


def _acted(checked: Checked, detached: Detached, action: Any) -> Any:
    if checked.layer.actions:
        return detached.act(action)
    detached.keep(action)
    return action


def is_close(found: Any, wanted: Any) -> bool:
    """Compare two values of a space, but for rounding."""
    ours, theirs = numbers_in(found), numbers_in(wanted)
    return ours.shape == theirs.shape and np.allclose(ours, theirs, 1e-4, 1e-5, equal_nan=True)


class Pipeline:
    """One env's copy of the wrappers."""

    def __init__(self, inside: InsideWrappers) -> None:
        self._wrappers = [(each, copy.deepcopy(each.detached)) for each in inside.wrappers]
        self._has_begun = False

    def observe(self, observation: Any, starts: bool) -> Any:
        """Return what the policy sees of one of the env's own observations."""
        begins = starts or not self._has_begun
        self._has_begun = True
        for checked, detached in self._wrappers:
            try:
                observation = (detached.begin if begins else detached.observe)(observation)
            except NeedsEnv as reason:
                raise cannot_go_in(checked.name, str(reason)) from None
        return observation

    def act(self, action: Any) -> Any:
        """Return the env's own action for one of the policy's."""
        for checked, detached in reversed(self._wrappers):
            try:
                action = _acted(checked, detached, action)
            except NeedsEnv as reason:
                raise cannot_go_in(checked.name, str(reason)) from None
        return action
