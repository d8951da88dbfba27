"""A user's own algorithm, policy and callback."""

from pathlib import Path

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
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
