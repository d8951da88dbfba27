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


class Double(Tidy):
    def __init__(self, space):
        super().__init__(space)
        self.layer.double()

    def forward(self, observations):
        return self.layer(observations.double()).float()


class SpareHead(Tidy):
    """Such as a pretrained decoder, which the loss never touches."""

    def __init__(self, space):
        super().__init__(space)
        self.head = nn.Linear(8, 8)


class Alternating(SpareHead):
    """Its head gets a gradient on some calls only."""

    calls = 0

    def forward(self, observations):
        self.calls += 1
        features = super().forward(observations)
        return features if self.calls % 3 else self.head(features)


class Fading(Tidy):
    gain = 1.0

    def forward(self, observations):
        self.gain *= 0.98
        return super().forward(observations) * self.gain


class Renormed(Tidy):
    """Keeps its weights small, by giving them new memory on every call."""

    def forward(self, observations):
        self.layer.weight.data = self.layer.weight.data.renorm(2, 0, 0.5)
        return super().forward(observations)


class InPlace(Tidy):
    def forward(self, observations):
        observations.data.mul_(0.5)
        return super().forward(observations)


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


class ByLength(FlattenExtractor):
    def forward(self, observations):
        return observations.view(len(observations), -1)


class OneSize(FlattenExtractor):
    def forward(self, observations):
        return observations.view(int(observations.shape[0]), -1)


class Tiring(Tidy):
    """It acts as a function of its tensors, and counts only in training."""

    calls = 0

    def forward(self, observations):
        if self.training:
            self.calls += 1
        return super().forward(observations) * (1 + self.calls % 2)
