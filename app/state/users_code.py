"""Tell whether any code that an object can run is the user's: that is, of no known library."""

import abc
import functools
import gc
import io
import logging
from collections.abc import Iterable, Iterator
from types import BuiltinFunctionType, FrameType, FunctionType, MethodType, ModuleType

from .code import is_library, package_of

# The engines beneath Gymnasium's standard envs.
_ENGINES = ("Box2D", "ale_py", "glfw", "mujoco")
_BINDINGS = ("_cython", "pybind11_builtins")
SB3 = ("sb3_contrib", "stable_baselines3")
_OFTEN_PATCHED = ("gymnasium", *SB3)  # libraries add to torch's too
_HOLD_NO_CODE = (
    *(bool, bytes, float, int, str, type(None)),
    *(FrameType, ModuleType, io.IOBase, logging.Logger),
)


def home_of(code: object) -> str:
    """Name the module that defines a function, a method or a class, or else an object's class."""
    if isinstance(code, MethodType | classmethod | staticmethod):
        return home_of(code.__func__)
    if isinstance(code, FunctionType):
        # Not its `__module__`, which `functools.wraps` copies from the function that it replaces.
        return home_of_globals(code.__globals__)
    if isinstance(code, BuiltinFunctionType) and code.__module__:
        return code.__module__
    kind = code if isinstance(code, type) else type(code)
    # A class that a call of `type` has made names the module of its metaclass.
    is_made = kind.__module__ == "abc" and not hasattr(abc, kind.__name__)
    return "__main__" if is_made else kind.__module__


def home_of_globals(namespace: dict[str, object]) -> str:
    """Name the module whose globals these are."""
    name = str(namespace.get("__name__"))
    return "collections" if name.startswith("namedtuple_") else name


@functools.cache
def is_known(module: str) -> bool:
    """Say whether a module is of a library whose behaviour Berth knows."""
    return is_library(module) or package_of(module) in _ENGINES or module.startswith(_BINDINGS)


def find_users_code(roots: Iterable[object]) -> object | None:
    """Return a function or a class of the user's that these objects can reach, or None.

    That includes a function that has been patched into one of their classes.
    Berth's own objects are not looked into.
    """
    waiting = list(roots)
    seen = {}  # by id; it keeps them alive, so that no id is used again
    while waiting:
        thing = waiting.pop()
        if isinstance(thing, _HOLD_NO_CODE) or id(thing) in seen:
            continue
        seen[id(thing)] = thing
        if not is_known(home_of(thing)):
            return thing if isinstance(thing, type | FunctionType | MethodType) else type(thing)
        waiting.extend(_held_by(thing))
    return None


def own_methods(part: object) -> list[str]:
    """Name the methods of its class that are overridden on the object itself."""
    return [name for name, own in vars(part).items() if callable(own) and hasattr(type(part), name)]


def methods_of(kind: type) -> Iterator[FunctionType]:
    """Yield the Python functions that a class itself defines."""
    for member in vars(kind).values():
        function = member.fget if isinstance(member, property) else member
        function = getattr(function, "__func__", function)
        if isinstance(function, FunctionType):
            yield function


def _held_by(thing: object) -> Iterator[object]:
    if isinstance(thing, type):
        yield from thing.__bases__
        if package_of(thing.__module__) in _OFTEN_PATCHED:
            yield from methods_of(thing)
    elif isinstance(thing, FunctionType):
        for cell in thing.__closure__ or ():
            yield from filter(callable, gc.get_referents(cell))
    elif package_of(type(thing).__module__) != "berth":
        yield type(thing)
        yield from gc.get_referents(thing)
