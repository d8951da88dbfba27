"""sb3-contrib's DQN with quantile regression."""

import sb3_contrib
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from torch import nn

from ..learn import qrdqn
from .algorithm import DeviceChecked
from .dqn import DQNEngine, FastQLearning
from .off_policy import stand_ins_with


class QRDQNEngine(DQNEngine):
    """DQN's update, with the quantile loss."""

    stand_ins = stand_ins_with("n_quantiles")
    loss = staticmethod(qrdqn.loss)

    def _networks(self) -> tuple[nn.Module, nn.Module]:
        return self.model.quantile_net, self.model.quantile_net_target

    def _read_hyper(self) -> qrdqn.Hyper:
        limit = self.model.max_grad_norm
        return qrdqn.Hyper(None if limit is None else float(limit), self.model.n_quantiles)


class QRDQN(FastQLearning, sb3_contrib.QRDQN, DeviceChecked, OffPolicyAlgorithm):
    """sb3-contrib's QRDQN, on the fast engine."""

    fast_engine_class = QRDQNEngine
