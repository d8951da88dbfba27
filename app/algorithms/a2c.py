"""Advantage actor-critic."""

from typing import Any

import torch
from stable_baselines3 import A2C
from torch import Tensor

from ..engine.transfer import to_host
from .on_policy import FastOnPolicy, evaluate, standardised


class FastA2C(FastOnPolicy, A2C):
    def _loss(self, *batch: Any) -> tuple[Tensor, Tensor]:
        observations, actions, _, _, advantages, returns = batch
        values, log_probs, entropy_loss = evaluate(self.policy, observations, actions)
        if self.normalize_advantage:
            advantages = standardised(advantages)
        policy_loss = -(advantages * log_probs).mean()
        value_loss = ((values - returns) ** 2).mean()
        loss = self._total_loss(policy_loss, entropy_loss, value_loss)
        return loss, torch.stack([policy_loss, value_loss, entropy_loss])

    def train(self) -> None:
        if not self._check(updating=True):
            return super().train()
        self._begin_training()
        for batch in self._minibatches(None):
            metrics = self._update(*batch)
        self._n_updates += 1
        names = ("policy_loss", "value_loss", "entropy_loss")
        return self._end_training(**dict(zip(names, to_host(metrics), strict=True)))
