"""Find out which of a wrapper's attributes are statistics, by trying copies of it.

An attribute is a statistic if it outlasts a reset, and holding it still hardly changes what the
wrapper does. A running mean is one. A filter or a stack of frames that is never cleared is not.
"""

import contextlib
import copy
import dis
import inspect
import io
import logging
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from numbers import Number
from types import FunctionType

import numpy as np
from gymnasium import Env, Space
from gymnasium.spaces import Box

from ..state.code import nested_code
from ..state.kinds import attributes_of
from ..state.users_code import is_library
from ..trees import Tree
from .adapt import nested
from .api import Wrapper
from .detached import Detached
from .seeds import global_states, seed_globals, set_global_states
from .spaces import parts, parts_of

_EPISODE = 25  # steps
_SETTLING_EPISODES = 10
_HARMLESS = 0.4  # a change in what it does, as a share of how much that varies from step to step
_DEPTH = 6
_CALLED = ("reset", "step", "observation", "action")
_WRITING = frozenset({"open", "write", "write_text", "save", "savez", "savetxt", "dump"})

Episode = Sequence[tuple[Tree, Tree]]  # an observation, and the action that came before it


class CannotTry(Exception):
    """A wrapper needs its env, or has effects that no trial may have."""


class Trials:
    """Plays made-up episodes on copies of one wrapper. Any method may raise `CannotTry`."""

    def __init__(self, layer: Wrapper, made: Mapping[str, object]) -> None:
        """`made` are the attributes that it had before training."""
        self._layer = layer
        self._made = made

    def lasting(self, names: Collection[str]) -> set[str]:
        """Name those of the attributes that a reset does not put back."""
        with self._trying():
            trained = Detached(self._layer, lenient=True)
            [episode] = self._episodes(1)
            _play(trained, [episode])
            lasting = set()
            for name in names:
                pair = [copy.deepcopy(trained), self._as_made(trained, [name])]
                try:
                    after = [_after_reset(each, episode[0][0], name) for each in pair]
                except Exception:  # its first value does not go with the others', so it is used
                    lasting.add(name)
                    continue
                if not _is_close(*after):
                    lasting.add(name)
            return lasting

    def matter(self, names: Collection[str]) -> bool:
        """Say whether it would act otherwise with these attributes as they were made."""
        with self._trying():
            trained = Detached(self._layer, lenient=True)
            episodes = self._episodes(2)
            episodes[0] = [(self._small(seen), action) for seen, action in episodes[0]]
            fresh = self._as_made(trained, names)
            return not _is_close(_play(trained, episodes), _play(fresh, episodes))

    def steady(self, names: Collection[str]) -> set[str]:
        """Name those of the attributes that can be held still."""
        with self._trying():
            settled = self._as_made(Detached(self._layer, lenient=True), names)
            episodes = self._episodes(_SETTLING_EPISODES + 2)
            _play(settled, episodes[:-2])
            free = _play(copy.deepcopy(settled), episodes[-2:])

            def can_hold(held: Collection[str]) -> bool:
                change = _play(copy.deepcopy(settled), episodes[-2:], held) - free
                size = np.sqrt(np.mean(change**2, axis=0))
                return bool((size <= _HARMLESS * free.std(axis=0) + 1e-6).all())

            names = [name for name in names if not _counts_episodes(settled, episodes[0], name)]
            if can_hold(names):
                return set(names)
            alone = [name for name in names if can_hold([name])]
            return set(alone) if can_hold(alone) else set()

    def _small(self, observation: Tree) -> Tree:
        """Samples span a whole space, and would at once overwrite a running range."""
        space = self._layer.env.observation_space
        values = parts_of(space, observation)
        for path, part in parts(space):
            if isinstance(part, Box):
                values[path] = np.clip(values[path] / 1000, part.low, part.high).astype(part.dtype)
        return nested(space, iter(values.values()))

    def _as_made(self, trained: Detached, names: Collection[str]) -> Detached:
        result = copy.deepcopy(trained)
        for name in names:
            vars(result.layer).pop(name, None)
            if name in self._made:
                vars(result.layer)[name] = copy.deepcopy(self._made[name])
        return result

    def _episodes(self, count: int) -> list[Episode]:
        observations = copy.deepcopy(self._layer.env.observation_space)
        actions = copy.deepcopy(self._layer.action_space)
        observations.seed(0)
        actions.seed(0)
        return [
            [(observations.sample(), actions.sample()) for _ in range(_EPISODE)]
            for _ in range(count)
        ]

    @contextlib.contextmanager
    def _trying(self) -> Iterator[None]:
        if _reaches_out(type(self._layer)):
            raise CannotTry
        states = global_states()
        logged = logging.root.manager.disable
        logging.disable()
        try:
            with contextlib.redirect_stdout(io.StringIO()), np.errstate(all="ignore"):
                yield
        except Exception as error:  # it is the user's code, and may need its env or anything else
            raise CannotTry from error
        finally:
            logging.disable(logged)
            set_global_states(states)


def _play(trial: Detached, episodes: Sequence[Episode], held: Collection[str] = ()) -> np.ndarray:
    """Return a row for each step, of the observation and the action that the wrapper gave."""
    seed_globals(0)
    values = copy.deepcopy({name: vars(trial.layer)[name] for name in held})
    rows = []
    for (first, _), *rest in episodes:
        trial.begin(first)
        for observation, action in rest:
            vars(trial.layer).update(copy.deepcopy(values))
            trial.keep(action)
            seen = trial.observe(observation)
            rows.append(numbers_in([seen, trial.taken]))
        vars(trial.layer).update(copy.deepcopy(values))
    return np.array(rows)


def _after_reset(trial: Detached, observation: Tree, name: str) -> object:
    seed_globals(0)
    trial.begin(observation)
    return vars(trial.layer).get(name)


def _counts_episodes(settled: Detached, episode: Episode, name: str) -> bool:
    """Such a number may choose each episode's data, and must go on."""
    trial = copy.deepcopy(settled)
    before = _after_reset(trial, episode[0][0], name)
    trial.keep(episode[1][1])
    trial.observe(episode[1][0])
    stays = isinstance(before, int) and before == vars(trial.layer)[name]
    return stays and before != _after_reset(trial, episode[0][0], name)


def _is_close(one: object, other: object) -> bool:
    first = numbers_in(one)
    second = numbers_in(other)
    return first.shape == second.shape and np.allclose(first, second, 1e-6, 1e-8, equal_nan=True)


def numbers_in(value: Tree, depth: int = _DEPTH) -> np.ndarray:
    """Return all the numbers that a value holds, in one row."""
    if isinstance(value, Env | Space | type) or inspect.ismodule(value):
        return np.zeros(0)
    if hasattr(type(value), "detach"):
        value = value.detach().cpu().double().numpy()
    if isinstance(value, Number | np.ndarray) and np.asarray(value).dtype.kind in "biuf":
        return np.asarray(value, float).ravel()
    held: Iterable[object]
    if isinstance(value, Mapping):
        held = value.values()
    elif isinstance(value, list | tuple | deque):
        held = value
    else:
        held = attributes_of(value, "object").values()
    found = [numbers_in(part, depth - 1) for part in held if depth]
    return np.concatenate([np.zeros(0), *found])


def _reaches_out(wrapper: type) -> bool:
    """Say whether a wrapper's steps may write to a file or a global."""
    own = [base for base in wrapper.__mro__ if not is_library(base.__module__)]
    names = list(_CALLED)
    for name in names:
        for method in (vars(base).get(name) for base in own):
            if not inspect.isfunction(method):
                continue
            if _names_state(method, set()):
                return True
            names += [each for each in method.__code__.co_names if each not in names]
    return False


def _names_state(function: FunctionType, seen: set[object]) -> bool:
    seen.add(function)
    for code in nested_code(function.__code__):
        if _WRITING.intersection(code.co_names):
            return True
        for instruction in dis.get_instructions(code):
            if instruction.opname == "STORE_GLOBAL":
                return True
            loads = instruction.opname == "LOAD_GLOBAL"
            if loads and _is_state(function.__globals__.get(instruction.argval), seen):
                return True
    return False


def _is_state(value: object, seen: set[object]) -> bool:
    if value is None or isinstance(value, Number | str | tuple | np.ndarray | logging.Logger):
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
