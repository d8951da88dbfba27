"""Advantage actor-critic."""

import stable_baselines3 as sb3
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from ..jit.transfer import to_host
from ..learn import a2c
from ..learn.actor_critic import Hyper
from .algorithm import DeviceChecked, FastOnPolicy
from .extra_loss import LossMethod
from .on_policy import OnPolicyEngine


class A2CEngine(OnPolicyEngine):
    """A2C's update."""

    loss_methods = (LossMethod("extra_loss", "policy.optimizer", "loss"),)
    loss = a2c.loss

    def _read_hyper(self) -> Hyper:
        return Hyper(**self._shared_hyper())

    def _train(self, *_: int) -> None:
        """Take one gradient step on the whole rollout."""
        self._begin_training()
        batches = self._minibatches(None)
        if self._pools_advantages():
            [batches] = self._with_moments([batches])
        for batch in batches:
            metrics = self._learn_from(batch)
        self.model._n_updates += 1
        self._end_training(**dict(zip(a2c.METRICS, to_host(metrics), strict=True)))


class A2C(FastOnPolicy, sb3.A2C, DeviceChecked, OnPolicyAlgorithm):
    """SB3's A2C, on the fast engine."""

    fast_engine_class = A2CEngine
