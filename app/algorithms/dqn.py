"""Deep Q-learning."""

from collections.abc import Sequence

import numpy as np
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor
from torch.nn import functional

from ..engine.distributions import pick
from ..engine.guards import Parts
from ..engine.transfer import Array, Value, rows_to_host
from .off_policy import Batch, FastOffPolicy


class FastDQN(FastOffPolicy, DQN):
    """SB3's DQN on the fast engine."""

    def read_parts(self) -> Sequence[object]:
        policy = self.policy
        own = policy, self.q_net, self.q_net_target, self.replay_buffer, policy.optimizer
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
        self._update = self._runner.program(self._minimise)

    def _exploration_actions(self, observations: PyTorchObs, *weights: Tensor) -> Tensor:
        values: Tensor = self.q_net(observations)
        return values.argmax(1)

    def _explore(self, observations: Value, *weights: Tensor) -> Array:
        if np.random.rand() < self.exploration_rate:
            return np.array([self.action_space.sample() for _ in range(self.n_envs)])
        return super()._explore(observations)

    def _loss(self, batch: Batch) -> Tensor:
        observations, actions, rewards, next_observations, discounts = batch
        with torch.no_grad():
            best = self.q_net_target(next_observations).amax(1, keepdim=True)
        values = pick(self.q_net(observations), actions)[:, None]
        targets = rewards + discounts * best
        return functional.smooth_l1_loss(values, targets, reduction="none").mean()

    def _minimise(self, *batch: Value) -> Tensor:
        loss = self._compiled_loss(batch)
        self._optimizer.differentiate(loss)
        self._optimizer.step(self.max_grad_norm)
        return loss.detach()

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Update the Q network on each of `gradient_steps` batches."""
        if not self._check(updating=True):
            return super().train(gradient_steps, batch_size)
        self._begin_training()
        losses = [self._update(*batch) for batch in self._batches(gradient_steps, batch_size)]
        self._n_updates += gradient_steps
        return self._end_training(loss=rows_to_host(losses).mean())
