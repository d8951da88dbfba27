"""Minibatches for a policy with memory: runs of consecutive steps, padded to one length."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ..trees import Array
from .actor_critic import COLUMNS, without_padding
from .steps import Minibatch


@dataclass(frozen=True)
class Sequences:
    """Where some consecutive samples go in a batch of `count * longest` rows."""

    lengths: Array  # (count,)
    firsts: Array  # (count,): the place of each one's first among the samples
    rows: Array  # (samples,): the rows that are not padding

    @classmethod
    def cut(cls, starts: Array) -> "Sequences":
        """Begin one at the first sample, and at each other for which `starts` is true."""
        firsts = np.flatnonzero(np.concatenate([[True], starts[1:]]))
        lengths = np.diff(firsts, append=len(starts))
        shifts = np.arange(len(firsts)) * lengths.max() - firsts
        return cls(lengths, firsts, np.arange(len(starts)) + shifts.repeat(lengths))

    @property
    def padded_size(self) -> int:
        """How many rows the batch has."""
        return len(self.lengths) * int(self.lengths.max())


def padded_loss(
    loss: Callable[..., tuple[Tensor, Tensor, Tensor | None]], hyper: object, batch: Minibatch
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the loss of a batch's real rows. The policy still gets them with their padding."""
    scalars = {name: without_padding(batch, batch[name]) for name in COLUMNS[2:]}
    return loss(hyper, {**batch, **scalars})
