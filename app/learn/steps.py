"""The gradient step of an algorithm that minimises one loss."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..jit.optimizer import AnyOptimizer
from ..jit.tape import check_not_nan

Observations = Tensor | dict[str, Tensor]  # with a row for each sample
# From the hyperparameters and a batch's columns to: the loss, the metrics to log, and any
# log-probabilities, in which a NaN shows that torch would have refused the distribution.
Loss = Callable[..., tuple[Tensor, Tensor, Tensor | None]]


@dataclass(frozen=True)
class GradientStep:
    """Its methods are the programs that an engine runs. `hyper` has `max_grad_norm`."""

    loss: Loss
    optimizer: AnyOptimizer

    def differentiate(self, hyper: object, *batch: Observations) -> Tensor:
        """Compute the gradient on a batch, and return the metrics."""
        loss, metrics, log_probs = self.loss(hyper, *batch)
        if log_probs is not None:
            check_not_nan(log_probs)
        self.optimizer.differentiate(loss)
        return metrics.detach()

    def apply(self, hyper: Any, extra: Tensor | None = None) -> Tensor:
        """Step along that gradient, and that of any `extra` term."""
        self.optimizer.step(hyper.max_grad_norm, extra)
        return torch.empty(0, device="cpu")

    def minimise(self, hyper: object, *batch: Observations) -> Tensor:
        """Do both."""
        metrics = self.differentiate(hyper, *batch)
        self.apply(hyper)
        return metrics
