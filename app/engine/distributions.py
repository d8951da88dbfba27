"""SB3's action distributions as plain tensor maths, drawing the same random numbers."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from stable_baselines3.common.distributions import StateDependentNoiseDistribution
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
_EPSILON = 1e-6


class Categorical:
    """One choice for each of `sizes`."""

    def __init__(self, logits: Tensor, sizes: Sequence[int]) -> None:
        parts = torch.split(logits, list(sizes), dim=1) if len(sizes) > 1 else [logits]
        self._log_probs = [part.log_softmax(1) for part in parts]

    def sample(self) -> Tensor:
        races = [p - torch.empty_like(p).exponential_().log() for p in self._log_probs]
        return _side_by_side([race.argmax(1, keepdim=True) for race in races])

    def log_prob(self, actions: Tensor) -> Tensor:
        chosen = [pick(p, actions[:, i : i + 1]) for i, p in enumerate(self._log_probs)]
        return chosen[0] if len(chosen) == 1 else torch.stack(chosen).sum(0)

    def entropy(self) -> Tensor:
        log_probs = _side_by_side(self._log_probs)
        return -(log_probs.exp() * log_probs).sum(1)


class Bernoulli:
    def __init__(self, logits: Tensor) -> None:
        self._logits = logits

    def sample(self) -> Tensor:
        return torch.bernoulli(self._logits.sigmoid())

    def log_prob(self, actions: Tensor) -> Tensor:
        logits = self._logits
        return -functional.binary_cross_entropy_with_logits(
            logits, actions.float(), reduction="none"
        ).sum(1)

    def entropy(self) -> Tensor:
        return -self.log_prob(self._logits.sigmoid())


class Gaussian:
    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self._mean, self._log_std, self._std = mean, log_std, log_std.exp()

    def sample(self) -> Tensor:
        return self._mean + self._std * torch.empty_like(self._mean).normal_()

    def log_prob(self, actions: Tensor) -> Tensor:
        z = (actions.float() - self._mean) / self._std
        return -0.5 * (z**2).sum(1) - self._log_std.sum(-1) - _HALF_LOG_2PI * z.shape[1]

    def entropy(self) -> Tensor | None:
        return self._log_std.sum(-1) + (0.5 + _HALF_LOG_2PI) * self._mean.shape[1]


class StateDependent(Gaussian):
    """gSDE. `weights` is the exploration matrix, or one for each row; only sampling needs it."""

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
        super().__init__(mean, 0.5 * (variance + _EPSILON).log())

    def sample(self) -> Tensor:
        assert self._weights is not None
        actions = self._mean + (self._latent.unsqueeze(1) @ self._weights).squeeze(1)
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
    """Stands where SB3 leaves the distribution that it last acted from, and is made when read."""

    def __init__(self, policy: Any, observations: Any) -> None:
        self._policy, self._observations = policy, observations

    def _made(self) -> Any:
        policy = self._policy
        observations = tree_map(partial(torch.as_tensor, device=policy.device), self._observations)
        with torch.no_grad():
            policy._predict(observations, deterministic=True)
        return policy.action_dist.distribution

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._made(), name)

    def __getitem__(self, index: int) -> Any:
        return self._made()[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the policy has not acted yet


def weights_std(stock: StateDependentNoiseDistribution, log_std: Tensor) -> Tensor:
    std = log_std.exp()
    if stock.use_expln:
        std = torch.where(log_std <= 0, std, (log_std.clamp(min=0) + _EPSILON).log1p() + 1)
    return std.expand(-1, stock.action_dim)


def exploration_weights(stock: object, n_envs: int) -> tuple[Tensor, ...]:
    """What SB3's `reset_noise` last drew, as the extra inputs of an acting function."""
    if not isinstance(stock, StateDependentNoiseDistribution):
        return ()
    alone = n_envs == 1 or len(stock.exploration_matrices) != n_envs
    return ((stock.exploration_mat if alone else stock.exploration_matrices).detach(),)


def pick(rows: Tensor, columns: Tensor) -> Tensor:
    """One entry of each row. A mask has a much cheaper gradient than `gather`."""
    return (rows * (columns == torch.arange(rows.shape[1], device=rows.device)).float()).sum(1)


def squash_correction(squashed: Tensor) -> Tensor:
    return (1 - squashed**2 + _EPSILON).log().sum(1)


def _side_by_side(columns: Sequence[Tensor]) -> Tensor:
    return columns[0] if len(columns) == 1 else torch.cat(list(columns), 1)
