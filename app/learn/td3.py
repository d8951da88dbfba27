"""TD3, and DDPG, which is TD3 with one critic, no delay and no target noise."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from ..jit.optimizer import AnyOptimizer
from .critics import Batch, Target, lowest, squared_error
from .steps import Observations


class Critic(Protocol):
    """The part of SB3's critic that TD3 calls."""

    def __call__(self, observations: Observations, actions: Tensor, /) -> Sequence[Tensor]:
        """Return each network's values (batch, 1)."""

    def q1_forward(self, observations: Observations, actions: Tensor, /) -> Tensor:
        """Return the first network's alone."""


@dataclass(frozen=True)
class Hyper:
    """TD3's hyperparameters."""

    tau: float
    target_policy_noise: float
    target_noise_clip: float


@dataclass(frozen=True)
class Losses:
    """The parts of an update that can be compiled."""

    actor: nn.Module
    actor_target: nn.Module
    critic: Critic
    critic_target: nn.Module

    def of_critics(self, hyper: Hyper, batch: Batch) -> Tensor:
        """Return the critics' loss."""
        with torch.no_grad():
            noise = torch.randn_like(batch.actions) * hyper.target_policy_noise
            noise = noise.clamp(-hyper.target_noise_clip, hyper.target_noise_clip)
            next_actions = (self.actor_target(batch.next_observations) + noise).clamp(-1, 1)
            next_values = lowest(self.critic_target(batch.next_observations, next_actions))
            targets = batch.rewards + batch.discounts * next_values
        return squared_error(self.critic(batch.observations, batch.actions), targets)

    def of_actor(self, observations: Observations) -> Tensor:
        """Return the actor's loss."""
        return -self.critic.q1_forward(observations, self.actor(observations)).mean()


@dataclass(frozen=True)
class Update:
    """One gradient step of the critics, and perhaps of the actor."""

    critic_loss: Callable[[Hyper, Batch], Tensor]
    actor_loss: Callable[[Observations], Tensor]
    actor_optimizer: AnyOptimizer
    critic_optimizer: AnyOptimizer
    targets: Sequence[Target]

    def run(self, with_actor: bool, is_seen: bool, hyper: Hyper, *columns: Tensor) -> Tensor:
        """Return the critics' loss and the last loss. The targets move only `with_actor`.

        If `is_seen`, the critics' gradients gain the actor loss's.
        """
        batch = Batch(*columns)
        critic_loss = self.critic_loss(hyper, batch)
        self.critic_optimizer.differentiate(critic_loss)
        self.critic_optimizer.step()
        if not with_actor:
            return torch.stack([critic_loss, critic_loss]).detach()

        actor_loss = self.actor_loss(batch.observations)
        self.actor_optimizer.differentiate(actor_loss, self.critic_optimizer if is_seen else None)
        self.actor_optimizer.step()
        for target in self.targets:
            target.update(hyper.tau)
        return torch.stack([critic_loss, actor_loss]).detach()
