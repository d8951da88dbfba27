"""Deep Q-learning."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .steps import Observations


@dataclass(frozen=True)
class Hyper:
    """DQN's hyperparameters."""

    max_grad_norm: float


def loss(
    q_net: nn.Module,
    target: nn.Module,
    hyper: Hyper,
    observations: Observations,
    actions: Tensor,
    rewards: Tensor,
    next_observations: Observations,
    discounts: Tensor,
) -> tuple[Tensor, Tensor, None]:
    """Return the Huber loss of a batch, twice. Actions, rewards and discounts are (batch, 1)."""
    with torch.no_grad():
        best = target(next_observations).amax(1, keepdim=True)
    values = q_net(observations).gather(1, actions.long())
    errors = values - (rewards + discounts * best)
    slopes = errors.detach().clamp(-1, 1)
    huber = (slopes * (errors - 0.5 * slopes)).mean()
    return huber, huber, None
