"""The gradient step of an algorithm that minimises one loss."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ..jit.optimizer import AnyOptimizer
from ..jit.tape import check_not_nan

Observations = Tensor | dict[str, Tensor]  # with a row for each sample
Minibatch = Mapping[str, Tensor]  # by column, each (batch, ...); the observations may be a dict
# From the hyperparameters and a `Minibatch` to: the loss, the metrics to log, and any
# log-probabilities, in which a NaN shows that torch would have refused the distribution.
Loss = Callable[..., tuple[Tensor, Tensor, Tensor | None]]


class ClipsGradients(Protocol):
    """An algorithm's hyperparameters, as far as its gradient step reads them."""

    @property
    def max_grad_norm(self) -> float: ...


@dataclass(frozen=True)
class GradientStep:
    """Its methods are the programs that an engine runs."""

    loss: Loss
    optimizer: AnyOptimizer
    columns: Sequence[str]  # the names of a batch's

    def differentiate(self, hyper: ClipsGradients, *batch: Observations) -> Tensor:
        """Compute the gradient on a batch, and return the metrics."""
        loss, metrics, log_probs = self.loss(hyper, dict(zip(self.columns, batch, strict=True)))
        if log_probs is not None:
            check_not_nan(log_probs)
        self.optimizer.differentiate(loss)
        return self.optimizer.pool_with(metrics.detach())

    def apply(self, hyper: ClipsGradients, extra: Tensor | None = None) -> Tensor:
        """Step along that gradient, and that of any `extra` term."""
        self.optimizer.step(hyper.max_grad_norm, extra)
        return torch.empty(0, device="cpu")

    def minimise(self, hyper: ClipsGradients, *batch: Observations) -> Tensor:
        """Do both."""
        metrics = self.differentiate(hyper, *batch)
        self.apply(hyper)
        return metrics
