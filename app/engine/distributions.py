"""SB3's action distributions as plain tensor maths, drawing the same random numbers."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from stable_baselines3.common.distributions import StateDependentNoiseDistribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.sac.policies import Actor
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map

from .transfer import Value

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
EPSILON = 1e-6  # as in SB3's distributions


class Categorical:
    """A distribution over Discrete or MultiDiscrete actions: one choice for each of `sizes`."""

    def __init__(self, logits: Tensor, sizes: Sequence[int]) -> None:
        parts = torch.split(logits, list(sizes), dim=1) if len(sizes) > 1 else [logits]
        self._log_probs = [part.log_softmax(1) for part in parts]

    def sample(self) -> Tensor:
        """Draw an action for each row, by the Gumbel-max trick as `torch.multinomial` does."""
        perturbed = [p - torch.empty_like(p).exponential_().log() for p in self._log_probs]
        return _concatenated([logits.argmax(1, keepdim=True) for logits in perturbed])

    def log_prob(self, actions: Tensor) -> Tensor:
        """Return the log-probability of each row's action."""
        chosen = [pick(p, actions[:, i : i + 1]) for i, p in enumerate(self._log_probs)]
        return chosen[0] if len(chosen) == 1 else torch.stack(chosen).sum(0)

    def entropy(self) -> Tensor:
        """Return the entropy of each row."""
        log_probs = _concatenated(self._log_probs)
        return -(log_probs.exp() * log_probs).sum(1)


class Bernoulli:
    """A distribution over MultiBinary actions."""

    def __init__(self, logits: Tensor) -> None:
        self._logits = logits

    def sample(self) -> Tensor:
        """Draw an action for each row."""
        return torch.bernoulli(self._logits.sigmoid())

    def log_prob(self, actions: Tensor) -> Tensor:
        """Return the log-probability of each row's action."""
        logits = self._logits
        return -functional.binary_cross_entropy_with_logits(
            logits, actions.float(), reduction="none"
        ).sum(1)

    def entropy(self) -> Tensor:
        """Return the entropy of each row."""
        return -self.log_prob(self._logits.sigmoid())


class Gaussian:
    """A diagonal Gaussian over continuous actions."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean, self._log_std, self._std = mean, log_std, log_std.exp()

    def sample(self) -> Tensor:
        """Draw an action for each row."""
        return self.mean + self._std * torch.empty_like(self.mean).normal_()

    def log_prob(self, actions: Tensor) -> Tensor:
        """Return the log-probability of each row's action."""
        z = (actions.float() - self.mean) / self._std
        return -0.5 * (z**2).sum(1) - self._log_std.sum(-1) - _HALF_LOG_2PI * z.shape[1]

    def entropy(self) -> Tensor | None:
        """Return the entropy, or None in a subclass where it has no closed form."""
        return self._log_std.sum(-1) + (0.5 + _HALF_LOG_2PI) * self.mean.shape[1]


class StateDependent(Gaussian):
    """The distribution of generalised state-dependent exploration (gSDE).

    `weights` is the exploration matrix, or one for each row. Only sampling needs it.
    """

    def __init__(
        self,
        stock: StateDependentNoiseDistribution,
        mean: Tensor,
        log_std: Tensor,
        latent: Tensor,
        weights: Tensor | None,
    ) -> None:
        self._latent = latent if stock.learn_features else latent.detach()
        self._weights, self._squashed = weights, stock.bijector is not None
        variance = self._latent**2 @ weights_std(stock, log_std) ** 2
        super().__init__(mean, 0.5 * (variance + EPSILON).log())

    def sample(self) -> Tensor:
        assert self._weights is not None
        actions = self.mean + (self._latent.unsqueeze(1) @ self._weights).squeeze(1)
        return actions.tanh() if self._squashed else actions

    def log_prob(self, actions: Tensor) -> Tensor:
        if not self._squashed:
            return super().log_prob(actions)
        limit = 1 - torch.finfo(torch.float32).eps
        inside = actions.float().clamp(-limit, limit)
        unsquashed = 0.5 * (inside.log1p() - (-inside).log1p())
        return super().log_prob(unsquashed) - squash_correction(unsquashed.tanh())

    def entropy(self) -> Tensor | None:
        return None if self._squashed else super().entropy()


class LatestDistribution:
    """A lazy stand-in for `policy.action_dist.distribution`, which callbacks may read.

    SB3 leaves there the distribution that it last acted from. This computes it only when read.
    """

    def __init__(
        self, policy: ActorCriticPolicy | Actor, observations: Value, differentiable: bool = False
    ) -> None:
        self._policy, self._observations = policy, observations
        self._differentiable = differentiable

    def _build(self) -> Any:
        policy = self._policy
        observations = tree_map(partial(torch.as_tensor, device=policy.device), self._observations)
        with torch.set_grad_enabled(self._differentiable):
            policy._predict(observations, deterministic=True)
        return policy.action_dist.distribution

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._build(), name)

    def __getitem__(self, index: int) -> Any:
        return self._build()[index]

    def __reduce__(self) -> tuple[object, ...]:
        return type(None), ()  # a copy of the policy has not acted yet


def weights_std(stock: StateDependentNoiseDistribution, log_std: Tensor) -> Tensor:
    """Return the standard deviation of gSDE's exploration matrix, as SB3's `get_std` does."""
    std = log_std.exp()
    if stock.use_expln:
        std = torch.where(log_std <= 0, std, (log_std.clamp(min=0) + EPSILON).log1p() + 1)
    return std.expand(-1, stock.action_dim)


def exploration_weights(stock: object, n_envs: int) -> tuple[Tensor, ...]:
    """Return the gSDE matrices that SB3's `reset_noise` last drew; nothing without gSDE."""
    if not isinstance(stock, StateDependentNoiseDistribution):
        return ()
    alone = n_envs == 1 or len(stock.exploration_matrices) != n_envs
    return ((stock.exploration_mat if alone else stock.exploration_matrices).detach(),)


def pick(rows: Tensor, columns: Tensor) -> Tensor:
    """Select one entry of each row, with a mask, whose gradient is much cheaper than `gather`'s."""
    if not torch.is_grad_enabled() and columns.dtype == torch.int64:
        return rows.gather(1, columns)[:, 0]
    return (rows * (columns == torch.arange(rows.shape[1], device=rows.device)).float()).sum(1)


def squash_correction(squashed: Tensor) -> Tensor:
    """Return what squashing actions with tanh takes off their log-probability."""
    return (1 - squashed**2 + EPSILON).log().sum(1)


def _concatenated(columns: Sequence[Tensor]) -> Tensor:
    return columns[0] if len(columns) == 1 else torch.cat(list(columns), 1)
