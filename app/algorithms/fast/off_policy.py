"""Acting, and serving batches, for DQN, SAC, TD3 and DDPG. SB3's own loop collects for them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from torch import Tensor

from app.algorithms.backends.values import Value, to_host
from app.algorithms.fast.base import FastAlgorithm
from app.algorithms.fast.critics import Critics, Target, batchable, in_stack_order
from app.algorithms.fast.layout import stacked
from app.algorithms.fast.optimizer import FlatOptimizer, parameters_of
from app.algorithms.fast.storage import each, replay_batch


class FastOffPolicy(FastAlgorithm, OffPolicyAlgorithm):
    def _prepare(self) -> None:
        self._stock_buffer &= type(self.replay_buffer).__module__.startswith("stable_baselines3.")
        self._act = self._runner.program(self._runner.compiled(torch.no_grad()(self._choose)))

    def _choose(self, observations: Any, *weights: Tensor) -> Tensor:
        """The actions to explore with, between -1 and 1 if they are continuous."""
        raise NotImplementedError

    def predict(self, observation: Any, *arguments: Any, **named: Any) -> tuple[Any, Any]:
        """The lean path for the call that SB3 makes while it collects; any other is SB3's."""
        collecting = observation is self._last_obs and named == {"deterministic": False}
        if collecting and not arguments and self.backend:
            fast = not self._watched or self._check(updating=False)
            if fast:
                return self._explore(observation), None
        return super().predict(observation, *arguments, **named)

    def _explore(self, observations: Any, *weights: Tensor) -> Any:
        if not self._flat:  # as in SB3's `predict`, users' modules get their mode, and a copy
            self.policy.set_training_mode(False)
            observations = each(np.array, observations)
        actions = to_host(self._act(observations, *weights))
        if isinstance(self.action_space, spaces.Box):
            return self.policy.unscale_action(actions.reshape(-1, *self.action_space.shape))
        return actions

    def _batches(self, count: int, size: int) -> Iterator[Sequence[Value]]:
        for _ in range(count):
            yield replay_batch(
                self.replay_buffer, self._stock_buffer, size, self.gamma, self._vec_normalize_env
            )


class FastActorCritics(FastOffPolicy):
    """What SAC and TD3 share."""

    actor: Any
    critic: Any
    critic_target: Any

    def _vectors(self) -> Iterator[list[Tensor]]:
        yield parameters_of(self.actor.optimizer)
        yield in_stack_order(self.critic)
        yield in_stack_order(self.critic_target)

    def _prepare(self) -> None:
        super()._prepare()
        self._actor_optimizer = self._optimizer_for(self.actor.optimizer)
        stacks = batchable(self.critic, trained=True) if self._flat else []
        listed = set(map(id, parameters_of(self.critic.optimizer)))
        stacks = stacks if all(id(p) in listed for stack in stacks for p in stack) else []
        self._critic_optimizer = optimizer = self._optimizer_for(self.critic.optimizer, stacks)
        trained = optimizer.stacked if isinstance(optimizer, FlatOptimizer) else []
        self._critics = Critics(self.critic, trained)
        stacks = batchable(self.critic_target, trained=False) if self._flat else []
        self._target_critics = Critics(self.critic_target, list(map(stacked, stacks)))
        self._critic_follower = Target(self.critic_target, self.critic, self._flat)
