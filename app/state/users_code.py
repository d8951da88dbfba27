"""Tell whose code something is: a known library's, another installed package's, or the user's."""

import abc
import functools
import gc
import importlib.util
import io
import logging
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import PurePath
from types import BuiltinFunctionType, FrameType, FunctionType, MethodType, ModuleType

# Their objects keep all their state in Python attributes, arrays and tensors.
TRANSPARENT = ("berth", "gymnasium", "networkx", "sb3_contrib", "stable_baselines3", "torch")
# Their functions keep no state between calls.
_STATELESS = (
    *("PIL", "cv2", "einops", "hydra", "imageio", "jax", "numba", "numpy", "omegaconf"),
    *("pandas", "psutil", "scipy", "shapely", "skimage", "sklearn", "typing_extensions", "yaml"),
)
# Training writes to their objects, and reads nothing back.
OUTPUTS = (
    *("_csv", "csv", "logging", "matplotlib", "pygame", "rich", "tqdm"),
    *("mlflow", "tensorboard", "tensorboardX", "wandb"),
)
# The parts of Python's own library that talk to other programs.
CONNECTIONS = (
    *("_ctypes", "_socket", "asyncio", "ctypes", "http", "mmap", "multiprocessing"),
    *("shelve", "socket", "sqlite3", "subprocess", "urllib", "xmlrpc"),
)
# The engines beneath Gymnasium's standard envs.
_ENGINES = ("Box2D", "ale_py", "glfw", "mujoco")
_BINDINGS = ("_cython", "pybind11_builtins")
SB3 = ("sb3_contrib", "stable_baselines3")
_OFTEN_PATCHED = ("gymnasium", *SB3)  # libraries add to torch's too
_HOLD_NO_CODE = (
    *(bool, bytes, float, int, str, type(None)),
    *(FrameType, ModuleType, io.IOBase, logging.Logger),
)


def package_of(module: object) -> str:
    """Return the top-level package of a module's name."""
    return str(module).partition(".")[0]


def is_library(module: object) -> bool:
    """Say whether a module is Python's own, or of a library whose behaviour Berth knows."""
    package = package_of(module)
    known = package in (*TRANSPARENT, *_STATELESS, *OUTPUTS)
    return known or (package in sys.stdlib_module_names and is_installed(package))


def is_transparent(thing: object) -> bool:
    """Say whether an object's class is of one of the `TRANSPARENT` libraries."""
    return package_of(type(thing).__module__) in TRANSPARENT


@functools.cache
def is_installed(package: str) -> bool:
    """Say whether a package comes with Python or from an installer. It imports nothing."""
    module = sys.modules.get(package)
    places = getattr(module, "__path__", None) or [getattr(module, "__file__", None)]
    if module is None and package.isidentifier():
        places = [getattr(importlib.util.find_spec(package), "origin", None)]
    if (place := next(iter(places))) is None:
        return package != "__main__"
    if place in ("built-in", "frozen"):
        return True
    path = PurePath(place)
    from_installer = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return from_installer or path.is_relative_to(sysconfig.get_path("stdlib"))


@dataclass(frozen=True)
class Ownership:
    """Which code is the user's: their project's, and that of the installed `packages`."""

    packages: Collection[str] = ()

    def owns(self, module: object) -> bool:
        """Say whether a module, by its name, is the user's Python code."""
        if is_library(module):
            return False
        file = str(getattr(sys.modules.get(str(module)), "__file__", None) or "")
        if file.endswith((".so", ".pyd")):
            return False
        return package_of(module) in self.packages or not is_installed(package_of(module))

    def is_outside(self, module: object) -> bool:
        """Say whether a module may keep state where no checkpoint can see it."""
        if is_library(module):
            # A library that ctypes has loaded is an object, and is found as one.
            return package_of(module) in CONNECTIONS and "ctypes" not in str(module)
        return not self.owns(module)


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


def find_users_code(roots: Iterable[object], skipping: Iterable[object] = ()) -> object | None:
    """Return a function or a class of the user's that these objects can reach, or None.

    That includes a function that has been patched into one of their classes.
    Berth's own objects are not looked into, nor those that it is `skipping`.
    """
    waiting = list(roots)
    seen = {id(each): each for each in skipping}  # it keeps them alive, so no id is used again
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


def users_methods(kind: type) -> Iterator[FunctionType]:
    """Yield the Python functions of a class and its bases, less those of known libraries."""
    for base in kind.__mro__:
        if not is_known(home_of(base)):
            yield from methods_of(base)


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
