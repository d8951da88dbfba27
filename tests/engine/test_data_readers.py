"""A callback is spared the guards only if it has no way to the model."""

import collections

import numpy as np
import pytest
import torch
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback

from berth.sb3.data_readers import locals_read_by
from tests.algorithms.parity import assert_alike, close, trained
from tests.engine.test_own_code import TAPE

HELD = {"network": torch.nn.Identity()}


class Shaping(BaseCallback):
    def __init__(self):
        super().__init__()
        self.recent = collections.deque(maxlen=99)
        self.infos = []
        self.count = 0

    def _on_step(self):
        self.count += 1
        self.recent.append(np.mean(self.locals["new_obs"]))
        self.infos.append(self.locals.get("infos", []))
        self.locals["rewards"][0] += self.count % 2
        self.locals["actions"][0] *= 0
        self.logger.record("count", self.count)
        return True


class Valuing(Shaping):
    def _on_step(self):
        self.recent.append(self.locals["values"].sum().item())
        return super()._on_step()


def callback_with(**members):
    return type("Own", (Shaping,), members)()


def freeze(network):
    return network.requires_grad_(False)


@pytest.mark.parametrize(
    "callback",
    [
        callback_with(_on_rollout_end=lambda self: self.model),
        callback_with(_on_step=lambda self: self.training_env),
        callback_with(_on_step=lambda self: self.locals["self"]),
        callback_with(_on_step=lambda self: [*self.locals.values()]),
        callback_with(_on_step=lambda self: getattr(self, "mo" + "del")),
        callback_with(_on_step=lambda self: freeze(HELD["network"])),
        callback_with(_on_step=lambda self: torch.set_default_dtype(torch.float64)),
        callback_with(update_locals=lambda self, names: None),
        callback_with(networks=[HELD["network"]]),
        ConvertCallback(lambda names, _: names["rollout_buffer"]),
        ConvertCallback(lambda *given: given),
    ],
)
def test_one_that_may_reach_the_model_is_guarded(callback):
    assert locals_read_by(callback) is None


def test_one_that_cannot_has_its_locals_named():
    assert locals_read_by(Shaping()) == {"new_obs", "infos", "rewards", "actions"}
    assert locals_read_by(ConvertCallback(lambda names, _: names["dones"].any())) == {"dones"}


@pytest.mark.parametrize(
    ("case", "kind"), [("ppo box", Shaping), ("ppo discrete", Valuing), ("td3 box", Shaping)]
)
def test_it_sees_and_edits_what_it_would_under_sb3(case, kind):
    ours, theirs = kind(), kind()
    assert locals_read_by(ours)
    assert_alike(trained(case, TAPE, callback=ours), trained(case, None, callback=theirs))
    close(list(ours.recent), list(theirs.recent), "what it read")
    assert [[*map(sorted, each)] for each in ours.infos] == [
        [*map(sorted, each)] for each in theirs.infos
    ]
