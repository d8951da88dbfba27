"""sb3-contrib's SAC with truncated quantile critics."""

import operator

import sb3_contrib
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from ..learn import tqc
from .algorithm import DeviceChecked
from .sac import FastSoft, SACEngine


class TQCEngine(SACEngine):
    """SAC's update, with TQC's losses."""

    losses_class = tqc.Losses

    def _read_hyper(self) -> tqc.Hyper:
        return tqc.Hyper(**vars(super()._read_hyper()), kept_quantiles=self._kept_quantiles())

    def _kept_quantiles(self) -> int:
        critic = self.model.critic
        dropped = self.model.top_quantiles_to_drop_per_net * critic.n_critics
        return operator.index(critic.quantiles_total - dropped)

    def _can_train(self) -> bool:
        """With no quantile left the loss is a mean of nothing, which has no closed form."""
        return super()._can_train() and self._kept_quantiles() > 0


class TQC(FastSoft, sb3_contrib.TQC, DeviceChecked, OffPolicyAlgorithm):
    """sb3-contrib's TQC, on the fast engine."""

    fast_engine_class = TQCEngine
