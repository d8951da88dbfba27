"""Advantage actor-critic."""

import torch
from stable_baselines3 import A2C
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor

from ..engine.transfer import to_host
from .on_policy import FastOnPolicy, evaluate, standardised


class FastA2C(FastOnPolicy, A2C):
    """SB3's A2C on the fast engine."""

    def _loss(self, observations: PyTorchObs, *batch: Tensor) -> tuple[Tensor, Tensor]:
        actions, _, _, advantages, returns = batch
        values, log_probs, entropy_loss = evaluate(self.policy, observations, actions)
        if self.normalize_advantage:
            advantages = standardised(advantages)
        policy_loss = -(advantages * log_probs).mean()
        value_loss = ((values - returns) ** 2).mean()
        loss = self._total_loss(policy_loss, entropy_loss, value_loss)
        return loss, torch.stack([policy_loss, value_loss, entropy_loss])

    def train(self) -> None:
        """Take one gradient step on the whole rollout."""
        if not self._check(updating=True):
            return super().train()
        self._begin_training()
        for batch in self._minibatches(None):
            metrics = self._update(*batch)
        self._n_updates += 1
        names = ("policy_loss", "value_loss", "entropy_loss")
        return self._end_training(**dict(zip(names, to_host(metrics), strict=True)))
