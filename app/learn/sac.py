"""Soft actor-critic."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from ..jit.optimizer import AnyOptimizer
from ..jit.tape import check_not_nan
from .critics import Batch, Target, lowest, squared_error
from .steps import Observations

METRICS = ("ent_coef", "actor_loss", "critic_loss", "ent_coef_loss")


class Actor(Protocol):
    """The part of SB3's actor that SAC calls."""

    def action_log_prob(self, observations: Observations, /) -> tuple[Tensor, Tensor]:
        """Sample actions (batch, actions), and return them with their log-probabilities."""

    def reset_noise(self) -> None:
        """Draw gSDE's matrix anew."""


@dataclass(frozen=True)
class Hyper:
    """SAC's hyperparameters."""

    tau: float
    target_entropy: float
    use_sde: bool


def sample(actor: Actor, observations: Observations) -> tuple[Tensor, Tensor]:
    """Return actions, and their log-probabilities (batch, 1)."""
    actions, log_probs = actor.action_log_prob(observations)
    return actions, log_probs.reshape(-1, 1)


@dataclass(frozen=True)
class Temperature:
    """The weight of the policy's entropy."""

    tensor: Tensor
    is_logarithm: bool
    optimizer: AnyOptimizer | None

    def value(self) -> Tensor:
        """Return it as it is now, with no gradient."""
        return self.tensor.detach().exp() if self.is_logarithm else self.tensor

    def learn(self, hyper: Hyper, log_probs: Tensor) -> Tensor:
        """Take a step towards the target entropy, and return the loss: 0 if it is not learned."""
        if self.optimizer is None:
            return log_probs.new_zeros(())
        shortfall = log_probs.detach() + hyper.target_entropy
        loss = -(self.tensor * shortfall).mean()
        self.optimizer.differentiate(loss)
        self.optimizer.step()
        return loss


@dataclass(frozen=True)
class Losses:
    """The parts of an update that can be compiled."""

    actor: Actor
    critic: nn.Module
    critic_target: nn.Module

    def of_critics(self, hyper: Hyper, batch: Batch, temperature: Tensor) -> tuple[Tensor, Tensor]:
        """Return the critics' loss, and the log-probabilities of the next actions."""
        with torch.no_grad():
            next_actions, log_probs = sample(self.actor, batch.next_observations)
            next_values = lowest(self.critic_target(batch.next_observations, next_actions))
            targets = batch.rewards + batch.discounts * (next_values - temperature * log_probs)
        values = self.critic(batch.observations, batch.actions)
        return 0.5 * squared_error(values, targets), log_probs

    def of_actor(self, observations: Observations, actions: Tensor, penalties: Tensor) -> Tensor:
        """Return the actor's loss. `penalties` are the log-probabilities times the temperature."""
        return (penalties - lowest(self.critic(observations, actions))).mean()


@dataclass(frozen=True)
class Update:
    """One gradient step of the temperature, the critics and the actor."""

    actor: Actor
    sample: Callable[[Observations], tuple[Tensor, Tensor]]
    critic_loss: Callable[[Hyper, Batch, Tensor], tuple[Tensor, Tensor]]
    actor_loss: Callable[[Observations, Tensor, Tensor], Tensor]
    actor_optimizer: AnyOptimizer
    critic_optimizer: AnyOptimizer
    temperature: Temperature
    target: Target

    def run(self, moves_target: bool, is_seen: bool, hyper: Hyper, *columns: Tensor) -> Tensor:
        """Return the `METRICS`. If `is_seen`, the critics' gradients gain the actor loss's."""
        batch = Batch(*columns)
        if hyper.use_sde:
            self.actor.reset_noise()
        actions, log_probs = self.sample(batch.observations)
        check_not_nan(log_probs)

        temperature = self.temperature.value()
        temperature_loss = self.temperature.learn(hyper, log_probs)

        critic_loss, next_log_probs = self.critic_loss(hyper, batch, temperature)
        check_not_nan(next_log_probs)
        self.critic_optimizer.differentiate(critic_loss)
        self.critic_optimizer.step()

        actor_loss = self.actor_loss(batch.observations, actions, temperature * log_probs)
        self.actor_optimizer.differentiate(actor_loss, self.critic_optimizer if is_seen else None)
        self.actor_optimizer.step()
        if moves_target:
            self.target.update(hyper.tau)
        return torch.stack([temperature.sum(), actor_loss, critic_loss, temperature_loss]).detach()
