"""Features extractors as a user would write them."""

import time
from pathlib import Path

import torch
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor
from torch import nn


class Tidy(BaseFeaturesExtractor):
    def __init__(self, space, features_dim=8):
        super().__init__(space, features_dim)
        self.layer = nn.Linear(space.shape[0], features_dim)
        self.register_buffer("scale", torch.ones(1))
        self.shortcuts = [self.layer, nn.ReLU()]  # an alias, and no state

    def forward(self, observations):
        return self.layer(observations) * self.scale


class Untidy(Tidy):
    def __init__(self, space):
        super().__init__(space)
        self.blocks = [nn.Linear(8, 8)]
        self.offset = torch.zeros(8)
        self.tables = {"deep": [{"mask": torch.ones(8)}]}

    def forward(self, observations):
        return self.blocks[0](super().forward(observations)) + self.offset


class Normed(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 8)
        self.frozen = nn.Linear(space.shape[0], 8).requires_grad_(False)
        self.unused = nn.Linear(1, 1)
        self.layers = nn.Sequential(nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 8))

    def forward(self, observations):
        return self.layers(self.frozen(observations))


class Rotting(Tidy):
    """Its gradient turns to NaN after a while."""

    calls = 0

    def forward(self, observations):
        Rotting.calls += self.training
        return super().forward(observations) * (
            float("nan") if Rotting.calls > 35 and self.training else 1
        )


class Slow(Tidy):
    """Its third minibatch takes minutes."""

    calls = 0

    def forward(self, observations):
        Slow.calls += self.training
        if Slow.calls == 3:
            Path("updating").touch()
            time.sleep(300)
        return super().forward(observations)


class Branching(FlattenExtractor):
    def forward(self, observations):
        return observations if observations.numpy().sum() > 0 else -observations


class Noisy(FlattenExtractor):
    def forward(self, observations):
        return observations + torch.randn_like(observations)
