"""Layers as researchers write them. Each keeps the shape (batch, WIDTH).

Those that are functions of their tensors must be recorded. The others must run as Python.
"""

import collections
import dataclasses
import enum
import functools
import itertools
import math
import random
import time
import types

import numpy as np
import torch
import torch.nn.functional as F
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

WIDTH = 8
PURE, IMPURE = {}, {}
SETTINGS = {}  # a global that layers read, and some write


def reset_globals():
    global CALLS
    CALLS = 0
    SETTINGS.update(gain=0.9, calls=0)
    CountsOnItsClass.calls = 0
    KeepsADefault.forward.__defaults__[0].clear()


def pure(kind):
    return PURE.setdefault(kind.__name__, kind)


def impure(kind):
    return IMPURE.setdefault(kind.__name__, kind)


class Stack(BaseFeaturesExtractor):
    def __init__(self, space, names):
        super().__init__(space, WIDTH)
        self.first = nn.Linear(space.shape[0], WIDTH)
        self.layers = nn.ModuleList([(PURE | IMPURE)[name]() for name in names])

    def forward(self, observations):
        x = self.first(observations)
        for layer in self.layers:
            x = layer(x).tanh()
        return x


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.gain = 0.9
        self.make()

    def make(self):
        pass

    def meddle(self):
        """Change what it reads, as a callback may."""
        self.gain *= 0.9


@pure
class Residual(Layer):
    def make(self):
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x):
        assert x.shape[1] == WIDTH, f"got {x.shape}"
        return x + self.gain * F.gelu(self.linear(self.norm(x)))


@pure
class Dropped(Layer):
    def make(self):
        self.dropout = nn.Dropout(0.2)

    def forward(self, x):
        x = self.dropout(self.linear(x))
        return x + 0.1 * torch.randn_like(x) if self.training else x

    def meddle(self):
        self.dropout.p = 0.4


@pure
class BatchNormed(Layer):
    def make(self):
        self.norm = nn.BatchNorm1d(WIDTH)

    def forward(self, x):
        return self.norm(x.sin()) + x


@pure
class Embedded(Layer):
    def make(self):
        self.table = nn.Embedding(WIDTH, WIDTH)

    def forward(self, x):
        which = x.detach().argmax(1)
        return x + self.table(which) + F.one_hot(which, WIDTH) * self.gain


@pure
class Attending(Layer):
    def make(self):
        self.block = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.1, batch_first=True)

    def forward(self, x):
        return x + self.block(x.view(len(x), -1, 4)).flatten(1)


@pure
class AttendingByHand(Layer):
    def forward(self, x):
        q, k = (each.reshape(-1, 4, 2) for each in (self.linear(x), x))
        scores = q @ k.transpose(1, 2) / np.sqrt(k.size(-1))
        hidden = torch.ones(4, 4, dtype=torch.bool, device=x.device).triu(1)
        return (scores.masked_fill(hidden, -math.inf).softmax(-1) @ k).flatten(1)


@pure
class Convolved(Layer):
    def make(self):
        self.net = nn.Sequential(
            nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Flatten()
        )

    def forward(self, x):
        return self.net(x.view(-1, 1, 2, 4))


@pure
class Gated(Layer):
    def make(self):
        self.cell = nn.GRU(2, WIDTH, batch_first=True)

    def forward(self, x):
        return self.cell(x.view(-1, 4, 2))[0][:, -1]


@pure
class Remembering(Layer):
    def make(self):
        self.cell = nn.LSTM(2, WIDTH, batch_first=True)

    def forward(self, x):
        return self.cell(x.view(-1, 4, 2))[0][:, -1]


@pure
class RunningMean(Layer):
    def make(self):
        self.register_buffer("mean", torch.zeros(WIDTH))

    def forward(self, x):
        with torch.no_grad():
            self.mean += 0.1 * (x.mean(0) - self.mean)
        return x - self.mean


@pure
class Accumulating(Layer):
    def forward(self, x):
        total = torch.zeros(WIDTH, device=x.device) if x.is_cuda else torch.tensor([0.5] * WIDTH)
        parts = []
        for part in x.chunk(2, 1):
            total *= 0.9
            parts.append(part * 2)
        return torch.cat(parts[::-1], 1) + total


@dataclasses.dataclass(slots=True)
class Options:
    scales: list
    more: types.SimpleNamespace


class Mode(enum.Enum):
    ADD = 1
    TAKE = -1


@pure
class Configured(Layer):
    def make(self):
        more = types.SimpleNamespace(mode=Mode.ADD, table=collections.UserDict(shift=0.1))
        self.options = Options([[0.5, 2.0]], more)

    @property
    def scale(self):
        return math.prod(self.options.scales[0])

    def forward(self, x):
        more = self.options.more
        return x * self.scale + more.mode.value * more.table["shift"]

    def meddle(self):
        self.options = dataclasses.replace(self.options)
        self.options.scales[0][1] *= 0.5
        self.options.more.table["shift"] += 0.3


@pure
class ReadsAnArray(Layer):
    def make(self):
        self.weights = np.linspace(0.5, 1, WIDTH)

    def forward(self, x):
        return torch.stack([x[:, i] * float(w) for i, w in enumerate(self.weights)], 1)

    def meddle(self):
        self.weights[::2] *= -1


@pure
class ReadsAGlobal(Layer):
    def forward(self, x):
        if SETTINGS["gain"] > 1:
            print("never", random.random())
        return x * SETTINGS["gain"]

    def meddle(self):
        SETTINGS["gain"] *= 0.7


@pure
class Closed(Layer):
    def make(self):
        gain = 0.9

        def turn_down():
            nonlocal gain
            gain *= 0.7

        self.scaled = functools.partial(lambda x, by: x * gain * by, by=1.1)
        self.meddle = turn_down

    def forward(self, x):
        return self.scaled(x)


@pure
class LooksUp(Layer):
    def make(self):
        self.shift_0 = 0.1

    def forward(self, x):
        return x + sum(getattr(self, f"shift_{i}", 0) for i in range(2))

    def meddle(self):
        self.shift_1 = 0.5


class _Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.gain = gain
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.gain * gradient, None


@pure
class Reversed(Layer):
    def forward(self, x):
        return _Reversal.apply(self.linear(x), self.gain)


@pure
class Variational(Layer):
    def forward(self, x):
        return torch.distributions.Normal(x, 0.1 * self.linear(x).sigmoid()).rsample()


@pure
class Hooked(Layer):
    def make(self):
        self.linear.register_forward_hook(lambda module, inputs, output: output * self.gain)

    def forward(self, x):
        return self.linear(x)


@pure
class NamedLikeModules(Layer):
    def make(self):
        self.time, self.task = nn.Linear(WIDTH, WIDTH), 0
        self.gains = {"task0": 1.0, "task1": 0.3}

    def forward(self, x):
        return self.time(x) * self.gains["task{0.task}".format(self)]  # noqa: UP030, UP032

    def meddle(self):
        self.task = 1


@impure
class Catches(Layer):
    def forward(self, x):
        try:
            return torch.distributions.Normal(x, 1.5 - x.abs()).rsample()
        except ValueError:
            return x


@impure
class Counts(Layer):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * (1 + self.calls % 3)


@impure
class CountsInTraining(Counts):
    def forward(self, x):
        return super().forward(x) if self.training else x


@impure
class CountsOnItsClass(Layer):
    def forward(self, x):
        type(self).calls += 1
        return x * (1 + self.calls % 3)


@impure
class CountsInAGlobal(Layer):
    def forward(self, x):
        global CALLS
        CALLS += 1
        return x * (1 + CALLS % 3)


@impure
class CountsInADict(Layer):
    def forward(self, x):
        SETTINGS["calls"] += 1
        return x * (1 + SETTINGS["calls"] % 3)


@impure
class CountsInAnArray(Layer):
    def make(self):
        self.counts = np.zeros(2)

    def forward(self, x):
        np.add.at(self.counts, 0, 1)
        return x * (1 + self.counts[0] % 3)


@impure
class CountsInAClosure(Layer):
    def make(self):
        calls = 0

        def count():
            nonlocal calls
            calls += 1
            return calls

        self.count = count

    def forward(self, x):
        return x * (1 + self.count() % 3)


@impure
class CountsByAnIterator(Layer):
    def make(self):
        self.gains = itertools.cycle([1, 2, 3])

    def forward(self, x):
        return x * next(self.gains)


@impure
class KeepsADefault(Layer):
    def forward(self, x, seen=[]):  # noqa: B006
        seen.append(1)
        return x * (1 + len(seen) % 3)


@impure
class KeepsAHistory(Layer):
    def make(self):
        self.recent = collections.deque(maxlen=3)

    def forward(self, x):
        self.recent.append(x.detach().mean())
        return x - sum(self.recent) / 3


@impure
class ReplacesItsBuffer(RunningMean):
    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
        return x - self.mean


@impure
class Branches(Layer):
    def forward(self, x):
        return x if x.sum() > 0 else -2 * x


@impure
class ReadsInSecret(Layer):
    def forward(self, x):
        return x + torch.tensor([x.detach().mean()], device=x.device)


@impure
class GoesThroughNumpy(Layer):
    def forward(self, x):
        return x + np.median(np.asarray(x.detach().cpu()))


@impure
class SelectsByAMask(Layer):
    def forward(self, x):
        return x + x[x > 0].sum()


@impure
class WidthFromData(Layer):
    def forward(self, x):
        return x * F.one_hot(x.argmax(1)).shape[1]


@impure
class DrawsFromNumpy(Layer):
    def forward(self, x):
        return x * np.random.uniform(0.5, 1)


@impure
class DrawsFromPython(Layer):
    def forward(self, x):
        return x * random.uniform(0.5, 1)


@impure
class DrawsFromItsOwn(Layer):
    def make(self):
        self.rng = np.random.default_rng(0)

    def forward(self, x):
        return x * self.rng.uniform(0.5, 1)


@impure
class HasATorchGenerator(Layer):
    def make(self):
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        return x + torch.rand(x.shape, generator=self.generator).to(x.device)


@impure
class AsksTheClock(Layer):
    def forward(self, x):
        return x * (time.time() > 0)


@impure
class GivesItsWeightsNewMemory(Layer):
    def forward(self, x):
        self.linear.weight.data = self.linear.weight.data.renorm(2, 0, 0.5)
        return self.linear(x)


@impure
class HooksAGradient(Layer):
    def forward(self, x):
        x = self.linear(x)
        if x.requires_grad:
            x.register_hook(lambda gradient: gradient * 0.1)
        return x


@impure
class CountsInItsBackward(Layer):
    class Function(_Reversal):
        @staticmethod
        def backward(ctx, gradient):
            SETTINGS["calls"] += 1
            return gradient * (SETTINGS["calls"] % 3), None

    def forward(self, x):
        return self.Function.apply(self.linear(x), 1)
