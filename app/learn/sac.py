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


@dataclass(frozen=True)
class Losses:
    """The parts of an update that can be compiled."""

    actor: Actor
    critic: nn.Module
    critic_target: nn.Module

    def sample(self, observations: Observations) -> tuple[Tensor, Tensor]:
        """Return actions, and their log-probabilities (batch, 1)."""
        actions, log_probs = self.actor.action_log_prob(observations)
        return actions, log_probs.reshape(-1, 1)

    def of_critics(self, batch: Batch, temperature: Tensor) -> tuple[Tensor, Tensor]:
        """Return the critics' loss, and the log-probabilities of the next actions."""
        with torch.no_grad():
            next_actions, log_probs = self.sample(batch.next_observations)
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
    critic_loss: Callable[[Batch, Tensor], tuple[Tensor, Tensor]]
    actor_loss: Callable[[Observations, Tensor, Tensor], Tensor]
    actor_optimizer: AnyOptimizer
    critic_optimizer: AnyOptimizer
    temperature_optimizer: AnyOptimizer | None
    temperature: Tensor  # its logarithm, if it has an optimiser
    target: Target

    def run(self, moves_target: bool, is_seen: bool, hyper: Hyper, *columns: Tensor) -> Tensor:
        """Return the `METRICS`. If `is_seen`, the critics' gradients gain the actor loss's."""
        batch = Batch(*columns)
        if hyper.use_sde:
            self.actor.reset_noise()
        actions, log_probs = self.sample(batch.observations)
        check_not_nan(log_probs)

        if self.temperature_optimizer:
            temperature = self.temperature.detach().exp()
            shortfall = log_probs.detach() + hyper.target_entropy
            temperature_loss = -(self.temperature * shortfall).mean()
            self.temperature_optimizer.differentiate(temperature_loss)
            self.temperature_optimizer.step()
        else:
            temperature = self.temperature
            temperature_loss = temperature.sum()

        critic_loss, next_log_probs = self.critic_loss(batch, temperature)
        check_not_nan(next_log_probs)
        self.critic_optimizer.differentiate(critic_loss)
        self.critic_optimizer.step()

        actor_loss = self.actor_loss(batch.observations, actions, temperature * log_probs)
        self.actor_optimizer.differentiate(actor_loss, self.critic_optimizer if is_seen else None)
        self.actor_optimizer.step()
        if moves_target:
            self.target.update(hyper.tau)
        return torch.stack([temperature.sum(), actor_loss, critic_loss, temperature_loss]).detach()
