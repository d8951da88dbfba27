"""Proximal policy optimisation: SB3's, with the options of rsl_rl's recipe."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from . import actor_critic
from .actor_critic import advantages_of, evaluate, total_loss, without_padding
from .steps import ClipsGradients, GradientStep, Minibatch

# After these comes the exact KL, if the batch has the distribution that acted.
METRICS = (
    "approx_kl",
    "loss",
    "policy_gradient_loss",
    "value_loss",
    "entropy_loss",
    "clip_fraction",
)
# The Gaussian that acted: its means (batch, actions), and its log deviations (actions,).
GAUSSIAN_COLUMNS = ("means", "log_std")

_SMALLEST_STD = 1e-6


class _Latest(Protocol):
    distribution: torch.distributions.Normal


class Policy(actor_critic.Policy, Protocol):
    """A policy as the exact KL reads it."""

    action_dist: _Latest
    log_std: Tensor


@dataclass(frozen=True)
class Hyper(actor_critic.Hyper):
    """PPO's hyperparameters."""

    clip_range: float
    clip_range_vf: float | None
    pessimistic_value_clip: bool = False


def loss(policy: Policy, hyper: Hyper, batch: Minibatch) -> tuple[Tensor, Tensor, Tensor]:
    """Return the loss of a minibatch, its `METRICS`, and its log-probabilities."""
    values, log_probs, entropy_loss = evaluate(policy, hyper, batch)
    advantages = batch["advantages"]
    if len(advantages) > 1 or hyper.advantage_mean is not None:
        advantages = advantages_of(hyper, batch)

    log_ratio = log_probs - batch["log_probs"]
    ratio = log_ratio.exp()
    unclipped = advantages * ratio
    clipped = advantages * ratio.detach().clamp(1 - hyper.clip_range, 1 + hyper.clip_range)
    policy_loss = -torch.where(unclipped <= clipped, unclipped, clipped).mean()
    value_loss = _value_errors(hyper, values, batch["values"], batch["returns"]).mean()
    total = total_loss(hyper, policy_loss, value_loss, entropy_loss)

    with torch.no_grad():
        approx_kl = (ratio - 1 - log_ratio).mean()
        clip_fraction = ((ratio - 1).abs() > hyper.clip_range).float().mean()
        metrics = [approx_kl, total, policy_loss, value_loss, entropy_loss, clip_fraction]
        if "means" in batch:
            means = without_padding(batch, policy.action_dist.distribution.mean)
            metrics.append(_gaussian_kl(batch["means"], batch["log_std"], means, policy.log_std))
        return total, torch.stack(metrics), log_probs


def _value_errors(hyper: Hyper, values: Tensor, old_values: Tensor, returns: Tensor) -> Tensor:
    if hyper.clip_range_vf is None:
        return (values - returns) ** 2
    nearby = old_values + (values - old_values).clamp(-hyper.clip_range_vf, hyper.clip_range_vf)
    errors = (nearby - returns) ** 2
    if hyper.pessimistic_value_clip:
        return torch.maximum((values - returns) ** 2, errors)
    return errors


def _gaussian_kl(old_mean: Tensor, old_log_std: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    """Return the mean divergence of the policy from the one that acted."""
    shift = old_log_std - log_std
    distances = ((old_mean - mean) ** 2).mean(0) * (-2 * log_std).exp()
    return 0.5 * ((2 * shift).exp() - 1 - 2 * shift + distances).sum()


@dataclass(frozen=True)
class RecipeStep(GradientStep):
    """A gradient step as rsl_rl takes it."""

    clipped_apart: Sequence[Sequence[Tensor]]  # groups of parameters, each with its own norm
    log_std: Tensor | None  # if the optimiser is to step the deviation, and not its logarithm

    def apply(self, hyper: ClipsGradients, extra: Tensor | None = None) -> Tensor:
        def edit(gradient_of: Callable[[Tensor], Tensor | None]) -> None:
            if self.log_std is not None:
                _to_deviation(self.log_std, gradient_of(self.log_std))
            for group in self.clipped_apart:
                gradients = [each for each in map(gradient_of, group) if each is not None]
                _clip(gradients, hyper.max_grad_norm)

        self.optimizer.step(None, extra, edit)
        if self.log_std is not None:
            deviation = self.log_std.data
            deviation.copy_(deviation.clamp(min=_SMALLEST_STD).log())
        return torch.empty(0, device="cpu")


def _to_deviation(log_std: Tensor, gradient: Tensor | None) -> None:
    """Have the parameter hold the deviation itself during the step, with the gradient by that."""
    deviation = log_std.data
    deviation.copy_(deviation.exp())
    if gradient is not None:
        gradient /= deviation


def _clip(gradients: Sequence[Tensor], max_norm: float) -> None:
    if not gradients:
        return
    norm = torch.linalg.vector_norm(torch.cat([gradient.flatten() for gradient in gradients]))
    scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    for gradient in gradients:
        gradient *= scale
