"""Name classes and functions, find them again, and list what their code names."""

import dis
import functools
import importlib
import inspect
import itertools
import sys
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter
from types import CodeType, ModuleType
from typing import Any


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
    stored: tuple[str, ...]  # those of the attributes that it assigns
    read: tuple[str, ...]  # and those that it reads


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
    uses = named("STORE_ATTR"), named("LOAD_ATTR", "LOAD_METHOD")
    return Names(named("_GLOBAL"), named("IMPORT_NAME"), attributes, tuple(chains), *uses)
