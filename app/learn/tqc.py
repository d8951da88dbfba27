"""Truncated quantile critics: SAC, with critics that give (batch, critics, quantiles)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from . import sac
from .critics import Batch
from .quantiles import quantile_huber
from .steps import Observations


@dataclass(frozen=True)
class Hyper(sac.Hyper):
    """TQC's hyperparameters."""

    kept_quantiles: int  # the lowest of all the target critics' together


class Losses(sac.Losses):
    """The parts of an update that can be compiled."""

    def of_critics(
        self, hyper: sac.Hyper, batch: Batch, temperature: Tensor
    ) -> tuple[Tensor, Tensor]:
        assert isinstance(hyper, Hyper)
        with torch.no_grad():
            next_actions, log_probs = sac.sample(self.actor, batch.next_observations)
            pooled = self.critic_target(batch.next_observations, next_actions).flatten(1)
            kept = pooled.sort().values[:, : hyper.kept_quantiles]
            targets = batch.rewards + batch.discounts * (kept - temperature * log_probs)
        return quantile_huber(self.critic(batch.observations, batch.actions), targets), log_probs

    def of_actor(self, observations: Observations, actions: Tensor, penalties: Tensor) -> Tensor:
        values: Tensor = self.critic(observations, actions)
        return penalties.mean() - values.mean()
