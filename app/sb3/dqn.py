"""Deep Q-learning."""

from collections.abc import Sequence
from functools import partial
from typing import ClassVar

import numpy as np
import stable_baselines3 as sb3
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from torch import Tensor, nn

from ..jit.transfer import rows_to_host
from ..learn import dqn
from ..learn.critics import Batch
from ..learn.steps import GradientStep, Loss
from ..trees import Array, Tree
from .algorithm import DeviceChecked, FastOffPolicy
from .extra_loss import LossMethod
from .off_policy import OffPolicyEngine, mean_of, stand_ins_with
from .overrides import adds_nothing
from .support import Parts


class DQNEngine(OffPolicyEngine):
    """DQN's update."""

    stand_ins = stand_ins_with("max_grad_norm")
    loss_methods = (LossMethod("extra_loss", "policy.optimizer", "loss"),)
    loss: ClassVar[Loss] = staticmethod(dqn.loss)  # which takes the two networks first

    def parts(self) -> Parts:
        model = self.model
        network, target = self._networks()
        networks = [model.policy, network, target]
        return Parts(networks, [model.policy.optimizer], model.replay_buffer, [target])

    def _read_parts(self) -> Sequence[object]:
        policy = self.model.policy
        return policy, *self._networks(), policy.optimizer, self.model.replay_buffer

    def _networks(self) -> tuple[nn.Module, nn.Module]:
        """Return the network that learns, and its target."""
        return self.model.q_net, self.model.q_net_target

    def _read_hyper(self) -> object:
        return dqn.Hyper(float(self.model.max_grad_norm))

    def _prepare(self) -> None:
        super()._prepare()
        loss = self.jit.compiled(partial(self.loss, *self._networks()))
        optimizer = self._optimizer_for(self.model.policy.optimizer)
        self._prepare_gradient_step(GradientStep(loss, optimizer, Batch._fields))

    def _actions_for(self, observations: Tree) -> Array:
        model = self.model
        if np.random.rand() < model.exploration_rate:
            return np.array([model.action_space.sample() for _ in range(model.n_envs)])
        return super()._actions_for(observations)

    def end_step_of_rank(self) -> None:
        """SB3 divides the interval between the target's updates by its own count of envs."""
        model = self.model
        interval = model.target_update_interval
        share = model.target_update_interval = interval // self.n_ranks
        model._on_step()
        if model.target_update_interval == share:  # or else a subclass has changed it
            model.target_update_interval = interval

    def _train(self, *arguments: int) -> None:
        """Update the Q network on each of `gradient_steps` batches."""
        gradient_steps, batch_size = arguments
        self._begin_training()
        losses = [self._learn_from(batch) for batch in self._batches(gradient_steps, batch_size)]
        self.model._n_updates += gradient_steps
        self._end_training(loss=mean_of(rows_to_host(losses)))


class FastQLearning(FastOffPolicy):
    """What DQN and QRDQN share."""

    @adds_nothing
    def extra_loss(self, batch: ReplayBufferSamples) -> Tensor | float:
        """Override this to add a scalar to the loss of each batch."""
        return 0.0


class DQN(FastQLearning, sb3.DQN, DeviceChecked, OffPolicyAlgorithm):
    """SB3's DQN, on the fast engine."""

    fast_engine_class = DQNEngine
