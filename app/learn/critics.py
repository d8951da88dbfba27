"""What SAC and TD3 share: several critics, and target networks."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..jit.vectors import joined
from .steps import Observations


class Batch(NamedTuple):
    """Transitions from a replay buffer."""

    observations: Observations
    actions: Tensor  # (batch, actions), between -1 and 1
    rewards: Tensor  # (batch, 1)
    next_observations: Observations
    discounts: Tensor  # (batch, 1): on the next value, so 0 where the episode has terminated


def lowest(values: Sequence[Tensor]) -> Tensor:
    """Return the least of the critics' values, each (batch, 1)."""
    if len(values) == 1:
        return values[0]
    return torch.stack(list(values)).amin(0)


def squared_error(values: Sequence[Tensor], targets: Tensor) -> Tensor:
    """Return the sum of the critics' mean squared errors."""
    return (torch.stack(list(values)) - targets).square().sum() / len(targets)


class Target:
    """Moves a target network towards its source by Polyak averaging."""

    def __init__(
        self,
        target: nn.Module,
        source: nn.Module,
        statistics: Sequence[tuple[Tensor, Tensor]],
        *,
        is_flat: bool,
    ) -> None:
        """`statistics` are batch norm's, the target's first. They are copied whole."""
        self._target = target
        self._source = source
        self._statistics = statistics
        # As vectors, which only stay the networks' own memory while the guards hold.
        self._runs = None
        if is_flat:
            self._runs = joined(sorted(self._pairs(), key=lambda pair: pair[0].data_ptr()))

    def update(self, tau: float) -> None:
        """Move the target's parameters the fraction `tau` of the way to the source's."""
        for target, source in self._runs or self._pairs():
            target.data.lerp_(source.data, tau)
        for target, source in self._statistics:
            target.copy_(source)

    def _pairs(self) -> list[Sequence[Tensor]]:
        return list(zip(self._target.parameters(), self._source.parameters(), strict=True))
