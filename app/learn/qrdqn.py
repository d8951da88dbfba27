"""Deep Q-learning with quantile regression. Its networks give (batch, quantiles, actions)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .quantiles import quantile_huber
from .steps import Minibatch


@dataclass(frozen=True)
class Hyper:
    """QR-DQN's hyperparameters."""

    max_grad_norm: float | None
    n_quantiles: int


def loss(
    network: nn.Module, target: nn.Module, hyper: Hyper, batch: Minibatch
) -> tuple[Tensor, Tensor, None]:
    """Return the loss of a batch, summed over the quantiles, twice."""

    def of_actions(quantiles: Tensor, actions: Tensor) -> Tensor:
        """Pick the quantiles (batch, quantiles) of actions (batch, 1)."""
        places = actions[:, None, :].expand(-1, hyper.n_quantiles, 1)
        return quantiles.gather(2, places).squeeze(2)

    with torch.no_grad():
        next_quantiles = target(batch["next_observations"])
        greedy = next_quantiles.mean(1).argmax(1, keepdim=True)
        targets = batch["rewards"] + batch["discounts"] * of_actions(next_quantiles, greedy)
    quantiles = of_actions(network(batch["observations"]), batch["actions"].long())
    total = hyper.n_quantiles * quantile_huber(quantiles[:, None, :], targets)
    return total, total, None
