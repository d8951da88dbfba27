"""TD3, and DDPG, which SB3 defines as TD3 with one critic, no delay and no target noise."""

from functools import partial
from typing import Any

import torch
from stable_baselines3 import DDPG, TD3
from torch import Tensor

from app.algorithms.backends.program import rows_to_host
from app.algorithms.fast.critics import (
    Critics,
    follow,
    layer_stacks,
    shared_parameters,
    squared_error,
)
from app.algorithms.fast.off_policy import FastOffPolicy


class FastTD3(FastOffPolicy, TD3):
    actor: Any

    def _prepare(self) -> None:
        super()._prepare()
        self._actor_optimizer = self._flatten(self.actor.optimizer)
        self._critic_optimizer = self._flatten(
            self.critic.optimizer, layer_stacks(self.critic), shared_parameters(self.critic)
        )
        self._critics = Critics(self.critic, self._critic_optimizer.stacked)
        self._targets = Critics(self.critic_target)
        self._losses = [*map(self.backend.compiled, (self._critic_loss, self._actor_loss))]
        self._updates = [self._program(partial(self._update, flag)) for flag in (False, True)]

    def _choose(self, observations: Any, *weights: Tensor) -> Tensor:
        actions: Tensor = self.actor(observations)
        return actions

    def _critic_loss(self, *batch: Any) -> Tensor:
        observations, actions, rewards, next_observations, discounts = batch
        with torch.no_grad():
            noise = torch.randn(actions.shape, device=self.device) * self.target_policy_noise
            noise = noise.clamp(-self.target_noise_clip, self.target_noise_clip)
            next_actions = (self.actor_target(next_observations) + noise).clamp(-1, 1)
            targets = rewards + discounts * self._targets(next_observations, next_actions).amin(0)
        return squared_error(self._critics(observations, actions), targets)

    def _actor_loss(self, *batch: Any) -> Tensor:
        return -self._critics(batch[0], self.actor(batch[0]), for_actor=True, first=True).mean()

    def _update(self, with_actor: bool, *batch: Any) -> Tensor:
        critic_loss_of, actor_loss_of = self._losses
        losses = [critic_loss_of(*batch)]
        self._critic_optimizer.minimise(losses[0])
        if with_actor:
            losses.append(actor_loss_of(*batch))
            self._actor_optimizer.minimise(losses[1])
            follow(self.critic_target, self.critic, self.tau)
            follow(self.actor_target, self.actor, self.tau)
        return torch.stack([losses[0], losses[-1]]).detach()

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        self._begin_training()
        figures, with_actor = [], []
        for batch in self._batches(gradient_steps, batch_size):
            self._n_updates += 1
            with_actor.append(self._n_updates % self.policy_delay == 0)
            figures.append(self._updates[with_actor[-1]](*batch))
        critic_losses, actor_losses = rows_to_host(figures).T
        self._record(critic_loss=critic_losses.mean())
        if any(with_actor):
            self._record(actor_loss=actor_losses[with_actor].mean())


class FastDDPG(FastTD3, DDPG):
    pass
