"""A copy of one wrapper that is cut off from its env, and is handed its observations instead."""

import copy
from collections.abc import Callable
from numbers import Number
from typing import NoReturn

import numpy as np
from gymnasium.utils.seeding import np_random

from ..state.wrappers import layers_of
from ..trees import Tree
from .api import Env, ResetResult, StepResult, Wrapper


class NeedsEnv(Exception):
    """A detached wrapper needs more than observations. The message completes "It ..."."""


class _Unknown:
    """Stands for a reward or an info, which a wrapper may pass on but not read."""

    def _read(self, *_: object) -> NoReturn:
        raise NeedsEnv("reads rewards or infos")

    __bool__ = __float__ = __eq__ = __ne__ = __lt__ = __gt__ = __le__ = __ge__ = _read
    __add__ = __radd__ = __sub__ = __mul__ = __rmul__ = __truediv__ = __array__ = _read
    __getitem__ = __contains__ = get = keys = _read

    def __setitem__(self, key: object, value: object) -> None:
        """A wrapper may add to an info."""


class _Source(Env):
    """Takes the place of everything beneath a wrapper."""

    def __init__(self, inner: Env, lenient: bool) -> None:
        self.observation_space = copy.deepcopy(inner.observation_space)
        self.action_space = copy.deepcopy(inner.action_space)
        self.given: Tree = None  # the observation to return
        self.taken: list[Tree] = []  # the actions that it has been given
        self._lenient = lenient
        # Unlike a method, a function is not copied with it.
        self._read: Callable[[str], object] = lambda name: inner.get_wrapper_attr(name)
        self._np_random = np_random(0)[0]

    def reset(self, **_: object) -> ResetResult:
        return self.given, self._unless_strict({})

    def step(self, action: Tree) -> StepResult:
        self.taken.append(action)
        return self.given, self._unless_strict(1.0), False, False, self._unless_strict({})

    def render(self) -> NoReturn:
        raise NeedsEnv("renders the env")

    @property  # type: ignore[misc]
    def np_random(self) -> np.random.Generator:
        if not self._lenient:
            raise NeedsEnv("draws random numbers")
        assert self._np_random is not None
        return self._np_random

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):  # asked for while it is copied
            raise AttributeError(name)
        if self._lenient and isinstance(value := self._read(name), Number | str | np.ndarray):
            return copy.copy(value)
        raise NeedsEnv(f"reads {name} from the env")

    def _unless_strict(self, blank: Tree) -> Tree:
        return blank if self._lenient else _Unknown()


class Detached:
    """A wrapper's own code and state, over no env. Copy it for each further env."""

    def __init__(self, layer: Wrapper, *, lenient: bool = False) -> None:
        """A `lenient` one gets made-up rewards, random numbers, and copies of the env's numbers."""
        self.name = type(layer).__name__
        self._source = _Source(layer.env, lenient)
        beneath = {id(inner): self._source for inner in layers_of(layer.env)}
        self.layer = copy.deepcopy(layer, beneath)
        self._action: Tree = None
        self._last: Tree = None

    @property
    def taken(self) -> Tree:
        """The action that the wrapper gave the env in its last step."""
        return self._source.taken[0]

    def begin(self, observation: Tree) -> Tree:
        """Return what the wrapper makes of an episode's first observation."""
        self._give(observation)
        seen = self.layer.reset()[0]
        if self._source.taken:
            raise NeedsEnv("steps the env when it resets it")
        return seen

    def act(self, action: Tree) -> Tree:
        """Return what the wrapper gives the env for an action. It does not move on."""
        self._action = copy.deepcopy(action)
        spaces = self._source.observation_space, self._source.action_space
        trial = copy.deepcopy(self, {id(space): space for space in spaces})
        trial.observe(self._last)
        return trial.taken

    def keep(self, action: Tree) -> None:
        """Do as `act` does, for a wrapper that is known to pass actions on."""
        self._action = copy.deepcopy(action)

    def observe(self, observation: Tree) -> Tree:
        """Return what the wrapper makes of the observation that followed the last action."""
        self._give(observation)
        seen = self.layer.step(self._action)[0]
        if len(self._source.taken) != 1:
            raise NeedsEnv("does not take exactly one step of the env for each action")
        return seen

    def _give(self, observation: Tree) -> None:
        self._last = copy.deepcopy(observation)
        self._source.given = copy.deepcopy(observation)
        self._source.taken = []
