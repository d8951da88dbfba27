"""Find out which of a wrapper's attributes it learns from observations, by trying copies of it.

A running mean is learnt. A stack of frames or a filter is not: it soon forgets what it has seen.
"""

import copy
import dis
import inspect
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np
from gymnasium import Env, Space
from gymnasium.spaces import Box

from ..state.code import is_library, nested_code
from .api import Wrapper
from .detached import Detached
from .seeds import global_states, seed_globals, set_global_states

_EARLY_STEPS = 20  # on which two copies see different observations
_LATER_STEPS = 300  # on which all see the same, in a new episode
_DEPTH = 6


@dataclass(frozen=True)
class Memory:
    """How long a wrapper remembers."""

    learns: bool  # whether earlier episodes were seen to bear on its observations
    short: frozenset[str] = frozenset()  # the attributes that hold only recent steps


def memory_of(layer: Wrapper, made: Mapping[str, object], added: Sequence[str]) -> Memory:
    """Try copies of a wrapper as it was `made`, without the attributes that were `added` since."""
    if _reaches_out(type(layer)):
        return Memory(False)
    states = global_states()
    try:
        return _tried(layer, made, added)
    except Exception:  # it is the user's code, and may need its env or anything else
        return Memory(False)
    finally:
        set_global_states(states)


def _tried(layer: Wrapper, made: Mapping[str, object], added: Sequence[str]) -> Memory:
    fresh = Detached(layer, lenient=True)
    vars(fresh.layer).update(copy.deepcopy(made))
    for name in added:
        del vars(fresh.layer)[name]
    observations = copy.deepcopy(layer.env.observation_space)
    actions = copy.deepcopy(layer.action_space)
    observations.seed(0)
    actions.seed(0)
    action = actions.sample()
    later = [_wide_sample(observations)] * _LATER_STEPS
    early = [[_wide_sample(observations) for _ in range(_EARLY_STEPS)] for _ in range(2)]
    one, of_one = _after(fresh, [early[0], later], action)
    other, _ = _after(fresh, [early[1], later], action)
    _, without_past = _after(fresh, [later], action)
    short = frozenset(
        name
        for name, value in without_past.items()
        if not _is_close(value, made.get(name)) and _is_close(value, of_one.get(name))
    )
    return Memory(not _is_close(one, other), short)


def _wide_sample(space: Space[Any]) -> Any:
    """Gymnasium draws unbounded values from a narrow normal, which a running range would hide."""
    value = space.sample()
    if isinstance(space, Box) and not (space.bounded_below | space.bounded_above).any():
        return value * space.dtype.type(100)
    return value


def _after(
    fresh: Detached, episodes: Sequence[Sequence[Any]], action: Any
) -> tuple[Any, dict[str, Any]]:
    """Play episodes on a copy, and return its last observation and its attributes."""
    trial = copy.deepcopy(fresh)
    seed_globals(0)
    for first, *rest in episodes:
        trial.begin(first)
        for observation in rest:
            trial.keep(action)
            seen = trial.observe(observation)
    return seen, vars(trial.layer)


def _is_close(one: object, other: object) -> bool:
    first, second = numbers_in(one), numbers_in(other)
    return first.shape == second.shape and np.allclose(first, second, 1e-5, 1e-7, equal_nan=True)


def numbers_in(value: Any, depth: int = _DEPTH) -> np.ndarray:
    """Return all the numbers that a value holds, in one row."""
    if isinstance(value, Env | Space | type) or inspect.ismodule(value):
        return np.zeros(0)
    if hasattr(type(value), "detach"):
        value = value.detach().cpu().double().numpy()
    if isinstance(value, Number | np.ndarray) and np.asarray(value).dtype.kind in "biuf":
        return np.asarray(value, float).ravel()
    parts: Any
    if isinstance(value, Mapping):
        parts = value.values()
    elif isinstance(value, list | tuple | deque):
        parts = value
    else:
        parts = getattr(value, "__dict__", {}).values()
    found = [numbers_in(part, depth - 1) for part in parts if depth]
    return np.concatenate([np.zeros(0), *found])


def _reaches_out(wrapper: type) -> bool:
    """Say whether a wrapper's methods may write to a file or a global, which no trial may do."""
    for base in wrapper.__mro__:
        if is_library(base.__module__):
            continue
        for name, method in vars(base).items():
            if name != "__init__" and inspect.isfunction(method) and _names_state(method, set()):
                return True
    return False


def _names_state(function: Any, seen: set[object]) -> bool:
    seen.add(function)
    for code in nested_code(function.__code__):
        if not {"open", "print", "write", "write_text", "save"}.isdisjoint(code.co_names):
            return True
        for instruction in dis.get_instructions(code):
            if instruction.opname == "STORE_GLOBAL":
                return True
            loads = instruction.opname == "LOAD_GLOBAL"
            if loads and _is_state(function.__globals__.get(instruction.argval), seen):
                return True
    return False


def _is_state(value: object, seen: set[object]) -> bool:
    if value is None or isinstance(value, Number | str | tuple | np.ndarray):
        return False
    if inspect.ismodule(value):
        return not is_library(value.__name__)
    if is_library(getattr(value, "__module__", None)) and callable(value):
        return False
    if inspect.isfunction(value):
        return value not in seen and _names_state(value, seen)
    if inspect.isclass(value):
        return any(isinstance(each, list | dict | set | deque) for each in vars(value).values())
    return not isinstance(value, np.ufunc)
