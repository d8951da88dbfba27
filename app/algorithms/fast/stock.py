"""Tell the objects that are as SB3 and torch made them from those that a user has changed."""

import inspect
from collections.abc import Iterable
from typing import Any, get_origin

from torch import nn

from app.devices.engine import ACTIVATIONS

# Modules with no state, modes or randomness: their parameters and attributes say all that they do.
_LAYERS = ("Conv2d", "Flatten", "Linear", "ModuleDict", "Sequential", *ACTIVATIONS.split())
_KNOWN = {getattr(nn, name) for name in _LAYERS}
_LIBRARIES = ("stable_baselines3", "torch")


def is_known_module(module: nn.Module) -> bool:
    return type(module) in _KNOWN or type(module).__module__.startswith("stable_baselines3.")


def describe_part(part: object) -> str:
    return f"the model's {type(part).__name__}"


def own_methods(part: object) -> list[str]:
    """The methods of its class that the object has replaced for itself."""
    return [name for name, own in vars(part).items() if callable(own) and hasattr(type(part), name)]


def replaced_methods(part: Any, among: Iterable[str] | None = None) -> list[str]:
    """The methods of SB3's or torch's that were replaced, on an object or in its classes."""
    kind = part if isinstance(part, type) else type(part)
    found = [] if kind is part else [f"{kind.__name__}.{name}" for name in own_methods(part)]
    for base in kind.__mro__:
        if base is not nn.Module and base.__module__.partition(".")[0] in _LIBRARIES:
            found += [
                f"{base.__name__}.{name}"
                for name, value in vars(base).items()
                if callable(value) and (among is None or name in among) and _is_foreign(value)
            ]
    return found


def _is_foreign(method: Any) -> bool:
    if isinstance(method, type) or get_origin(method):  # an inner class, or a type's alias
        return False
    function = getattr(method, "__func__", method)
    # Not `__module__`, which `functools.wraps` would have copied from the original.
    home = function.__globals__.get("__name__", "") if inspect.isfunction(function) else ""
    return home.partition(".")[0] not in (*_LIBRARIES, "contextlib", "typing_extensions")
