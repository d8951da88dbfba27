"""CrossQ: SAC with batch renormalisation in place of target networks, and a delayed actor."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ..jit.optimizer import AnyOptimizer
from ..jit.tape import check_not_nan
from . import sac
from .critics import Batch, lowest, squared_error
from .steps import Observations


class Normalised(Protocol):
    """A network with batch renormalisation."""

    def set_bn_training_mode(self, mode: bool, /) -> None:
        """Choose between each batch's statistics, which are then tracked, and the running ones."""


class Actor(sac.Actor, Normalised, Protocol):
    """The part of sb3-contrib's actor that CrossQ calls."""


class Critic(Normalised, Protocol):
    """The part of sb3-contrib's critic that CrossQ calls."""

    def __call__(self, observations: Tensor, actions: Tensor, /) -> tuple[Tensor, ...]:
        """Return each network's values (batch, 1)."""


@dataclass(frozen=True)
class Update:
    """One gradient step of the critics, and perhaps of the temperature and the actor."""

    actor: Actor
    critic: Critic
    actor_optimizer: AnyOptimizer
    critic_optimizer: AnyOptimizer
    temperature: sac.Temperature

    def run(self, with_actor: bool, is_seen: bool, hyper: sac.Hyper, *columns: Tensor) -> Tensor:
        """Return SAC's `METRICS`, with 0 for a loss that was not computed.

        If `is_seen`, the critics' gradients gain the actor loss's.
        """
        batch = Batch(*columns)
        if hyper.use_sde:
            self.actor.reset_noise()
        temperature = self.temperature.value()
        critic_loss = self._critic_loss(batch, temperature)
        self.critic_optimizer.differentiate(critic_loss)
        self.critic_optimizer.step()
        if not with_actor:
            zero = torch.zeros_like(critic_loss)
            return torch.stack([temperature.sum(), zero, critic_loss, zero]).detach()

        self.actor.set_bn_training_mode(True)
        actions, log_probs = sac.sample(self.actor, batch.observations)
        self.actor.set_bn_training_mode(False)
        check_not_nan(log_probs)
        temperature_loss = self.temperature.learn(hyper, log_probs)
        values = lowest(self.critic(_as_tensor(batch.observations), actions))
        actor_loss = (temperature * log_probs - values).mean()
        self.actor_optimizer.differentiate(actor_loss, self.critic_optimizer if is_seen else None)
        self.actor_optimizer.step()
        return torch.stack([temperature.sum(), actor_loss, critic_loss, temperature_loss]).detach()

    def _critic_loss(self, batch: Batch, temperature: Tensor) -> Tensor:
        """The critics take both ends of the transitions at once, so that they share statistics."""
        self.actor.set_bn_training_mode(False)
        with torch.no_grad():
            next_actions, log_probs = sac.sample(self.actor, batch.next_observations)
        check_not_nan(log_probs)
        ends = [_as_tensor(batch.observations), _as_tensor(batch.next_observations)]
        self.critic.set_bn_training_mode(True)
        values = self.critic(torch.cat(ends), torch.cat([batch.actions, next_actions]))
        self.critic.set_bn_training_mode(False)
        size = len(batch.actions)
        with torch.no_grad():
            next_values = lowest([each[size:] for each in values])
            targets = batch.rewards + batch.discounts * (next_values - temperature * log_probs)
        return 0.5 * squared_error([each[:size] for each in values], targets)


def _as_tensor(observations: Observations) -> Tensor:
    if not isinstance(observations, Tensor):
        raise TypeError("CrossQ takes no dict of observations. Flatten them, or use SAC.")
    return observations
