"""Networks and losses as researchers write them, for benchmarks.methods."""

from typing import Any

import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

from berth.sb3.ppo import PPO


class Linear(BaseFeaturesExtractor):
    def __init__(self, space: Any) -> None:
        super().__init__(space, 32)
        self.layer = nn.Linear(space.shape[0], 32)

    def forward(self, observations: Tensor) -> Tensor:
        return torch.relu(self.layer(observations))


class Residual(BaseFeaturesExtractor):
    def __init__(self, space: Any) -> None:
        super().__init__(space, 64)
        self.first = nn.Linear(space.shape[0], 64)
        layers = nn.LayerNorm(64), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64)
        self.block = nn.Sequential(*layers)
        self.norm = nn.LayerNorm(64)

    def forward(self, observations: Tensor) -> Any:
        features = self.first(observations)
        return self.norm(features + self.block(features))


class Attention(BaseFeaturesExtractor):
    """Each number of an observation is a token."""

    def __init__(self, space: Any) -> None:
        super().__init__(space, 16 * space.shape[0])
        self.embedding = nn.Linear(1, 16)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)

    def forward(self, observations: Tensor) -> Any:
        return self.layer(self.embedding(observations[..., None])).flatten(1)


class Policy(ActorCriticPolicy):
    def _get_action_dist_from_latent(self, latent_pi: Tensor) -> Any:
        return super()._get_action_dist_from_latent(0.5 * latent_pi)


class Consistent(PPO):  # type: ignore[misc]
    def extra_loss(self, batch: Any) -> Any:
        values = self.policy.predict_values(batch.observations).flatten()
        return 0.1 * (values - batch.old_values).square().mean()


class Reader(BaseCallback):
    """Adds up the rewards, as a logger would."""

    total = 0.0

    def _on_step(self) -> bool:
        self.total += self.locals["rewards"][0]
        return True
