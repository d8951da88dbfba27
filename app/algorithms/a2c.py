"""Advantage actor-critic."""

import stable_baselines3 as sb3
import torch
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor

from ..engine.extra_loss import Hook
from ..engine.transfer import to_host
from .accelerated import AcceleratedOnPolicy, Placed
from .on_policy import OnPolicyEngine, evaluate, standardised


class A2CEngine(OnPolicyEngine):
    """A2C's update."""

    hooks = (Hook("extra_loss", "policy.optimizer", "loss"),)

    def _loss(self, observations: PyTorchObs, *batch: Tensor) -> tuple[Tensor, Tensor]:
        actions, _, _, advantages, returns = batch
        values, log_probs, entropy_loss = evaluate(self.policy, observations, actions)
        if self.normalize_advantage:
            advantages = standardised(advantages)
        policy_loss = -(advantages * log_probs).mean()
        value_loss = ((values - returns) ** 2).mean()
        loss = self._total_loss(policy_loss, entropy_loss, value_loss)
        return loss, torch.stack([policy_loss, value_loss, entropy_loss])

    def _train(self, *_: int) -> None:
        """Take one gradient step on the whole rollout."""
        self._begin_training()
        for batch in self._minibatches(None):
            metrics = (self._differentiate if self._extras else self._update)(*batch)
            if self._extras:
                self._step_on(batch)
        self.model._n_updates += 1
        names = ("policy_loss", "value_loss", "entropy_loss")
        self._end_training(**dict(zip(names, to_host(metrics), strict=True)))


class A2C(AcceleratedOnPolicy, sb3.A2C, Placed, OnPolicyAlgorithm):
    """SB3's A2C, on the fast engine."""

    fast_engine_class = A2CEngine
