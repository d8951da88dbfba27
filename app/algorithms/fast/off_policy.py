"""Acting, and serving batches, for DQN, SAC, TD3 and DDPG. SB3's own loop collects for them."""

from collections.abc import Iterator
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from torch import Tensor

from app.algorithms.backends.program import Value, to_host
from app.algorithms.fast.base import FastAlgorithm
from app.algorithms.fast.distributions import exploration_weights
from app.algorithms.fast.storage import Replay


class FastOffPolicy(FastAlgorithm, OffPolicyAlgorithm):
    def _prepare(self) -> None:
        self._act = self._program(self.backend.compiled(torch.no_grad()(self._choose)))
        self._replay: Replay | None = None

    def _choose(self, observations: Any, *weights: Tensor) -> Tensor:
        """The actions to explore with, between -1 and 1 if they are continuous."""
        raise NotImplementedError

    def predict(self, observation: Any, *arguments: Any, **named: Any) -> tuple[Any, Any]:
        """The lean path for the call that SB3 makes while it collects; any other is SB3's."""
        if observation is not self._last_obs or arguments or named != {"deterministic": False}:
            return super().predict(observation, *arguments, **named)
        return self._explore(observation), None

    def _explore(self, observations: Any) -> Any:
        weights = exploration_weights(self.actor.action_dist) if self.use_sde else ()
        actions = to_host(self._act(observations, *weights))
        if isinstance(self.action_space, spaces.Box):
            return self.policy.unscale_action(actions.reshape(-1, *self.action_space.shape))
        return actions

    def _batches(self, count: int, size: int) -> Iterator[list[Value]]:
        if self._replay is None or self._replay.buffer is not self.replay_buffer:
            self._replay = Replay(self.replay_buffer, self._vec_normalize_env, self.device)
        self._replay.catch_up(self.num_timesteps)
        for _ in range(count):
            yield self._replay.sample(size, self.gamma)
