"""Give an env the time limit that its user wrote, and find the limit that an env declares."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Real

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, load_env_creator
from gymnasium.envs.registration import parse_env_id as parse_id
from gymnasium.wrappers import TimeLimit

from ..config.schema import EnvConfig
from ..config.suites import suite_of
from ..errors import RequestError
from ..state.wrappers import layers_of
from ..stored.checkpoints import State
from .api import Env, EnvView
from .state import wrappers_in

LIMIT = "max_episode_steps"
# Arguments of `gym.make` itself, which it would keep from the env's constructor.
_KEPT_BY_MAKE = ("id", LIMIT, "disable_env_checker")
# What envs and simulators call their own limit.
_OWN_NAMES = (LIMIT, f"_{LIMIT}", "max_episode_length", "episode_length", "max_steps")


def make_with_all(env: str | EnvSpec, arguments: State) -> Env:
    """Call `gym.make`, and give the constructor also those arguments that `gym.make` reads."""
    kept = {name: arguments[name] for name in _KEPT_BY_MAKE if name in arguments}
    if not kept or (isinstance(env, str) and suite_of(env)):
        return gym.make(env, **arguments)
    spec = _spec_of(env)
    if spec.entry_point is None:
        return gym.make(env, **arguments)  # which says what it lacks
    entry = spec.entry_point
    constructor = load_env_creator(entry) if isinstance(entry, str) else entry
    spec = replace(spec, kwargs=spec.kwargs | _taken(constructor, kept))
    others = {name: value for name, value in arguments.items() if name != "id"}
    try:
        return gym.make(spec, **others)
    except TypeError as error:
        # Its **kwargs went on to a base class that has no use for the limit.
        if f"unexpected keyword argument '{LIMIT}'" not in str(error):
            raise
    del spec.kwargs[LIMIT]
    return gym.make(spec, **others)


def _spec_of(env: str | EnvSpec) -> EnvSpec:
    if isinstance(env, EnvSpec):
        return env
    if env in gym.registry:
        return gym.registry[env]
    namespace, name, _ = parse_id(env)
    return gym.spec(get_env_id(namespace, name, find_highest_version(namespace, name)))


def _taken(constructor: Callable[..., object], arguments: State) -> State:
    parameters = inspect.signature(constructor).parameters
    names = {"id", *parameters}
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        names.add(LIMIT)
    return {name: value for name, value in arguments.items() if name in names}


def lift_shorter_limits(wrapped: Env, made: Env, config: EnvConfig) -> None:
    """Let a limit in the config take effect, though the env that was `made` has a shorter one."""
    inner = [layer for layer in layers_of(made) if isinstance(layer, TimeLimit)]
    outer = [layer for layer in layers_of(wrapped) if isinstance(layer, TimeLimit)]
    asked = [layer._max_episode_steps for layer in outer if layer not in inner]
    typed = config.kwargs.get(LIMIT)
    if typed is not None and typed > 0:
        if asked and min(asked) > typed:
            raise RequestError(
                f"env.wrappers has a TimeLimit of {min(asked):,} steps, which the "
                f"env.kwargs.{LIMIT} of {typed:,} would cut short. Give only one of them."
            )
        asked = [typed]
    for layer in inner:
        if asked and layer._max_episode_steps < min(asked):
            layer._max_episode_steps = sys.maxsize  # a wrapper between them may repeat actions


def check_not_cut_short(config: EnvConfig) -> None:
    """Refuse a limit for evaluation that a shorter `TimeLimit` in the wrappers would undo."""
    typed = config.kwargs.get(LIMIT)
    for name, arguments in config.wrappers:
        shorter = arguments.get(LIMIT)
        is_limit = name.endswith("TimeLimit") and isinstance(typed, int)
        if is_limit and isinstance(shorter, int) and shorter < config.kwargs[LIMIT]:
            raise RequestError(
                f"A {LIMIT} of {typed:,} would not take effect, since env.wrappers has a "
                f"TimeLimit of {shorter:,}. Set that limit with env.kwargs.{LIMIT} instead."
            )


def declared_limit(env: EnvView) -> int:
    """Return the most steps that an env says an episode can have, or 0 if it does not say."""
    own, added = wrappers_in(env)
    limits = [each._max_episode_steps for each in (*own, *added) if isinstance(each, TimeLimit)]
    if limits:
        return int(min(limits))
    named = []
    for name in _OWN_NAMES:
        # A `VecEnv` of the user's need not be able to answer.
        with contextlib.suppress(AttributeError, NotImplementedError, TypeError):
            if env.has_wrapper_attr(name):
                named.append(env.get_wrapper_attr(name))
    return _largest(named)


def _largest(values: Sequence[object]) -> int:
    finite = [float(each) for each in values if isinstance(each, Real) and each < sys.maxsize]
    return int(max(finite, default=0))
