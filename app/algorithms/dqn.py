"""Deep Q-learning."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import stable_baselines3 as sb3
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from torch import Tensor

from ..engine.extra_loss import Hook, adds_nothing
from ..engine.support import Parts, StandIns
from ..jit.transfer import Array, Value, rows_to_host
from ..learn import dqn
from ..learn.steps import GradientStep
from .accelerated import AcceleratedOffPolicy, Placed
from .off_policy import PREDICTING, OffPolicyEngine


class DQNEngine(OffPolicyEngine):
    """DQN's update."""

    stand_ins = StandIns("predict", ("max_grad_norm",), PREDICTING)
    hooks = (Hook("extra_loss", "policy.optimizer", "loss"),)

    def parts(self) -> Parts:
        model = self.model
        networks = [model.policy, model.q_net, model.q_net_target]
        return Parts(networks, [model.policy.optimizer], model.replay_buffer, [model.q_net_target])

    def _read_parts(self) -> Sequence[object]:
        model = self.model
        policy = model.policy
        return policy, model.q_net, model.q_net_target, policy.optimizer, model.replay_buffer

    def _read_hyper(self) -> dqn.Hyper:
        return dqn.Hyper(float(self.model.max_grad_norm))

    def _prepare(self) -> None:
        super()._prepare()
        model = self.model
        loss = self.jit.compiled(partial(dqn.loss, model.q_net, model.q_net_target))
        self._prepare_gradient_step(GradientStep(loss, self._optimizer_for(model.policy.optimizer)))

    def _actions_for(self, observations: Value) -> Array:
        model = self.model
        if np.random.rand() < model.exploration_rate:
            return np.array([model.action_space.sample() for _ in range(model.n_envs)])
        return super()._actions_for(observations)

    def _train(self, *arguments: int) -> None:
        """Update the Q network on each of `gradient_steps` batches."""
        gradient_steps, batch_size = arguments
        self._begin_training()
        losses = []
        for batch in self._batches(gradient_steps, batch_size):
            if self._extras:
                losses.append(self._differentiate(*batch))
                self._step_with_extra(batch, self._samples)
            else:
                losses.append(self._minimise(*batch))
        self.model._n_updates += gradient_steps
        self._end_training(loss=rows_to_host(losses).mean())


class DQN(AcceleratedOffPolicy, sb3.DQN, Placed, OffPolicyAlgorithm):
    """SB3's DQN, on the fast engine."""

    fast_engine_class = DQNEngine

    @adds_nothing
    def extra_loss(self, batch: ReplayBufferSamples) -> Tensor | float:
        """Override this to add a scalar to the loss of each batch."""
        return 0.0
