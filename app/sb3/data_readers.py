"""Recognise a callback that can get at a step's data, and not at the model.

Such a one, as most that log, needs no guard at each step and no gradients or distributions shown.
It is known by all the code and objects that it can ever reach, so the test is a strict one.
"""

import dis
import gc
import inspect
import io
import itertools
import logging
import sys
import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from types import CodeType, FunctionType, ModuleType

import numpy as np
from stable_baselines3.common import callbacks as sb3

from ..state.code import nested_code
from ..state.users_code import OUTPUTS, find_users_code, home_of, is_known, package_of

# The locals that hold a step's data.
TENSORS = frozenset(("values", "log_probs", "obs_tensor"))
_DATA = TENSORS | {
    *("actions", "action_masks", "buffer_actions", "clipped_actions", "n_steps"),
    *("new_obs", "rewards", "dones", "infos", "total_timesteps"),
}
# Libraries that have no way to the model, unless they are given it.
HARMLESS = (
    *("_collections", "_io", "_json", "_statistics", "builtins", "collections", "datetime"),
    *("genericpath", "json", "math", "numpy", "os", "pathlib", "posix", "posixpath", "statistics"),
    *("_heapq", "_random", "copy", "enum", "heapq", "itertools", "random", "typing"),
    *("time", *OUTPUTS),
)
# The attributes that a callback is given, and that lead beyond it.
OF_CALLBACKS = ("model", "locals", "globals", "parent", "evaluation_env")
_GIVEN_THE_MODEL = (
    *("init_callback", "on_training_start", "update_child_locals", "update_locals"),
    *("__getattribute__", "__setattr__"),
)
WAYS_OUT = {
    *(*OF_CALLBACKS, "training_env", "sys", "builtins"),
    *("breakpoint", "delattr", "eval", "exec", "getattr", "setattr", "type", "vars", "__import__"),
}
_HOLD_NOTHING = (
    *(bool, bytes, float, int, str, type(None), np.generic, io.IOBase, logging.Logger),
    *(type(threading.Lock()), type(threading.RLock())),  # as NumPy's generators have
)
_NAMING = ("_ATTR", "_METHOD", "_GLOBAL", "_NAME")
_COPYING = ("COPY", "DUP_TOP")  # as in `self.total += 1`
_MOST_OBJECTS = 100_000


class MayReachModel(Exception):
    """A `Walk` has met what it cannot show to be harmless."""


def locals_read_by(callback: sb3.BaseCallback) -> frozenset[str] | None:
    """Name the locals that a callback reads, or return None if it may do more."""
    walk = Walk(HARMLESS, WAYS_OUT)
    try:
        if type(callback) is sb3.ConvertCallback and isinstance(callback.callback, FunctionType):
            walk.add_function(callback.callback, takes_locals=True)
        else:
            walk.add_callback(callback)
        walk.finish()
    except MayReachModel:
        return None
    return frozenset(walk.keys)


class Walk:
    """Follows all the code and objects that some of the user's lead to."""

    def __init__(self, harmless: Collection[str], ways_out: Collection[str]) -> None:
        """`harmless` are packages or modules, and `ways_out` the names that no code may use."""
        self.keys: set[str] = set()
        self._harmless = harmless
        self._ways_out = ways_out
        self._waiting: list[object] = []
        self._seen: dict[int, object] = {}

    def add_objects(self, things: Iterable[object]) -> None:
        """Follow these."""
        self._waiting += things

    def add_callback(self, callback: sb3.BaseCallback) -> None:
        """Follow a callback, but for what SB3 gives it."""
        kind = type(callback)
        own = kind.__mro__[: kind.__mro__.index(sb3.BaseCallback)]
        if not own or any(is_known(home_of(base)) for base in own):
            raise MayReachModel
        if any(name in vars(each) for each in (callback, *own) for name in _GIVEN_THE_MODEL):
            raise MayReachModel
        self._seen |= {id(each): each for each in (callback, *sb3.BaseCallback.__mro__)}
        self._waiting += kind.__mro__
        if find_users_code([sb3.BaseCallback]):  # it is patched
            raise MayReachModel
        self._waiting += [v for name, v in vars(callback).items() if name not in OF_CALLBACKS]

    def add_function(self, function: FunctionType, *, takes_locals: bool = False) -> None:
        """Read a function's code, and follow what it names and holds."""
        code = function.__code__
        starred = bool(code.co_flags & inspect.CO_VARARGS)
        arguments = code.co_varnames[: code.co_argcount + starred] if takes_locals else ()
        if not set(arguments).isdisjoint(code.co_cellvars):
            raise MayReachModel
        for each in nested_code(code):
            for name in self._globals_of(each, arguments if each is code else ()):
                self._waiting.append(function.__globals__.get(name))
        self._waiting += [function.__closure__, function.__defaults__, function.__kwdefaults__]
        self._waiting.append(vars(function))

    def finish(self) -> None:
        """Go to the end, or raise `MayReachModel`."""
        while self._waiting:
            thing = self._waiting.pop()
            if isinstance(thing, _HOLD_NOTHING) and is_known(type(thing).__module__):
                continue
            if id(thing) in self._seen:
                continue
            self._seen[id(thing)] = thing
            home = thing.__name__ if isinstance(thing, ModuleType) else home_of(thing)
            if len(self._seen) > _MOST_OBJECTS:
                raise MayReachModel
            if is_known(home) or isinstance(thing, ModuleType):
                self._add_librarys(thing, home)
            elif isinstance(thing, FunctionType):
                self.add_function(thing)
            elif isinstance(thing, type):
                self._waiting += [*thing.__bases__, *_members(thing)]
                if not is_known(home_of(type(thing))):
                    self._waiting.append(type(thing))
            else:
                self._waiting += gc.get_referents(thing)

    def _add_librarys(self, thing: object, home: str) -> None:
        is_harmless = package_of(home) in self._harmless or home in self._harmless
        if not is_harmless or thing is sys.modules["builtins"]:
            raise MayReachModel
        if callable(thing) and getattr(thing, "__name__", None) in self._ways_out:
            raise MayReachModel
        if isinstance(thing, type):
            if find_users_code([thing]):  # it is patched
                raise MayReachModel
        elif isinstance(thing, FunctionType):
            self._waiting.append(thing.__closure__)
        elif isinstance(thing, np.ndarray) and thing.dtype.hasobject:
            self._waiting.append(thing.tolist())
        elif not isinstance(thing, ModuleType):
            self._waiting += gc.get_referents(thing)

    def _globals_of(self, code: CodeType, arguments: Sequence[str]) -> Iterator[str]:
        """`arguments` hold the locals, and then what else SB3 passes to a function."""
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        pairs = itertools.pairwise(each for each in steps if each.opname not in _COPYING)
        of_self = {second.argval for first, second in pairs if _loads_self(first)}
        for index, step in enumerate(steps):
            named = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            if "LOAD_FAST" in step.opname and not set(arguments).isdisjoint(named):
                if step.argval != arguments[0]:
                    raise MayReachModel
                self.keys.add(_key_read(steps[index + 1 :]))
            elif step.opname == "LOAD_ATTR" and step.argval == "locals":
                self.keys.add(_key_read(steps[index + 1 :]))
            elif step.opname.endswith(_NAMING):
                _check_name(step, step.argval in of_self, self._ways_out)
                if step.opname == "LOAD_GLOBAL":
                    yield step.argval


def _members(kind: type) -> list[object]:
    return [value for name, value in vars(kind).items() if not name.startswith("_abc_")]


def _loads_self(step: dis.Instruction) -> bool:
    name = step.argval[-1] if isinstance(step.argval, tuple) and step.argval else step.argval
    return ("LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF") and name == "self"


def _check_name(step: dis.Instruction, is_on_self: bool, ways_out: Collection[str]) -> None:
    name = step.argval
    is_special = name.startswith("__") and name not in ("__init__", "__name__")
    is_patch = step.opname in ("STORE_ATTR", "DELETE_ATTR") and not is_on_self
    if name in ways_out or is_special or is_patch or step.opname == "IMPORT_NAME":
        raise MayReachModel


def _key_read(following: Sequence[dis.Instruction]) -> str:
    """Accept `locals["key"]` and `locals.get("key")`, given the steps that follow `locals`."""
    names = [step.opname for step in following[:3]]
    key = None
    if names[:2] == ["LOAD_CONST", "BINARY_SUBSCR"]:
        key = following[0].argval
    elif names[1:2] == ["LOAD_CONST"] and following[0].argval == "get":
        key = following[1].argval
    if not isinstance(key, str) or key not in _DATA:
        raise MayReachModel
    return key
