"""The state of an env and its wrappers that outlasts an episode, such as a curriculum's level."""

from collections.abc import Sequence
from typing import Any

from ..runs.checkpoints import State
from ..runs.stored_state import has_state_dict, is_same, known_attributes, restore, snapshot

Snapshot = dict[str, State]  # by layer
_MISSING = object()


def layers_of(env: Any, inner: str = "env") -> list[Any]:
    """List an env's wrappers from the outside in, and then the bare env."""
    layers = [env]
    while any(base.__name__.endswith("Wrapper") for base in type(layers[-1]).__mro__):
        if inner not in vars(layers[-1]):
            break
        layers.append(getattr(layers[-1], inner))
    return layers


class EnvState:
    """Saves each layer's `state_dict()`, and the attributes that were set on it from outside.

    A callback that calls `env_method("set_level", 3)` sets such an attribute. Keeping its value,
    and not the call, means that a resume never repeats a call's other effects.
    """

    def __init__(self, layers: Sequence[Any]) -> None:
        self._layers = {f"{n} {type(layer).__name__}": layer for n, layer in enumerate(layers)}
        # The layers that have state, each with the attributes that were set from outside.
        self._assigned: dict[str, list[str]] = {
            name: []
            for name, layer in self._layers.items()
            if has_state_dict(layer) or known_attributes(type(layer))  # type: ignore[arg-type]
        }
        self._before: tuple[list[dict[str, Any]], Snapshot] | None = None

    def snapshot(self) -> Snapshot:
        """Copy the state. It is empty for an env that has none."""
        return {name: snapshot(self._layers[name], own) for name, own in self._assigned.items()}

    def restore(self, saved: Snapshot) -> None:
        """Put back a snapshot."""
        for name in filter(self._layers.__contains__, saved):
            layer = self._layers[name]
            restore(layer, saved[name])
            known = known_attributes(type(layer))  # type: ignore[arg-type]
            self._note(name, [each for each in saved[name]["attributes"] if each not in known])

    def watch(self) -> None:
        """Note how things stand, before the env is handed to code outside it."""
        self._before = [vars(layer).copy() for layer in self._layers.values()], self.snapshot()

    def changed(self) -> Snapshot | None:
        """Return the state if it has changed since `watch`."""
        if self._before is None:
            return None
        (attributes, earlier), self._before = self._before, None
        for (name, layer), before in zip(self._layers.items(), attributes, strict=True):
            if new := [k for k, v in vars(layer).items() if v is not before.get(k, _MISSING)]:
                self._note(name, new)
        return None if is_same(now := self.snapshot(), earlier) else now

    def _note(self, layer: str, attributes: Sequence[str]) -> None:
        self._assigned[layer] = list(dict.fromkeys([*self._assigned.get(layer, ()), *attributes]))
