"""Algorithms of a user's own. Those built on PQN need the manual's pqn.py beside them."""

from collections import deque

import numpy as np
import torch
from pqn import PQN, QPolicy
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.dqn.policies import DQNPolicy


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


class Reinforce(OnPolicyAlgorithm):
    policy_aliases = {"MlpPolicy": ActorCriticPolicy}  # noqa: RUF012

    def __init__(self, policy, env, n_steps=16, **given):
        super().__init__(policy, env, 1e-3, n_steps, 0.9, 1.0, 0, 0, 1, False, -1, **given)

    def train(self):
        for batch in self.rollout_buffer.get():
            log_probs = self.policy.evaluate_actions(batch.observations, batch.actions.flatten())[1]
            descend(self.policy.optimizer, -(log_probs * batch.returns).mean())


class Greedy(OffPolicyAlgorithm):
    policy_aliases = {"MlpPolicy": DQNPolicy}  # noqa: RUF012

    def __init__(self, policy, env, _init_setup_model=True, **given):
        super().__init__(policy, env, 1e-3, support_multi_env=True, sde_support=False, **given)
        if _init_setup_model:
            self._setup_model()

    def train(self, gradient_steps, batch_size):
        batch = self.replay_buffer.sample(8)
        chosen = self.policy.q_net(batch.observations).gather(1, batch.actions)
        descend(self.policy.optimizer, (chosen - batch.rewards).square().mean())


class Masked(MaskablePPO):
    pass


class Wrapped(PPO):
    def learn(self, total_timesteps, callback):
        return super().learn(total_timesteps, callback)


class Dropping(QPolicy):
    def forward(self, observations):
        return super().forward(torch.nn.functional.dropout(observations, 0.2, self.training))


class Hoarder(PQN):
    """It has state under names that mean something else in SB3, and resets the envs itself."""

    def _setup_model(self):
        super()._setup_model()
        self.weights, self.replay_buffer, self.rollout_buffer = np.ones(1), deque(maxlen=3), []

    def learn(self, total_timesteps, callback=None):
        total_timesteps, callback = self._setup_learn(total_timesteps, callback)
        callback.on_training_start(locals(), globals())
        self._last_obs = self.env.reset()
        while self.num_timesteps < total_timesteps:
            self.weights *= 0.99
            callback.on_rollout_start()
            self.replay_buffer.append(self.collect(callback))
            callback.on_rollout_end()
            self.rollout_buffer.append(np.random.rand())
            seen, actions, returns = map(np.concatenate, self.replay_buffer[0])
            returns = returns * self.weights + sum(self.rollout_buffer)
            self.train(*map(torch.as_tensor, (seen, actions, returns)))
        return self


class Counting(PQN):
    def learn(self, total_timesteps, callback=None):
        total_timesteps, callback = self._setup_learn(total_timesteps, callback)
        callback.on_training_start(locals(), globals())
        scale = np.ones(1)
        for _ in range(total_timesteps // (self.n_steps * self.n_envs)):
            callback.on_rollout_start()
            seen, actions, returns = map(np.concatenate, self.collect(callback))
            callback.on_rollout_end()
            scale *= 0.9
            self.train(*map(torch.as_tensor, (seen, actions, returns * scale)))
        return self


class Silent(PQN):
    def learn(self, total_timesteps, callback=None):
        return super().learn(total_timesteps)


class Planning(PQN):
    def predict(self, *arguments, **named):
        return 1 - super().predict(*arguments, **named)[0], None


class Drifting(PQN):
    """As with a normaliser on the algorithm, its policy is right only until it has learnt."""

    def predict(self, *arguments, **named):
        return super().predict(*arguments, **named)[0] + bool(self.num_timesteps), None


class Demanding(PQN):
    def __init__(self, policy, env, depth, **given):
        super().__init__(policy, env, **given)


class Unbuilt(PQN):
    def _setup_model(self):
        pass
