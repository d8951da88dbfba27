"""Acting, and serving batches, for DQN, SAC, TD3 and DDPG. SB3's own loop collects for them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import ContinuousCritic
from stable_baselines3.common.utils import polyak_update
from torch import Tensor, nn

from ..engine.base import FastAlgorithm
from ..engine.buffers import each, replay_batch
from ..engine.optimizer import FlatOptimizer, Stack, joined, parameters_of, stacked
from ..engine.transfer import Value, to_host


class FastOffPolicy(FastAlgorithm, OffPolicyAlgorithm):
    def _prepare(self) -> None:
        self._stock_buffer &= type(self.replay_buffer).__module__.startswith("stable_baselines3.")
        self._act = self._runner.program(self._runner.compiled(torch.no_grad()(self._choose)))

    def _choose(self, observations: Any, *weights: Tensor) -> Tensor:
        """The actions to explore with, between -1 and 1 if they are continuous."""
        raise NotImplementedError

    def predict(self, observation: Any, *arguments: Any, **named: Any) -> tuple[Any, Any]:
        """The lean path for the call that SB3 makes while it collects; any other is SB3's."""
        collecting = observation is self._last_obs and named == {"deterministic": False}
        if collecting and not arguments and self.backend:
            fast = not self._watched or self._check(updating=False)
            if fast:
                return self._explore(observation), None
        return super().predict(observation, *arguments, **named)

    def _explore(self, observations: Any, *weights: Tensor) -> Any:
        if not self._flat:  # as in SB3's `predict`, users' modules get their mode, and a copy
            self.policy.set_training_mode(False)
            observations = each(np.array, observations)
        actions = to_host(self._act(observations, *weights))
        if isinstance(self.action_space, spaces.Box):
            return self.policy.unscale_action(actions.reshape(-1, *self.action_space.shape))
        return actions

    def _batches(self, count: int, size: int) -> Iterator[Sequence[Value]]:
        for _ in range(count):
            yield replay_batch(
                self.replay_buffer, self._stock_buffer, size, self.gamma, self._vec_normalize_env
            )


class FastActorCritics(FastOffPolicy):
    """What SAC and TD3 share."""

    actor: Any
    critic: Any
    critic_target: Any

    def _vectors(self) -> Iterator[list[Tensor]]:
        yield parameters_of(self.actor.optimizer)
        yield in_stack_order(self.critic)
        yield in_stack_order(self.critic_target)

    def _prepare(self) -> None:
        super()._prepare()
        self._actor_optimizer = self._optimizer_for(self.actor.optimizer)
        stacks = batchable(self.critic, trained=True) if self._flat else []
        listed = set(map(id, parameters_of(self.critic.optimizer)))
        stacks = stacks if all(id(p) in listed for stack in stacks for p in stack) else []
        self._critic_optimizer = optimizer = self._optimizer_for(self.critic.optimizer, stacks)
        trained = optimizer.stacked if isinstance(optimizer, FlatOptimizer) else []
        self._critics = Critics(self.critic, trained)
        stacks = batchable(self.critic_target, trained=False) if self._flat else []
        self._target_critics = Critics(self.critic_target, list(map(stacked, stacks)))
        self._critic_follower = Target(self.critic_target, self.critic, self._flat)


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
