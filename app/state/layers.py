"""Walk from an env's outermost wrapper to the env itself."""

from typing import Any


def layers_of(env: Any, inner: str = "env") -> list[Any]:
    """List an env's wrappers from the outside in, and then the bare env."""
    layers = [env]
    while any(base.__name__.endswith("Wrapper") for base in type(layers[-1]).__mro__):
        if inner not in vars(layers[-1]):
            break
        layers.append(getattr(layers[-1], inner))
    return layers
