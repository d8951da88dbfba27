"""Find which of a wrapper's attributes are statistics that it has learnt, or drew at random.

The public functions take an env, so that a pool can apply them wherever that is.
"""

import contextlib
import dis
import inspect
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Number
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from ..state.keeper import copy_value, value_of
from ..state.rebuild import is_same
from ..state.users_code import is_library
from ..stored.checkpoints import State
from .api import Wrapper
from .freezing import load_statistics
from .layers import STEPPING, named_wrappers
from .learning import CannotTry, Trials, numbers_in
from .moments import MEAN, SPREAD, Statistics, moments_by_name, moments_of
from .spaces import parts
from .state import not_state, wrappers_in

if TYPE_CHECKING:
    from ..simulators.base import Simulator

_DRAWING = frozenset({"random", "default_rng", "rand", "randn", "randperm", "normal", "Linear"})
_PLAIN_NAMES = ("mean", "obs_mean", "running_mean")
_MOST_NUMBERS = 2**21  # in one attribute; more are a network or a data set


@dataclass
class _Watch:
    """What is known of one wrapper of env 0."""

    made: dict[str, State]  # its attributes before training
    lasting: dict[str, bool] = field(default_factory=dict)  # whether each outlasts a reset
    matter: bool = False  # whether those have been seen to bear on what it does
    steady: dict[frozenset[str], set[str]] = field(default_factory=dict)


_watches: weakref.WeakKeyDictionary[object, _Watch] = weakref.WeakKeyDictionary()


def read_statistics(env: object, names: Sequence[str]) -> Statistics:
    """Return what the named wrappers have learnt since the first call, which precedes training."""
    statistics = {}
    simulator = vars(env).get("simulator")
    for name, wrapper in named_wrappers(env).items():
        if name in names and (learnt := _learnt(wrapper, simulator)):
            statistics[name] = learnt
    return statistics


def _learnt(wrapper: object, simulator: "Simulator | None") -> State | None:
    is_task = simulator is not None and wrapper is simulator.layers[-1]
    now = copied_attributes(wrapper, moments_by_name(wrapper) if is_task else None)
    watch = _watches.setdefault(wrapper, _Watch(now))
    changed = {name: now[name] for name in now if not same_copy(now[name], watch.made.get(name))}
    if not changed:
        return None
    tried = True
    if simulator is not None and any(wrapper is layer for layer in simulator.layers):
        kept, frozen = _common_to_batch(wrapper, changed, simulator, has_curricula=True)
    elif not isinstance(wrapper, gym.Wrapper):
        batch = getattr(wrapper, "env", None) or vars(wrapper)["venv"]
        kept, frozen = _common_to_batch(wrapper, changed, batch, has_curricula=False)
    else:
        try:
            kept, frozen = _found_by_trial(wrapper, list(changed), watch)
        except CannotTry:
            kept, frozen = _presumed(wrapper, list(changed))
            tried = kept == frozen
    if not kept:
        return None
    attributes = {name: now[name] for name in sorted(kept)}
    return {"attributes": attributes, "moments": {}, "frozen": sorted(frozen), "tried": tried}


def _found_by_trial(
    wrapper: Wrapper, changed: list[str], watch: _Watch
) -> tuple[set[str], set[str]]:
    """Return the attributes to save, and those of them to freeze."""
    if type(wrapper) is gym.wrappers.NormalizeObservation:
        return {"obs_rms"}.intersection(changed), {"obs_rms"}
    trials = Trials(wrapper, {name: value_of(each) for name, each in watch.made.items()})
    new = [name for name in changed if name not in watch.lasting]
    if new:
        watch.lasting |= dict.fromkeys(new, False) | dict.fromkeys(trials.lasting(new), True)
    kept = frozenset(name for name in changed if watch.lasting[name])
    watch.matter = watch.matter or (bool(kept) and trials.matter(kept))
    if not watch.matter:
        return set(), set()
    if kept not in watch.steady:
        watch.steady[kept] = trials.steady(sorted(kept))
    return set(kept), watch.steady[kept]


def _presumed(wrapper: object, changed: list[str]) -> tuple[set[str], set[str]]:
    """Keep all, unless they are only counters. Freeze the running moments that no reset names."""
    values = [vars(wrapper)[name] for name in changed]
    if not _has_fractions(values):
        return set(), set()
    reset = getattr(type(wrapper), "reset", None)
    names = reset.__code__.co_names if inspect.isfunction(reset) else ()
    running = {path[0] for path in moments_of(wrapper)}.intersection(changed)
    return set(changed), running.difference(names)


def _common_to_batch(
    wrapper: object, changed: dict[str, State], batch: Any, *, has_curricula: bool
) -> tuple[set[str], set[str]]:
    """A batch has its episodes' state in a row for each env, so any other array is a statistic.

    Where wrappers may hold curricula, a single number is one only if it is named as one.
    """
    space = getattr(batch, "single_observation_space", batch.observation_space)
    observed = {part.shape for _, part in parts(space)}
    frozen = {path[0] for path in moments_of(wrapper)}.intersection(changed)
    has_both = any(map(MEAN.search, changed)) and any(map(SPREAD.search, changed))
    numbers = set()
    for name in changed.keys() - _set_by_reset(type(wrapper)):
        value = vars(wrapper)[name]
        is_paired = has_both and bool(MEAN.search(name) or SPREAD.search(name))
        is_named = is_paired or name.lstrip("_") in _PLAIN_NAMES
        arrays = [node for node in changed[name].values() if node["kind"] in ("array", "tensor")]
        shapes = {tuple(node["form"][0]) for node in arrays} - {()}
        has_rows = any(batch.num_envs in shape for shape in shapes - observed)
        if isinstance(value, Number) or getattr(value, "shape", None) == ():
            numbers.add(name)
            is_real = isinstance(value, float) or _has_fractions(value)
            is_statistic = is_named if has_curricula else is_real
        elif has_rows:  # unless its width only happens to be the count of envs
            is_statistic = is_named and shapes == {(batch.num_envs,)}
        else:
            is_statistic = bool(shapes) and bool(shapes & observed or _has_fractions(value))
        if is_statistic or hasattr(type(value), "named_buffers"):
            frozen.add(name)
    return (frozen | numbers, frozen) if frozen else (set(), set())


def _set_by_reset(wrapper: type) -> set[str]:
    """Name the attributes to which its `reset` assigns a constant."""
    reset = getattr(wrapper, "reset", None)
    code = list(dis.get_instructions(reset)) if inspect.isfunction(reset) else []
    triples = zip(code, code[1:], code[2:], strict=False)
    return {c.argval for a, _, c in triples if (a.opname, c.opname) == ("LOAD_CONST", "STORE_ATTR")}


def _has_fractions(value: object) -> bool:
    return bool((numbers_in(value) % 1).any())


def read_drawn(env: object, names: Sequence[str]) -> Statistics:
    """Return the arrays of added wrappers whose constructors may have drawn them at random."""
    _, added = wrappers_in(env)
    drawn = {}
    for name, wrapper in named_wrappers(env).items():
        if name not in names or wrapper not in added or not _draws(type(wrapper)):
            continue
        made = _watches[wrapper].made
        constants = {
            attribute: copied
            for attribute, copied in copied_attributes(wrapper).items()
            if same_copy(copied, made.get(attribute))
        }
        drawn[name] = {"attributes": constants, "moments": {}, "frozen": [], "tried": True}
    return drawn


def _draws(wrapper: type) -> bool:
    own = (base for base in wrapper.__mro__ if not is_library(base.__module__))
    constructors = filter(inspect.isfunction, (vars(base).get("__init__") for base in own))
    return any(_DRAWING.intersection(each.__code__.co_names) for each in constructors)


def copied_attributes(wrapper: object, among: Sequence[str] | None = None) -> dict[str, State]:
    """Copy those of a wrapper's attributes that are data, and are `among` any given names."""
    copies = {}
    skipped = not_state(wrapper)
    if among is not None:
        skipped |= vars(wrapper).keys() - set(among)
    for name, value in vars(wrapper).items():
        if name in skipped or name in STEPPING or inspect.isroutine(value):
            continue
        if hasattr(type(value), "step") and not hasattr(type(value), "param_groups"):
            continue  # the env that it wraps
        if value is None or 0 < len(numbers_in(value)) <= _MOST_NUMBERS or _is_empty(value):
            with contextlib.suppress(Exception):  # it is anyone's object, and need not be data
                copies[name] = copy_value(value)
    return copies


def same_copy(one: State, other: State | None) -> bool:
    """Compare two of `copied_attributes`' values. An array counts by its checksum."""

    def without_arrays(copied: State) -> State:
        return {key: node | {"data": None} for key, node in copied.items()}

    return other is not None and is_same(without_arrays(one), without_arrays(other))


def _is_empty(value: object) -> bool:
    return isinstance(value, list | deque | dict | np.ndarray) and not len(value)


def load_drawn(env: object, drawn: Statistics) -> None:
    """Give an env's wrappers what their namesakes drew, as if they had been made with it."""
    load_statistics(env, drawn, frozen=False)
    for name, wrapper in named_wrappers(env).items():
        if name in drawn and wrapper in _watches:
            _watches[wrapper].made |= drawn[name]["attributes"]
