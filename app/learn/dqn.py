"""Deep Q-learning."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .steps import Minibatch


@dataclass(frozen=True)
class Hyper:
    """DQN's hyperparameters."""

    max_grad_norm: float


def loss(
    q_net: nn.Module, target: nn.Module, hyper: Hyper, batch: Minibatch
) -> tuple[Tensor, Tensor, None]:
    """Return the Huber loss of a batch, twice. Actions, rewards and discounts are (batch, 1)."""
    with torch.no_grad():
        best = target(batch["next_observations"]).amax(1, keepdim=True)
    values = q_net(batch["observations"]).gather(1, batch["actions"].long())
    errors = values - (batch["rewards"] + batch["discounts"] * best)
    slopes = errors.detach().clamp(-1, 1)
    huber = (slopes * (errors - 0.5 * slopes)).mean()
    return huber, huber, None
