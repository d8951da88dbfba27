"""Checksums of the Python state of users' objects, which a checkpoint cannot hold.

A resume compares them with those of the objects that it has rebuilt. What differs has been lost.
"""

import logging
import random
import sys
import types
import zlib
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

_LIBRARIES = (
    *("abc", "builtins", "types", "typing"),
    *("berth", "gymnasium", "sb3_contrib", "stable_baselines3", "torch"),
)
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, logging.Logger)
_CACHES = ("low_repr", "high_repr")  # a Box fills them in when it is printed
# So that an env which holds a data set is quick too: how much of one attribute is looked at.
_MOST_VALUES = 20_000
_MOST_NUMBERS = 2**18
_DEPTH = 6


def is_users(thing: object) -> bool:
    """Return whether the object's class is the user's, and not Berth's or a known library's."""
    return _is_users_class(type(thing))


def fingerprint(
    thing: object, skip: Collection[str] = (), held: Collection[int] = ()
) -> dict[str, int]:
    """Return a checksum for each attribute of `thing`, and of its user's classes and modules.

    The names in `skip` are left out, as are objects with ids in `held`, which are saved elsewhere.
    """
    owner = type(thing).__name__
    values = {f"{owner}.{name}": value for name, value in vars(thing).items() if name not in skip}
    for kind in filter(_is_users_class, type(thing).__mro__):
        scopes: list[Any] = [kind, sys.modules.get(kind.__module__)]
        for scope in filter(None, scopes):
            shared = {name: v for name, v in vars(scope).items() if not name.startswith("__")}
            values = {f"{scope.__name__}.{name}": v for name, v in shared.items()} | values
    found = {}
    for name, value in values.items():
        checksum, pieces = 0, _pieces(value, {id(thing), *held}, _DEPTH)
        for _, piece in zip(range(_MOST_VALUES), pieces, strict=False):
            checksum = zlib.crc32(piece, checksum)
        if checksum:
            found[name] = checksum
    return found


def differing(saved: Mapping[str, int], now: Mapping[str, int]) -> list[str]:
    """Name the attributes whose checksums differ between two fingerprints."""
    return [name for name in {**saved, **now} if saved.get(name) != now.get(name)]


def _is_users_class(kind: type) -> bool:
    return kind.__module__.partition(".")[0] not in _LIBRARIES


def _pieces(value: object, seen: set[int], depth: int) -> Iterator[bytes]:
    """Yield the bytes of all the plain data in a value. What native code holds cannot be seen."""
    if isinstance(value, str | bytes | int | float | complex | np.generic | None):
        plain = value.item() if isinstance(value, np.generic) else value
        yield repr(plain).encode(errors="replace")
        return
    if isinstance(value, _CODE) or id(value) in seen or not depth:
        return
    seen = seen | {id(value)}
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield value.flat[:: value.size // _MOST_NUMBERS + 1].tobytes()
        return
    for part in _parts(value):
        yield from _pieces(part, seen, depth - 1)


def _parts(value: Any) -> Any:
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Generator):
        value = value.get_state()
    if torch and isinstance(value, torch.Tensor):
        plain = value.layout == torch.strided and not (value.is_meta or value.is_complex())
        numbers = value.detach().flatten()[:: value.numel() // _MOST_NUMBERS + 1] if plain else None
        return [] if numbers is None else [numbers.cpu().double().numpy()]
    if isinstance(value, np.random.Generator):
        return [value.bit_generator.state]
    if isinstance(value, np.random.RandomState):
        return value.get_state()
    if isinstance(value, random.Random):
        return [] if isinstance(value, random.SystemRandom) else value.getstate()
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, set | frozenset):
        return [len(value)]  # their order differs from process to process
    if isinstance(value, list | tuple | deque):
        return list(value)
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return []
    return [part for name, part in attributes.items() if name not in _CACHES]
