"""The statistics that wrappers learn from observations: read them, and load them into others.

The public functions take an env, so that a pool can apply them wherever that is.
"""

import contextlib
import copy
import inspect
import weakref
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd

from ..errors import RequestError
from ..runs.checkpoints import State
from ..state.code import TRANSPARENT, package_of
from ..state.keeper import copy_value, value_of
from ..state.rebuild import is_same
from .adapt import AdaptBatch, AdaptSpaces
from .effects import Effect, effect_of
from .learning import Memory, memory_of, numbers_in
from .spaces import parts
from .state import not_state, wrappers_in

# By wrapper: `attributes` (as `copy_value` has them), `moments` (by path), and `frozen`, which is
# false where Berth cannot tell the statistics from the wrapper's other state.
Statistics = dict[str, State]

MOMENTS = ("mean", "var", "count")
UPDATES = "update_running_mean"  # Gymnasium's switch
_METHODS = ("reset", "step", "step_wait")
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
    made: dict[str, State]  # a wrapper's attributes before training
    memory: Memory | None = None  # once it has been tried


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
        watched = effect.observations and _may_learn(wrapper)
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
    return not is_stock or hasattr(type(wrapper), UPDATES)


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
    if wrapper not in _watches:
        _watches[wrapper] = _Watch(copied_attributes(wrapper))
    watch = _watches[wrapper]
    now = copied_attributes(wrapper)
    changed = [name for name in now if not same_copy(now[name], watch.made.get(name))]
    running = {path[0] for path in _moments_of(wrapper)}.intersection(changed)
    others = [name for name in changed if name not in running]
    frozen = True
    if not isinstance(wrapper, gym.Wrapper):
        others = _common_to_batch(wrapper, others)
    elif others:
        if watch.memory is None:
            made = {name: value_of(each) for name, each in watch.made.items()}
            watch.memory = memory_of(wrapper, made, [name for name in now if name not in made])
        others = [name for name in others if name not in watch.memory.short]
        if not watch.memory.learns:
            others = _possibly_statistics(wrapper, others)
            frozen = not others
    attributes = {name: now[name] for name in (*sorted(running), *others)}
    if not attributes:
        return None
    return {"attributes": attributes, "moments": {}, "frozen": frozen}


def _common_to_batch(wrapper: Any, names: Sequence[str]) -> list[str]:
    """A batch has its episodes' state in a row for each env, so any other array is a statistic."""
    inner = getattr(wrapper, "env", None) or wrapper.venv
    space = getattr(inner, "single_observation_space", inner.observation_space)
    shapes = {part.shape for _, part in parts(space)}
    values = {name: vars(wrapper)[name] for name in names}
    arrays = [name for name, value in values.items() if getattr(value, "shape", None) in shapes]
    counters = [name for name, value in values.items() if isinstance(value, int | float)]
    return [*arrays, *counters] if arrays else []


def _possibly_statistics(wrapper: object, names: Sequence[str]) -> list[str]:
    """Leave out logs, and leave all out if the rest are only counters."""
    values = {name: vars(wrapper)[name] for name in names}
    kept = [name for name, value in values.items() if not isinstance(value, list | deque)]
    return kept if any((numbers_in(values[name]) % 1).any() for name in kept) else []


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
        name: {"attributes": fresh, "moments": {"obs_rms": pooled(each)}, "frozen": True}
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
            _freeze(wrapper, values, pins=saved["frozen"])


def _freeze(wrapper: Any, values: Mapping[str, object], pins: bool) -> None:
    others = dict(values)
    if hasattr(type(wrapper), UPDATES):
        setattr(wrapper, UPDATES, False)
    for path, running in _moments_of(wrapper).items():
        if path[0] in values:
            running.update = _learn_nothing
            others.pop(path[0], None)
    if pins and others:
        for method in filter(lambda name: hasattr(wrapper, name), _METHODS):
            setattr(wrapper, method, Pinned(wrapper, method, copy.deepcopy(others)))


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
