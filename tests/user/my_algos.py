"""A user's own algorithm, policy and callback."""

from pathlib import Path

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.distributions import CategoricalDistribution
from stable_baselines3.common.policies import ActorCriticPolicy


class Loud(PPO):
    def __init__(self, *arguments, volume=1, **named):
        super().__init__(*arguments, **named)
        self.volume = volume

    def train(self):
        super().train()
        self.logger.record("train/volume", self.volume)


class Tinted(ActorCriticPolicy):
    def __init__(self, *arguments, tint, **named):
        super().__init__(*arguments, **named)
        self.tint = tint


class Diary(BaseCallback):
    def __init__(self, path):
        super().__init__()
        self.path, self.rewards = Path(path), 0

    def _on_step(self):
        self.rewards += self.locals["rewards"].sum()
        return True

    def _on_training_end(self):
        self.path.write_text(f"{self.num_timesteps} {self.rewards:g}")


class TwoPhases(PPO):
    def learn(self, total_timesteps, *arguments, **named):
        Path("learned").write_text(str(total_timesteps))
        return super().learn(total_timesteps, *arguments, **named)


class Curious(PPO):
    """It learns to guess the next observation, and is rewarded where it cannot."""

    needs_next_observations = True

    def extra_modules(self):
        size = self.observation_space.shape[0]
        return {"guess": torch.nn.Linear(size, size)}

    def surprise(self, batch):
        return (self.guess(batch.observations) - batch.next_observations).square().mean(1)

    def extra_reward(self, batch):
        return self.surprise(batch)

    def extra_loss(self, batch):
        return self.surprise(batch).mean()


class Fading(Curious):
    """The weight of its loss changes at every update, so Berth gives up recording that."""

    def extra_loss(self, batch):
        return self._current_progress_remaining * self.surprise(batch).mean()


class Tempered(CategoricalDistribution):
    temperature = 1.0

    def proba_distribution(self, action_logits):
        return super().proba_distribution(action_logits / self.temperature)


class Patient(PPO):
    """It cools its distribution, gathers gradients over rollouts, and logs a running mean."""

    def _setup_model(self):
        super()._setup_model()
        self.policy.action_dist = Tempered(2)
        self.rollout_buffer.highest = 0.0

    def train(self):
        buffer = self.rollout_buffer
        [batch] = buffer.get()
        _, log_probs, _ = self.policy.evaluate_actions(batch.observations, batch.actions.flatten())
        buffer.highest = max(buffer.highest, float(buffer.returns.max()))
        (-(batch.returns * log_probs).mean() / buffer.highest).backward()
        self.policy.action_dist.temperature *= 0.9
        self._n_updates += 1
        self.logger.record_mean("train/updates", self._n_updates)
        if self._n_updates % 3 == 0:
            self.policy.optimizer.step()
            self.policy.optimizer.zero_grad()

    def dump_logs(self, iteration=0):
        if iteration % 5 == 0:
            super().dump_logs(iteration)


class Growing(ReplayBuffer):
    def __init__(self, *arguments, **named):
        super().__init__(*arguments, **named)
        self.ends, self.visits = np.zeros(0, int), {}

    def add(self, observations, following, actions, rewards, dones, infos):
        self.ends = np.append(self.ends, np.flatnonzero(dones))
        visits = self.visits.setdefault(int(observations[0, 2] * 20), np.zeros(2))
        visits[actions[0]] += 1
        bonus = 1 / visits.sum() + len(self.ends)
        super().add(observations, following, actions, rewards + bonus, dones, infos)
