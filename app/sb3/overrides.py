"""Tell which methods a subclass has overridden, and override an object's for a while."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

from ..jit.purity import pure

F = TypeVar("F", bound=Callable[..., object])

_DEFAULTS: set[object] = set()


def adds_nothing(method: F) -> F:
    """Mark such a method's default, so that a model which keeps it pays nothing for it."""
    _DEFAULTS.add(method)
    return pure(method)


def is_overridden(owner: object, name: str) -> bool:
    """Say whether a model, or a class, has a method of its own by this name."""
    method = getattr(owner, name, None)
    return method is not None and getattr(method, "__func__", method) not in _DEFAULTS


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Give an object another method, or any attribute, within the block."""
    attributes = vars(owner)
    own = attributes.get(name)
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update({name: own} if own else {})
