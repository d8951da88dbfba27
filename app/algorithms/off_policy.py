"""Acting, and serving batches, for DQN, SAC, TD3 and DDPG. SB3's own loop collects for them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar, SupportsFloat

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.policies import ContinuousCritic
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.utils import polyak_update
from torch import Tensor, nn

from ..engine.base import Engine
from ..engine.buffers import columns_of, each, is_plain, replay_batch, replay_batches
from ..engine.extra_loss import Hook
from ..engine.obstacles import is_from_sb3
from ..engine.optimizer import AnyOptimizer, FlatOptimizer, parameters_of
from ..engine.program import Backend
from ..engine.transfer import Array, Value, as_tensor, to_host
from ..engine.vectors import Stack, joined, stacked

# Observations, actions, rewards, next observations, and the discounts on the next values.
Batch = tuple[PyTorchObs, Tensor, Tensor, PyTorchObs, Tensor]


class OffPolicyEngine(Engine):
    """The base of the off-policy engines: it acts, and samples the replay buffer."""

    replay_buffer: ReplayBuffer

    def _prepare(self) -> None:
        self._stock_buffer &= is_from_sb3(self.replay_buffer)
        act = torch.no_grad()(self._exploration_actions)
        self._act = self._runner.program(self._runner.compiled(act))

    def _exploration_actions(self, observations: PyTorchObs, *weights: Tensor) -> Tensor:
        """Return the actions to explore with, between -1 and 1 if they are continuous."""
        raise NotImplementedError

    def act_to_collect(self) -> Array | None:
        """Return the actions for the model's latest observations, or None if SB3's code must."""
        if self.backend and (not self._watched or self.check(updating=False)):
            return self._explore(self.model._last_obs)
        return None

    def act_on_device(self, observations: PyTorchObs) -> Tensor:
        """Return the actions to explore with, between -1 and 1, without leaving the device."""
        if not self._flat:
            self.policy.set_training_mode(False)
        if self.backend and (not self._watched or self.check(updating=False)):
            return as_tensor(self._act(observations))
        with torch.no_grad():
            return as_tensor(self.policy._predict(observations, deterministic=False))

    def _explore(self, observations: Value, *weights: Tensor) -> Array:
        if not self._flat:  # as in SB3's `predict`, users' modules get their mode, and a copy
            self.policy.set_training_mode(False)
            observations = each(np.array, observations)
        actions = to_host(self._act(observations, *weights))
        if isinstance(space := self.model.action_space, spaces.Box):
            actions = self.model.policy.unscale_action(actions.reshape(-1, *space.shape))
        return actions

    def _batches(self, count: int, size: int) -> Iterator[Sequence[Value]]:
        model = self.model
        undisturbed = self._flat and self._stock_buffer and not self._extras  # by users' code
        if undisturbed and is_plain(model.replay_buffer, model._vec_normalize_env):
            yield from replay_batches(model.replay_buffer, count, size, model.gamma)
            return
        for _ in range(count):
            buffer, normalizer = model.replay_buffer, model._vec_normalize_env
            if self._extras:
                self._samples = buffer.sample(size, env=normalizer)
                yield columns_of(self._samples, model.gamma)
            else:
                yield replay_batch(buffer, self._stock_buffer, size, model.gamma, normalizer)

    def _extra(self, method: str) -> Tensor | None:
        """Return what one of the model's hooks adds for the latest batch, if it has that hook."""
        return self._extras[method](self._samples) if method in self._extras else None


class ActorCriticsEngine(OffPolicyEngine):
    """The base of SAC's and TD3's engines, which train an actor and several critics."""

    actor: Any  # SAC and TD3 each have their own class
    critic: ContinuousCritic
    critic_target: ContinuousCritic

    hooks: ClassVar[Sequence[Hook]] = (
        Hook("extra_critic_loss", "critic.optimizer", "critic_loss"),
        Hook("extra_actor_loss", "actor.optimizer", "actor_loss"),
    )

    def _step_down_if_needed(self) -> None:
        super()._step_down_if_needed()
        if self.backend and self._extras:
            # They come between the steps of one update, and gSDE's noise would not be theirs too.
            slower = None if self.use_sde else Backend()
            self.step_down(slower, f"the update calls your {next(iter(self._extras))}")

    def _end_update(self, read_metrics: Callable[[], dict[str, SupportsFloat]]) -> None:
        """Reading the metrics waits for the device, so a collector there does it now and then."""
        if self.collector:
            self.collector.read_metrics = read_metrics
        self._end_training(**({} if self.collector else read_metrics()))

    def _minimise(self, optimizer: AnyOptimizer, loss: Tensor, hook: str, also: Any = None) -> None:
        """Take one gradient step. For `also`, see `FlatOptimizer.differentiate`."""
        optimizer.differentiate(loss, also)
        optimizer.step(extra=self._extra(hook))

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
        self._critic_updater = TargetUpdater(self.critic_target, self.critic, self._flat)
        self._updates = {
            flags: self._runner.program(partial(self._update, *flags))
            for flags in itertools.product((False, True), repeat=2)
        }

    def _update(self, move_targets: bool, exposed: bool, *batch: Value) -> Tensor:
        """Take one gradient step on a batch, and return the metrics to log.

        If gradients are `exposed` to callbacks, the critics' include the actor loss's, as in SB3.
        """
        raise NotImplementedError


def layer_stacks(critic: ContinuousCritic) -> list[Stack]:
    """Group the same parameter of each Q network. Return nothing unless the networks are alike."""
    networks = critic.q_networks if type(critic) is ContinuousCritic else []
    registered = set(map(id, critic.modules()))

    def outline(network: Any) -> list[object]:
        return [(repr(layer), len(layer._parameters), *layer.children()) for layer in network]

    for network in networks:
        if type(network) is not nn.Sequential or id(network) not in registered:
            return []
        linear = [layer for layer in network if type(layer) is nn.Linear]
        only_linear = len([*network.parameters()]) == 2 * len(linear)  # a weight and a bias each
        if outline(network) != outline(networks[0]) or not only_linear:
            return []
    return list(zip(*(network.parameters() for network in networks), strict=True))


def batchable(critic: ContinuousCritic, *, trained: bool) -> list[Stack]:
    """Return `layer_stacks` if each lies in a row in memory, and none to be `trained` is frozen."""
    stacks = layer_stacks(critic)
    frozen = trained and not all(member.requires_grad for stack in stacks for member in stack)
    return [] if frozen or any(stacked(stack) is None for stack in stacks) else stacks


def in_stack_order(critic: ContinuousCritic) -> list[Tensor]:
    """List the critic's parameters in the order that, once packed, makes it `batchable`."""
    last = [member for stack in layer_stacks(critic) for member in stack]
    apart = set(map(id, last))
    shared = critic.features_extractor.parameters() if critic.share_features_extractor else ()
    apart.update(map(id, shared))
    return [*(p for p in critic.parameters() if id(p) not in apart), *last]


class Critics:
    """Evaluates all of a critic's Q networks at once, with batched matrix products."""

    def __init__(self, critic: Any, tensors: Sequence[Any]) -> None:
        """`tensors` are its `layer_stacks`, each as one tensor. With none, SB3's code is called."""
        self._critic, self._tensors = critic, tensors

    def __call__(self, observations: Value, actions: Tensor, *, first: bool = False) -> Tensor:
        """Return the Q values, shaped (critics, batch, 1); with `first`, only the first one's."""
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
    """Return the sum of the critics' mean squared errors."""
    return (values - targets).square().sum() / len(targets)


class TargetUpdater:
    """Moves a target network towards its source by Polyak averaging."""

    def __init__(self, target: nn.Module, source: nn.Module, flat: bool) -> None:
        self._target, self._source = target, source
        pairs = zip(target.parameters(), source.parameters(), strict=True)
        # The order only decides how many operations it takes.
        self._runs = joined(sorted(pairs, key=lambda pair: pair[0].data_ptr())) if flat else None

    def update(self, tau: float) -> None:
        """Move the target's parameters the fraction `tau` of the way to the source's."""
        if self._runs is None:
            polyak_update(self._source.parameters(), self._target.parameters(), tau)
            return
        for target, source in self._runs:
            target.lerp_(source, tau)


def _linear(weights: Tensor, biases: Tensor, x: Tensor) -> Tensor:
    if x.is_cpu or 1 not in (*weights.shape[1:], x.shape[2]):
        return torch.baddbmm(biases, weights, x)
    # This product or its gradient is an outer one, which torch on CUDA needs a C compiler for.
    return (weights.unsqueeze(3) * x.unsqueeze(1)).sum(2) + biases
