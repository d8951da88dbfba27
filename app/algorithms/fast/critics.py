"""SB3's critics, evaluated together where they can be: a layer of them all is one product."""

from collections.abc import Sequence
from typing import Any

import torch
from stable_baselines3.common.policies import ContinuousCritic
from stable_baselines3.common.utils import polyak_update
from torch import Tensor, nn

from app.algorithms.fast.layout import Stack, joined, stacked


def layer_stacks(critic: Any) -> list[Stack]:
    """The same parameter of each Q network; nothing unless the networks are alike."""
    networks = critic.q_networks if type(critic) is ContinuousCritic else []
    registered = set(map(id, critic.modules()))

    def outline(network: Any) -> Any:
        return [(repr(layer), len(layer._parameters), *layer.children()) for layer in network]

    for network in networks:
        if type(network) is not nn.Sequential or id(network) not in registered:
            return []
        linear = [layer for layer in network if type(layer) is nn.Linear]
        if outline(network) != outline(networks[0]) or len([*network.parameters()]) != 2 * len(
            linear
        ):
            return []
    return list(zip(*(network.parameters() for network in networks), strict=True))


def batchable(critic: Any, *, trained: bool) -> list[Stack]:
    """`layer_stacks`, if each lies in a row in memory, and none that is `trained` is frozen."""
    stacks = layer_stacks(critic)
    frozen = trained and not all(member.requires_grad for stack in stacks for member in stack)
    return [] if frozen or any(stacked(stack) is None for stack in stacks) else stacks


def in_stack_order(critic: Any) -> list[Tensor]:
    """Its parameters, in the order that makes it batchable."""
    last = [member for stack in layer_stacks(critic) for member in stack]
    apart = set(map(id, last))
    shared = critic.features_extractor.parameters() if critic.share_features_extractor else ()
    apart.update(map(id, shared))
    return [*(p for p in critic.parameters() if id(p) not in apart), *last]


class Critics:
    def __init__(self, critic: Any, tensors: Sequence[Any]) -> None:
        """`tensors` are its `layer_stacks`, each as one tensor. With none, SB3's code is called."""
        self._critic, self._tensors = critic, tensors

    def __call__(self, observations: Any, actions: Tensor, *, first: bool = False) -> Tensor:
        """The values, shaped (critics, batch, 1); with `first`, of the first critic alone."""
        critic = self._critic
        if not self._tensors:
            if first:
                return torch.stack([critic.q1_forward(observations, actions)])
            return torch.stack(list(critic(observations, actions)))
        learns = torch.is_grad_enabled() and not (first or critic.share_features_extractor)
        with torch.set_grad_enabled(learns):
            features = critic.extract_features(observations, critic.features_extractor)
        parameters = (tensor[:1] if first else tensor for tensor in self._tensors)
        # A column for each sample, so that the weights' gradients come out in the weights' layout.
        count = 1 if first else len(critic.q_networks)
        x = torch.cat([features, actions], 1).T.expand(count, -1, -1)
        for layer in critic.q_networks[0]:
            if isinstance(layer, nn.Linear):
                x = _linear(next(parameters), next(parameters).unsqueeze(2), x)
            else:
                x = layer(x)
        return x.mT


def squared_error(values: Tensor, targets: Tensor) -> Tensor:
    """Each critic's mean squared error, added up."""
    return (values - targets).square().sum() / len(targets)


class Target:
    """A target network, which follows its source."""

    def __init__(self, target: nn.Module, source: nn.Module, flat: bool) -> None:
        self._target, self._source = target, source
        pairs = zip(target.parameters(), source.parameters(), strict=True)
        # The order only decides how many operations it takes.
        self._runs = joined(sorted(pairs, key=lambda pair: pair[0].data_ptr())) if flat else None

    def follow(self, tau: Any) -> None:
        if self._runs is None:
            polyak_update(self._source.parameters(), self._target.parameters(), tau)
            return
        for kept, fresh in self._runs:
            kept.lerp_(fresh, tau)


def _linear(weights: Tensor, biases: Tensor, x: Tensor) -> Tensor:
    if x.is_cpu or 1 not in (*weights.shape[1:], x.shape[2]):
        return torch.baddbmm(biases, weights, x)
    # This product or its gradient is an outer one, which torch on CUDA needs a C compiler for.
    return (weights.unsqueeze(3) * x.unsqueeze(1)).sum(2) + biases
