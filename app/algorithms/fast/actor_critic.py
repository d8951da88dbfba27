"""SB3's `ActorCriticPolicy` as tensor functions."""

from typing import Any

import torch
from stable_baselines3.common import distributions as stock
from torch import Tensor

from app.algorithms.fast.distributions import Bernoulli, Categorical, Gaussian, StateDependent

Distribution = Categorical | Bernoulli | Gaussian
KINDS = (
    stock.BernoulliDistribution,
    stock.CategoricalDistribution,
    stock.DiagGaussianDistribution,
    stock.MultiCategoricalDistribution,
    stock.StateDependentNoiseDistribution,
)


def forward(
    policy: Any, observations: Any, weights: Tensor | None = None
) -> tuple[Distribution, Tensor]:
    """The distribution over actions, and the values."""
    features = policy.extract_features(observations)
    for_actor, for_critic = (features, features) if policy.share_features_extractor else features
    latent = policy.mlp_extractor.forward_actor(for_actor)
    values = policy.value_net(policy.mlp_extractor.forward_critic(for_critic)).squeeze(1)
    outputs, kind = policy.action_net(latent), policy.action_dist
    if isinstance(kind, stock.CategoricalDistribution):
        return Categorical(outputs, [kind.action_dim]), values
    if isinstance(kind, stock.MultiCategoricalDistribution):
        return Categorical(outputs, list(map(int, kind.action_dims))), values
    if isinstance(kind, stock.BernoulliDistribution):
        return Bernoulli(outputs), values
    if isinstance(kind, stock.StateDependentNoiseDistribution):
        return StateDependent(kind, outputs, policy.log_std, latent, weights), values
    return Gaussian(outputs, policy.log_std), values


@torch.no_grad()
def act(policy: Any, observations: Any, weights: Tensor | None = None) -> Tensor:
    """A row for each env, so that one transfer brings it all: value, log-probability, action."""
    distribution, values = forward(policy, observations, weights)
    actions = distribution.sample()
    return torch.cat([values[:, None], distribution.log_prob(actions)[:, None], actions.float()], 1)


def evaluate(policy: Any, observations: Any, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The values, the log-probabilities of `actions`, and the entropy loss."""
    distribution, values = forward(policy, observations)
    log_probs, entropy = distribution.log_prob(actions), distribution.entropy()
    return values, log_probs, log_probs.mean() if entropy is None else -entropy.mean()


def standardised(advantages: Tensor) -> Tensor:
    centred = advantages - advantages.mean()
    return centred / (((centred**2).sum() / (len(centred) - 1)).sqrt() + 1e-8)
