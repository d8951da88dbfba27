"""Deep Q-learning."""

from collections.abc import Sequence

import numpy as np
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import PyTorchObs, ReplayBufferSamples
from torch import Tensor

from ..engine.distributions import pick
from ..engine.extra_loss import Hook, adds_nothing
from ..engine.obstacles import Parts
from ..engine.transfer import Array, Value, rows_to_host
from .accelerated import AcceleratedOffPolicy, Placed
from .off_policy import Batch, OffPolicyEngine


class DQNEngine(OffPolicyEngine):
    """DQN's update."""

    hooks = (Hook("extra_loss", "policy.optimizer", "loss"),)

    def read_parts(self) -> Sequence[object]:
        model, policy = self.model, self.model.policy
        own = policy, model.q_net, model.q_net_target, model.replay_buffer, policy.optimizer
        return *own, *policy._modules.values()

    def parts(self) -> Parts:
        aliases = {"q_net": self.q_net, "q_net_target": self.q_net_target}
        networks, optimizers = [self.policy, self.q_net], [self.policy.optimizer]
        targets = [self.q_net_target]
        return Parts(self.policy, networks, self.replay_buffer, optimizers, aliases, targets)

    def _prepare(self) -> None:
        super()._prepare()
        self._optimizer = self._optimizer_for(self.policy.optimizer)
        self._compiled_loss = self._runner.compiled(self._loss)
        self._differentiate = self._runner.program(self._gradient)
        self._update = self._runner.program(self._minimise)

    def _exploration_actions(self, observations: PyTorchObs, *weights: Tensor) -> Tensor:
        values: Tensor = self.q_net(observations)
        return values.argmax(1)

    def _explore(self, observations: Value, *weights: Tensor) -> Array:
        model = self.model
        if np.random.rand() < model.exploration_rate:
            return np.array([model.action_space.sample() for _ in range(model.n_envs)])
        return super()._explore(observations)

    def _loss(self, batch: Batch) -> Tensor:
        observations, actions, rewards, next_observations, discounts = batch
        with torch.no_grad():
            best = self.q_net_target(next_observations).amax(1, keepdim=True)
        values = pick(self.q_net(observations), actions)[:, None]
        errors: Tensor = values - (rewards + discounts * best)
        slopes = errors.detach().clamp(-1, 1)
        return (slopes * (errors - 0.5 * slopes)).mean()  # the Huber loss

    def _gradient(self, *batch: Value) -> Tensor:
        loss = self._compiled_loss(batch)
        self._optimizer.differentiate(loss)
        return loss.detach()

    def _minimise(self, *batch: Value) -> Tensor:
        loss = self._gradient(*batch)
        self._optimizer.step(self.max_grad_norm)
        return loss

    def _train(self, *arguments: int) -> None:
        """Update the Q network on each of `gradient_steps` batches."""
        gradient_steps, batch_size = arguments
        self._begin_training()
        losses = []
        for batch in self._batches(gradient_steps, batch_size):
            losses.append((self._differentiate if self._extras else self._update)(*batch))
            if self._extras:
                self._optimizer.step(self.max_grad_norm, self._extra("extra_loss"))
        self.model._n_updates += gradient_steps
        self._end_training(loss=rows_to_host(losses).mean())


class DQN(AcceleratedOffPolicy, sb3.DQN, Placed, OffPolicyAlgorithm):
    """SB3's DQN, on the fast engine."""

    fast_engine_class = DQNEngine

    @adds_nothing
    def extra_loss(self, batch: ReplayBufferSamples) -> Tensor | float:
        """Override this to add a scalar to the loss of each batch."""
        return 0.0
