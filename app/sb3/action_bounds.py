"""Scale actions to the very bits that SB3's policies give, in a third of the time."""

import numpy as np
from gymnasium import spaces

from ..trees import Array


class ActionBounds:
    """A box's bounds, for batches of actions with one shape and dtype.

    NumPy is quickest on arrays of one shape, so the bounds and the constants all have the batch's.
    """

    def __init__(self, space: spaces.Box, like: Array) -> None:
        self._key = _key_of(space, like)
        self._low = np.broadcast_to(space.low, like.shape).copy()
        self._width = np.broadcast_to(space.high - space.low, like.shape).copy()
        self._half = np.full(like.shape, 0.5, np.result_type(like, 0.5))
        self._one = np.ones_like(self._half)

    def fit(self, space: spaces.Box, actions: Array) -> bool:
        """Say whether these are a box's bounds as they are now, and are for such a batch."""
        return _key_of(space, actions) == self._key

    def scale(self, actions: Array) -> Array:
        """Move actions from within the bounds to between -1 and 1."""
        fractions = (actions - self._low) / self._width
        scaled: Array = fractions + fractions - self._one
        return scaled

    def unscale(self, scaled: Array) -> Array:
        """Move them back."""
        actions: Array = self._low + self._half * (scaled + self._one) * self._width
        return actions


def _key_of(space: spaces.Box, actions: Array) -> tuple[object, ...]:
    return actions.shape, actions.dtype, space.low.tobytes(), space.high.tobytes()
