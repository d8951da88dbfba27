"""Advantage actor-critic."""

import torch
from torch import Tensor

from .actor_critic import Hyper, Policy, evaluate, standardised, total_loss
from .steps import Observations

METRICS = ("policy_loss", "value_loss", "entropy_loss")


def loss(
    policy: Policy, hyper: Hyper, observations: Observations, *columns: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the loss of a rollout, its `METRICS`, and its log-probabilities."""
    actions, _, _, advantages, returns = columns
    values, log_probs, entropy_loss = evaluate(policy, hyper, observations, actions)
    if hyper.normalize_advantage:
        advantages = standardised(advantages)
    policy_loss = -(advantages * log_probs).mean()
    value_loss = ((values - returns) ** 2).mean()
    metrics = torch.stack([policy_loss, value_loss, entropy_loss])
    return total_loss(hyper, policy_loss, value_loss, entropy_loss), metrics, log_probs
