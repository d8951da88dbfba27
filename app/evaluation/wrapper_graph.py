"""Turn observation and action wrappers into functions of tensors, for the exported graph."""

import contextlib
import copy
import sys
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ..envs.adapt import AdaptSpaces, nested
from ..envs.spaces import ARRAYS, Path, Space, parts, parts_of
from ..errors import describe
from ..state.users_code import is_installed, package_of
from .inside import Checked, cannot_go_in, is_close
from .traced import FUNCTIONS, Tape, Untraceable, lift

Tensors = dict[Path, Tensor]  # a batch of values, by the path of each part of their space
Function = Callable[[Tensors], Tensors]

_LARGEST_TABLE = 2**16
_NUMBER_TYPES = ("float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8")
_NUMPY_CODE = ("gymnasium.spaces.utils", "gymnasium.wrappers.", "berth.envs.adapt")


def as_tensors(wrapper: Checked, kind: str) -> Function:
    """Return what a wrapper does to an "observation" or an "action", or raise if it cannot be."""
    layer = copy.deepcopy(wrapper.detached).layer
    outer, inner = getattr(layer, f"{kind}_space"), getattr(layer.env, f"{kind}_space")
    source, target = (inner, outer) if kind == "observation" else (outer, inner)
    examples = wrapper.observations if kind == "observation" else wrapper.actions
    try:
        if not isinstance(layer, gym.ObservationWrapper | gym.ActionWrapper | AdaptSpaces):
            raise Untraceable("is neither an ObservationWrapper nor an ActionWrapper")
        if wrapper.keeps_state:
            raise Untraceable("keeps state from one step to the next")
        if not all(isinstance(part, ARRAYS) for _, part in (*parts(source), *parts(target))):
            raise Untraceable("has a space that is not made of arrays")
        if isinstance(source, spaces.Discrete) and source.n <= _LARGEST_TABLE:
            function = _table(getattr(layer, kind), source, target)
        else:
            function = _traced(layer, kind, source, target, examples[0][0])
        _check(function, source, target, examples)
    except Untraceable as reason:
        raise cannot_go_in(wrapper.name, str(reason)) from None
    except Exception as error:  # it is the user's code, and may raise anything
        raise cannot_go_in(wrapper.name, f"cannot be traced ({describe(error)})") from None
    return function


def _table(function: Callable[[Any], Any], source: spaces.Discrete, target: Space) -> Function:
    """Look up the result for each of a few choices, whatever code gives it."""
    results = [parts_of(target, function(source.start + index)) for index in range(source.n)]
    tables = {
        path: np.array([np.reshape(result[path], part.shape) for result in results], float)
        for path, part in parts(target)
    }

    def look_up(given: Tensors) -> Tensors:
        rows = given[()].long() - int(source.start)
        return {path: torch.tensor(table).index_select(0, rows) for path, table in tables.items()}

    return look_up


def _traced(layer: Any, kind: str, source: Space, target: Space, example: Any) -> Function:
    tape = Tape()
    inputs = [tape.input(np.asarray(part)) for part in parts_of(source, example).values()]
    given = nested(source, iter(inputs))
    with _numpy_replaced(type(layer)):
        if type(layer) is gym.wrappers.DtypeObservation:  # which calls a type, and not NumPy
            result = given.astype(layer.observation_space.dtype)
        else:
            result = getattr(layer, kind)(given)
    found = parts_of(target, result)
    outputs = [lift(found[path]).reshape(part.shape) for path, part in parts(target)]

    def run(tensors: Tensors) -> Tensors:
        results = tape.run([tensors[path] for path, _ in parts(source)], outputs)
        return dict(zip(found, results, strict=True))

    return run


def _check(function: Function, source: Space, target: Space, examples: list[Any]) -> None:
    given = [parts_of(source, each) for each, _ in examples]
    wanted = [parts_of(target, each) for _, each in examples]
    batch = {path: torch.tensor(np.array([each[path] for each in given])) for path in given[0]}
    for path, found in function(batch).items():
        if not is_close(found.numpy(), np.array([each[path] for each in wanted])):
            raise Untraceable("gives other values when it is traced")


class _Numpy:
    """Takes the place of the module, whose constructors would not take stand-ins for arrays."""

    def __getattr__(self, name: str) -> Any:
        if name in _NUMBER_TYPES:
            kind = getattr(np, name)
            return type(name, (kind,), {"__new__": lambda _, given: lift(given).astype(kind)})
        return FUNCTIONS.get(name) or getattr(np, name)


@contextlib.contextmanager
def _numpy_replaced(wrapper: type) -> Iterator[None]:
    """Replace `np` in the user's modules, the wrapper's and those of Gymnasium's that it calls."""
    homes = {base.__module__ for base in wrapper.__mro__}
    places = []
    for name, module in list(sys.modules.items()):
        package = package_of(name)
        is_users = package not in ("app", "berth") and not is_installed(package)
        if is_users or name in homes or name.startswith(_NUMPY_CODE):
            names = getattr(module, "__dict__", {})
            places += [(names, alias) for alias in ("np", "numpy") if names.get(alias) is np]
    try:
        for names, alias in places:
            names[alias] = _Numpy()
        yield
    finally:
        for names, alias in places:
            names[alias] = np
