"""PQN: Q-learning on parallel envs, with LayerNorm and Q(lambda) returns.

It has no replay buffer and no target network. See docs/your-own-method.md.
"""

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import create_mlp
from torch import nn


class QPolicy(BasePolicy):
    def __init__(self, observation_space, action_space, net_arch=(128, 128)):
        super().__init__(observation_space, action_space)
        sizes = observation_space.shape[0], int(action_space.n)
        self.q = nn.Sequential(*create_mlp(*sizes, net_arch, post_linear_modules=[nn.LayerNorm]))

    def forward(self, observations):
        return self.q(observations.float())

    def _predict(self, observations, deterministic=True):
        return self(observations).argmax(1)


class PQN(BaseAlgorithm):
    policy_aliases = {"MlpPolicy": QPolicy}  # noqa: RUF012

    def __init__(
        self, policy, env, learning_rate=1e-3, n_steps=32, gamma=0.99, q_lambda=0.65,
        _init_setup_model=True, **given,
    ):  # fmt: skip
        given |= {"support_multi_env": True, "supported_action_spaces": (spaces.Discrete,)}
        super().__init__(policy, env, learning_rate, **given)
        self.n_steps, self.gamma, self.q_lambda = n_steps, gamma, q_lambda
        if _init_setup_model:
            self._setup_model()

    def _setup_model(self):
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        policy = self.policy_class(self.observation_space, self.action_space, **self.policy_kwargs)
        self.policy = policy.to(self.device)
        self.policy.optimizer = torch.optim.Adam(self.policy.parameters())

    def learn(self, total_timesteps, callback=None):
        total_timesteps, callback = self._setup_learn(total_timesteps, callback)
        callback.on_training_start(locals(), globals())
        while self.num_timesteps < total_timesteps:
            callback.on_rollout_start()
            rollout = self.collect(callback)
            if rollout is None:
                break
            callback.on_rollout_end()
            self._update_current_progress_remaining(self.num_timesteps, total_timesteps)
            self.train(*(torch.as_tensor(np.concatenate(c), device=self.device) for c in rollout))
        callback.on_training_end()
        return self

    @torch.no_grad()
    def q_values(self, observations):
        return self.policy(self.policy.obs_to_tensor(observations)[0]).cpu().numpy()

    def collect(self, callback):
        epsilon = max(0.05, 1 - 5 * self.num_timesteps / self._total_timesteps)
        steps, q = [], self.q_values(self._last_obs)
        for _ in range(self.n_steps):
            random = np.random.randint(self.action_space.n, size=self.n_envs)
            actions = np.where(np.random.rand(self.n_envs) < epsilon, random, q.argmax(1))
            new_obs, rewards, dones, infos = self.env.step(actions)
            self.num_timesteps += self.n_envs
            self._update_info_buffer(infos, dones)
            callback.update_locals(locals())
            if not callback.on_step():
                return None
            q = self.q_values(new_obs)
            values = q.max(1) * ~dones
            for i, info in enumerate(infos):
                if info.get("TimeLimit.truncated"):
                    values[i] = self.q_values(info["terminal_observation"]).max()
            steps.append((self._last_obs, actions, rewards, dones, values))
            self._last_obs = new_obs
        returns = [values]
        for _, _, rewards, dones, values in reversed(steps):
            ahead = values + self.q_lambda * ~dones * (returns[0] - values)
            returns.insert(0, rewards + self.gamma * ahead)
        return [step[0] for step in steps], [step[1] for step in steps], returns[:-1]

    def train(self, observations, actions, returns):
        self._update_learning_rate(self.policy.optimizer)
        for _ in range(2):
            for rows in torch.randperm(len(actions)).chunk(4):
                chosen = self.policy(observations[rows]).gather(1, actions[rows, None])[:, 0]
                loss = nn.functional.mse_loss(chosen, returns[rows].float())
                self.policy.optimizer.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(self.policy.parameters(), 10)
                self.policy.optimizer.step()
        self.logger.record("train/loss", loss.item())
