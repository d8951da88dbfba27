"""Callbacks that use all of SB3's logger."""

import os
import signal
from fractions import Fraction

import numpy as np
import psutil
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Figure, HParam, Image, TensorBoardOutputFormat, Video


class Rich(BaseCallback):
    def _on_training_start(self):
        from matplotlib.figure import Figure as Plot

        record, not_text = self.logger.record, ("stdout", "log", "json", "csv")
        record("my/scalar", torch.tensor(1.5))
        record("my/text", "hello")
        record("my/histogram", torch.arange(100.0, requires_grad=True), exclude=not_text)
        record("my/image", Image(np.full((8, 6, 3), 200, np.uint8), "HWC"), exclude=not_text)
        record("my/figure", Figure(Plot((2, 1), dpi=50), close=True), exclude=not_text)
        record("my/video", Video(torch.rand(1, 4, 3, 8, 8), fps=5), exclude=not_text)
        record("hparams", HParam({"width": np.int64(7), "kind": "a"}, {"my/scalar": 0}))
        record("hidden/text", "secret", exclude="tensorboard")
        record("hidden/number", 1, exclude="tensorboard")
        record("not/wandb", 2, exclude="wandb")
        record("not/json", 3, exclude=("stdout", "json"))
        self.logger.info("logging to", self.logger.get_dir(), self.model.tensorboard_log)

    def _on_rollout_end(self):
        self.logger.record("my/step", self.num_timesteps)

    def _on_step(self):
        return True


class Odd(BaseCallback):
    def _on_training_start(self):
        for key, value in {
            "odd/none": None,
            "odd/object": object(),
            "odd/empty": np.zeros(0),
            "odd/nan": np.full(3, np.nan),
            "odd/words": np.array(["a"]),
            "odd/ragged": [[1], [2, 3]],
            "odd/complex": 1j,
            "odd/huge": 10**400,
            "odd/image": Image(np.zeros((5, 5, 7)), "HWC"),
            "odd/" + "long" * 100: Image(np.zeros((5, 5)), "HW"),
            "odd/\udc80": "\udc80",
            "odd/wide": np.array([-1e308, 1e308]),
            "odd/inf": float("inf"),
            "odd/large": 1e300,
            "odd/fraction": Fraction(1, 4),
            "odd/flag": np.True_,
            7: 8,
            "": 9,
            "timesteps": -1,
            "_step": "x",
            "eval/mean_reward": 1e6,
        }.items():
            self.logger.record(key, value)

    def _on_step(self):
        return True


class Direct(BaseCallback):
    def _on_training_start(self):
        formats = self.logger.output_formats
        self.board = next(each for each in formats if isinstance(each, TensorBoardOutputFormat))

    def _on_step(self):
        self.board.writer.add_scalar("direct", 4, self.num_timesteps)
        return True


class Private(PPO):
    """Its figure is still waiting in the logger when a checkpoint is taken."""

    def train(self):
        super().train()
        self.logger.record("private", 1, exclude="wandb")


class StopOnce(BaseCallback):
    def _on_step(self):
        if self.num_timesteps == 10:
            os.kill(os.getpid(), signal.SIGTERM)
        return True


class KillsWandb(BaseCallback):
    """As the kernel might, short of memory."""

    def _on_step(self):
        if self.num_timesteps == 10:
            [service] = [each for each in psutil.Process().children() if "wandb" in each.name()]
            service.kill()
        return True
