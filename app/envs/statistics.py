"""The statistics that wrappers learn from observations: read them, and load them into others.

The public functions take an env, so that a pool can apply them wherever that is.
"""

import contextlib
import copy
import inspect
import weakref
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Number
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd

from ..errors import RequestError
from ..runs.checkpoints import State
from ..state.code import TRANSPARENT, is_library, package_of
from ..state.keeper import copy_value, value_of
from ..state.rebuild import is_same
from .adapt import AdaptBatch, AdaptSpaces
from .effects import Effect, effect_of
from .learning import CannotTry, Trials, numbers_in
from .spaces import parts
from .state import not_state, wrappers_in

# By wrapper: `attributes` (as `copy_value` has them), `moments` (by path), the names of those that
# are `frozen` in play, and whether the wrapper could be `tried` to find them.
Statistics = dict[str, State]

MOMENTS = ("mean", "var", "count")
UPDATES = "update_running_mean"  # Gymnasium's switch
_METHODS = ("reset", "step", "step_wait")
_DRAWING = frozenset({"random", "default_rng", "rand", "randn", "randperm", "normal", "Linear"})
_MOST_NUMBERS = 2**21  # in one attribute; more are a network or a data set


@dataclass(frozen=True)
class Layer:
    """One of the wrappers around an env."""

    name: str  # its class's, with a number if it is not the innermost of that class
    observations: bool  # whether it may change them
    actions: bool
    own: bool  # whether it is a part of what `env=` names, and not added by the config
    watched: bool = False  # whether it may learn
    normalises: bool = False  # whether it is Gymnasium's NormalizeObservation, and learning

    @property
    def changes(self) -> bool:
        """Whether it may change observations or actions."""
        return self.observations or self.actions


@dataclass
class _Watch:
    """What is known of one wrapper of env 0."""

    made: dict[str, State]  # its attributes before training
    lasting: dict[str, bool] = field(default_factory=dict)  # whether each outlasts a reset
    matter: bool = False  # whether those have been seen to bear on what it does
    steady: dict[frozenset[str], set[str]] = field(default_factory=dict)


_watches: weakref.WeakKeyDictionary[object, _Watch] = weakref.WeakKeyDictionary()


def named_wrappers(env: Any) -> dict[str, Any]:
    """Return an env's wrappers from the inside out, by the names of their `Layer`s."""
    own, added = wrappers_in(env)
    counts: Counter[str] = Counter()
    named = {}
    for wrapper in (*own, *added):
        name = type(wrapper).__name__
        counts[name] += 1
        named[name if counts[name] == 1 else f"{name} {counts[name]}"] = wrapper
    return named


def survey(env: Any) -> list[Layer]:
    """Describe an env's wrappers from the inside out."""
    own, _ = wrappers_in(env)
    layers = []
    for name, wrapper in named_wrappers(env).items():
        effect = _effect(wrapper)
        watched = (effect.observations or effect.actions) and _may_learn(wrapper)
        is_gymnasiums = any(b.__name__ == "NormalizeObservation" for b in type(wrapper).__mro__)
        normalises = is_gymnasiums and bool(getattr(wrapper, UPDATES, False))
        layer = Layer(
            name, effect.observations, effect.actions, wrapper in own, watched, normalises
        )
        layers.append(layer)
    return layers


def _effect(wrapper: Any) -> Effect:
    if isinstance(wrapper, AdaptSpaces | AdaptBatch):
        inner = wrapper.env
        observations = wrapper.observation_space != inner.observation_space
        return Effect(observations, wrapper.action_space != inner.action_space)
    return effect_of(type(wrapper))


def _may_learn(wrapper: object) -> bool:
    is_stock = package_of(type(wrapper).__module__) in TRANSPARENT
    function = vars(wrapper).get("func")  # of Gymnasium's TransformObservation
    has_object = function is not None and not inspect.isroutine(function)
    return not is_stock or has_object or hasattr(type(wrapper), UPDATES)


def check_reachable(env_id: str, learning: Sequence[bool]) -> None:
    """Refuse `NormalizeObservation`s that are `learning` in processes of a batch's own."""
    if any(learning):
        raise RequestError(
            f"env={env_id} has a NormalizeObservation in processes of its own, whose statistics "
            "could not be saved with the model. Take it out and set env.normalize, or have the "
            "function make one env, and leave vecenv=native out."
        )


def read_statistics(env: Any, names: Sequence[str]) -> Statistics:
    """Return what the named wrappers have learnt since the first call, which precedes training."""
    statistics = {}
    for name, wrapper in named_wrappers(env).items():
        if name in names and (learnt := _learnt(wrapper)):
            statistics[name] = learnt
    return statistics


def _learnt(wrapper: Any) -> State | None:
    now = copied_attributes(wrapper)
    watch = _watches.setdefault(wrapper, _Watch(now))
    changed = [name for name in now if not same_copy(now[name], watch.made.get(name))]
    if not changed:
        return None
    tried = True
    if not isinstance(wrapper, gym.Wrapper):
        kept, frozen = _common_to_batch(wrapper, changed)
    else:
        try:
            kept, frozen = _found_by_trial(wrapper, changed, watch)
        except CannotTry:
            kept, frozen = _presumed(wrapper, changed)
            tried = kept == frozen
    if not kept:
        return None
    attributes = {name: now[name] for name in sorted(kept)}
    return {"attributes": attributes, "moments": {}, "frozen": sorted(frozen), "tried": tried}


def _found_by_trial(wrapper: Any, changed: list[str], watch: _Watch) -> tuple[set[str], set[str]]:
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
    if not (numbers_in(values) % 1).any():
        return set(), set()
    reset = getattr(type(wrapper), "reset", None)
    names = reset.__code__.co_names if inspect.isfunction(reset) else ()
    running = {path[0] for path in _moments_of(wrapper)}.intersection(changed)
    return set(changed), running.difference(names)


def _common_to_batch(wrapper: Any, changed: list[str]) -> tuple[set[str], set[str]]:
    """A batch has its episodes' state in a row for each env, so any other array is a statistic."""
    inner = getattr(wrapper, "env", None) or wrapper.venv
    space = getattr(inner, "single_observation_space", inner.observation_space)
    shapes = {part.shape for _, part in parts(space)}
    values = {name: vars(wrapper)[name] for name in changed}
    frozen = {path[0] for path in _moments_of(wrapper)}.intersection(changed)
    frozen |= {name for name, value in values.items() if getattr(value, "shape", None) in shapes}
    numbers = {name for name, value in values.items() if isinstance(value, Number)}
    if frozen:
        return frozen | numbers, frozen | numbers
    has_fractions = any(not isinstance(values[name], Integral) for name in numbers)
    return (numbers, numbers) if has_fractions else (set(), set())


def read_drawn(env: Any, names: Sequence[str]) -> Statistics:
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


def copied_attributes(wrapper: object) -> dict[str, State]:
    """Copy those of a wrapper's attributes that are data."""
    copies = {}
    skipped = not_state(wrapper)
    for name, value in vars(wrapper).items():
        if name in skipped or name in _METHODS or inspect.isroutine(value):
            continue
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


def _moments_of(wrapper: object) -> dict[tuple[str, ...], Any]:
    """Find a wrapper's `RunningMeanStd`s and their like: by attribute, and by key in a dict."""
    found: dict[tuple[str, ...], Any] = {}
    for name, value in vars(wrapper).items():
        found[(name,)] = value
        if isinstance(value, dict):
            found |= {(name, str(key)): part for key, part in value.items()}
    return {
        path: value
        for path, value in found.items()
        if set(MOMENTS) <= set(getattr(value, "__dict__", ())) and hasattr(value, "update")
    }


def moments_in(running: object) -> State:
    """Copy the mean, the variance and the count of a `RunningMeanStd`."""
    return {name: copy.deepcopy(vars(running)[name]) for name in MOMENTS}


def read_moments(env: Any, names: Sequence[str]) -> dict[tuple[str, str], State]:
    """Return the running moments of the named wrappers, by wrapper and path."""
    found = {}
    for name, wrapper in named_wrappers(env).items():
        for path, running in _moments_of(wrapper).items() if name in names else ():
            if isinstance(running.mean, np.ndarray):
                found[name, "/".join(path)] = moments_in(running)
    return found


def pooled(each: Sequence[State]) -> State:
    """Return the moments of all the envs' observations together, with the count of one env."""
    counts = [float(moments["count"]) for moments in each]
    if len(each) == 1 or not sum(counts):
        return each[0]
    means = np.array([moments["mean"] for moments in each], float)
    variances = np.array([moments["var"] for moments in each], float)
    mean = np.average(means, 0, counts)
    var = np.average(variances + (means - mean) ** 2, 0, counts)
    dtype = each[0]["mean"].dtype
    count = sum(counts) / len(counts)
    return {"mean": np.asarray(mean, dtype), "var": np.asarray(var, dtype), "count": count}


def of_normalize_observation(moments: Mapping[str, Sequence[State]]) -> Statistics:
    """Return the statistics of Gymnasium's wrappers, by name, from each env's moments."""
    fresh = {"obs_rms": copy_value(RunningMeanStd())}  # type: ignore[no-untyped-call]
    return {
        name: {
            "attributes": fresh,
            "moments": {"obs_rms": pooled(each)},
            "frozen": ["obs_rms"],
            "tried": True,
        }
        for name, each in moments.items()
    }


def load_statistics(env: Any, statistics: Statistics, frozen: bool) -> None:
    """Give an env's wrappers the statistics of their namesakes, to keep or to go on from."""
    for name, wrapper in named_wrappers(env).items():
        if name not in statistics:
            continue
        saved = statistics[name]
        values = {attribute: value_of(each) for attribute, each in saved["attributes"].items()}
        vars(wrapper).update(values)
        for path, running in _moments_of(wrapper).items():
            vars(running).update(copy.deepcopy(saved["moments"].get("/".join(path), {})))
        if frozen:
            _freeze(wrapper, saved["frozen"])


def load_drawn(env: Any, drawn: Statistics) -> None:
    """Give an env's wrappers what their namesakes drew, as if they had been made with it."""
    load_statistics(env, drawn, frozen=False)
    for name, wrapper in named_wrappers(env).items():
        if name in drawn and wrapper in _watches:
            _watches[wrapper].made |= drawn[name]["attributes"]


def _freeze(wrapper: Any, names: Sequence[str]) -> None:
    if hasattr(type(wrapper), UPDATES):
        setattr(wrapper, UPDATES, False)
    for path, running in _moments_of(wrapper).items():
        if path[0] in names:
            running.update = _learn_nothing
    if names and _may_learn_unasked(wrapper):
        values = copy.deepcopy({name: vars(wrapper)[name] for name in names})
        for method in filter(lambda name: hasattr(wrapper, name), _METHODS):
            setattr(wrapper, method, Pinned(wrapper, method, values))


def _may_learn_unasked(wrapper: object) -> bool:
    is_stock = package_of(type(wrapper).__module__) in TRANSPARENT
    return not (is_stock and hasattr(type(wrapper), UPDATES))


def thaw(env: Any, statistics: Statistics) -> None:
    """Let wrappers that `load_statistics` froze learn again."""
    for wrapper in _having(env, statistics):
        if hasattr(type(wrapper), UPDATES):
            setattr(wrapper, UPDATES, True)
        for running in _moments_of(wrapper).values():
            vars(running).pop("update", None)
        for method in _METHODS:
            vars(wrapper).pop(method, None)


def _having(env: Any, statistics: Statistics) -> Iterator[Any]:
    return (wrapper for name, wrapper in named_wrappers(env).items() if name in statistics)


def _learn_nothing(*_: object, **__: object) -> None:
    """Takes the place of a `RunningMeanStd`'s `update`."""


@dataclass
class Pinned:
    """A wrapper's method, after which its statistics are put back as they were."""

    wrapper: object
    method: str
    values: dict[str, object]

    def __call__(self, *arguments: object, **named: object) -> Any:
        """Call the method."""
        try:
            return getattr(type(self.wrapper), self.method)(self.wrapper, *arguments, **named)
        finally:
            vars(self.wrapper).update(copy.deepcopy(self.values))
