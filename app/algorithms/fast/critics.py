"""SB3's critics, evaluated together: each layer of them all is one batched product."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from app.algorithms.fast.optimizer import Stack, pack


def layer_stacks(critic: Any) -> list[Stack]:
    return list(zip(*(network.parameters() for network in critic.q_networks), strict=True))


def shared_parameters(critic: Any) -> list[Tensor]:
    """Those of a features extractor that it shares with the actor, which alone trains it."""
    return list(critic.features_extractor.parameters()) if critic.share_features_extractor else []


class Critics:
    def __init__(self, critic: Any, stacked: Sequence[Tensor] | None = None) -> None:
        """`stacked` is its `layer_stacks` as tensors, if an optimiser has packed them already."""
        self._critic = critic
        self._stacked = pack(layer_stacks(critic))[1] if stacked is None else stacked

    def __call__(
        self, observations: Any, actions: Tensor, *, for_actor: bool = False, first: bool = False
    ) -> Tensor:
        """The values, shaped (critics, batch, 1); with `first`, of the first critic alone."""
        critic = self._critic
        learns = torch.is_grad_enabled() and not (for_actor or critic.share_features_extractor)
        with torch.set_grad_enabled(learns):
            features = critic.extract_features(observations, critic.features_extractor)
        tensors = [tensor.detach() if for_actor else tensor for tensor in self._stacked]
        parameters = (tensor[:1] if first else tensor for tensor in tensors)
        # A column for each sample, so that the weights' gradients come out in the weights' layout.
        x = torch.cat([features, actions], 1).T.expand(1 if first else critic.n_critics, -1, -1)
        for layer in critic.q_networks[0]:
            if isinstance(layer, nn.Linear):
                weights, biases = next(parameters), next(parameters)
                x = torch.baddbmm(biases.unsqueeze(2), weights, x)
            else:
                x = layer(x)
        return x.mT


def squared_error(values: Tensor, targets: Tensor) -> Tensor:
    """Each critic's mean squared error, added up."""
    return (values - targets).square().sum() / len(targets)


def follow(target: nn.Module, source: nn.Module, tau: float) -> None:
    """Move a target network towards its source, and copy the batch-norm statistics."""
    with torch.no_grad():
        torch._foreach_lerp_(list(target.parameters()), list(source.parameters()), tau)
        for (name, kept), fresh in zip(target.named_buffers(), source.buffers(), strict=True):
            if "running_" in name:
                kept.copy_(fresh)
