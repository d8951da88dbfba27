"""An env's rewards from beneath a `NormalizeReward` in its own function.

Above it their scale drifts with every step, so no two returns could be compared.
"""

from collections.abc import Sequence
from typing import Any


class OwnRewards:
    """Takes the place of the `step` beneath that wrapper, and adds up its rewards."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self._total: Any = 0.0
        layer.step = self

    @classmethod
    def beneath(cls, wrappers: Sequence[Any]) -> "OwnRewards | None":
        """Start counting beneath the first of the wrappers, from the inside, that normalises."""
        for wrapper in wrappers:
            if any(base.__name__ == "NormalizeReward" for base in type(wrapper).__mro__):
                return cls(wrapper.env)
        return None

    def __call__(self, action: Any) -> Any:
        """Step the layer."""
        result = type(self._layer).step(self._layer, action)
        self._total = self._total + result[1]
        return result

    def take(self) -> Any:
        """Return the rewards since the last call: a number, or an array for a batch."""
        total, self._total = self._total, 0.0
        return total
