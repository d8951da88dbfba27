"""Advantage actor-critic."""

import torch
from torch import Tensor

from .actor_critic import Hyper, Policy, advantages_of, evaluate, total_loss
from .steps import Minibatch

METRICS = ("policy_loss", "value_loss", "entropy_loss")


def loss(policy: Policy, hyper: Hyper, batch: Minibatch) -> tuple[Tensor, Tensor, Tensor]:
    """Return the loss of a rollout, its `METRICS`, and its log-probabilities."""
    values, log_probs, entropy_loss = evaluate(policy, hyper, batch)
    advantages = advantages_of(hyper, batch)
    policy_loss = -(advantages * log_probs).mean()
    value_loss = ((values - batch["returns"]) ** 2).mean()
    metrics = torch.stack([policy_loss, value_loss, entropy_loss])
    return total_loss(hyper, policy_loss, value_loss, entropy_loss), metrics, log_probs
