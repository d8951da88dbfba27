"""Name classes and functions, find them again, and tell the user's code from libraries'."""

import dis
import functools
import importlib
import inspect
import itertools
import sys
import sysconfig
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from operator import attrgetter
from pathlib import PurePath
from types import CodeType, ModuleType
from typing import Any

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


def package_of(module: object) -> str:
    """Return the top-level package of a module's name."""
    return str(module).partition(".")[0]


def is_library(module: object) -> bool:
    """Say whether a module is Python's own, or of a library whose behaviour Berth knows."""
    package = package_of(module)
    known = package in (*TRANSPARENT, *_STATELESS, *OUTPUTS)
    return known or (package in sys.stdlib_module_names and is_installed(package))


@functools.cache
def is_installed(package: str) -> bool:
    """Say whether an imported package comes with Python or from an installer."""
    module = sys.modules.get(package)
    places = getattr(module, "__path__", None) or [getattr(module, "__file__", None)]
    if (place := next(iter(places))) is None:
        return package != "__main__"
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


def name_of(thing: Any) -> str | None:
    """Return the name by which `find` gives this module, class or function, if it has one."""
    if isinstance(thing, ModuleType):
        return f"{thing.__name__}:"
    name = getattr(thing, "__qualname__", None) or getattr(thing, "__name__", None)
    if not isinstance(name, str):
        return None
    # The functions of extension modules often misname their module, or name none.
    homes = (getattr(thing, "__module__", None), "numpy", "torch", "types")
    for home in homes:
        for path in dict.fromkeys([name, name.rpartition(".")[2]]):
            try:
                if isinstance(home, str) and attrgetter(path)(sys.modules[home]) is thing:
                    return f"{home}:{path}"
            except (AttributeError, KeyError):
                continue
    return None


def find(name: str) -> Any:
    """Import and return what `name_of` named."""
    module_name, _, path = name.partition(":")
    module = importlib.import_module(module_name)
    return attrgetter(path)(module) if path else module


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield a code object, and those of the functions that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


@functools.cache
def signature(code: CodeType) -> int:
    """Return a checksum of what a function's code does, wherever in its file it stands."""
    constants = [_plain_constant(constant) for constant in code.co_consts]
    parts = code.co_name, code.co_code, code.co_names, code.co_freevars, constants
    return zlib.crc32(repr(parts).encode(errors="replace"))


def find_code(module: ModuleType, wanted: int) -> CodeType:
    """Find the code of a lambda or an inner function in its module, by its `signature`."""
    whole = compile(inspect.getsource(module), str(module.__file__), "exec", dont_inherit=True)
    found = {signature(code): code for code in nested_code(whole)}
    return found[wanted]


def _plain_constant(constant: object) -> object:
    if isinstance(constant, CodeType):
        return signature(constant)
    return sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant


@dataclass(frozen=True)
class Names:
    """The names in a function's code."""

    globals: tuple[str, ...]
    imports: tuple[str, ...]  # of the modules that it imports itself
    attributes: tuple[str, ...]
    chains: tuple[tuple[str, str], ...]  # each global, with an attribute that is read from it


@functools.cache
def names_in(code: CodeType) -> Names:
    """List what a function, or one that it defines, can reach by name."""
    steps = [step for each in nested_code(code) for step in dis.get_instructions(each)]

    def named(*endings: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(s.argval for s in steps if s.opname.endswith(endings)))

    chains = [
        (first.argval, second.argval)
        for first, second in itertools.pairwise(steps)
        if first.opname == "LOAD_GLOBAL" and second.opname in ("LOAD_ATTR", "LOAD_METHOD")
    ]
    attributes = named("LOAD_ATTR", "STORE_ATTR", "LOAD_METHOD", "IMPORT_FROM")
    return Names(named("_GLOBAL"), named("IMPORT_NAME"), attributes, tuple(chains))
