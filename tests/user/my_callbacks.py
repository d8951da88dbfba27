"""Callbacks as a user would write them."""

import threading

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback


class StopAt(BaseCallback):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps

    def _on_step(self):
        return self.num_timesteps != self.steps


class LogsAnything(BaseCallback):
    def _on_step(self):
        odd = {"text": "easy", "array": np.ones(3), "none": None, "object": threading.Lock()}
        for name, value in odd.items():
            self.logger.record(f"odd/{name}", value)
        self.logger.record("train/value_loss", "not yet")
        self.locals["infos"][0]["episode"] = {"r": 1.0, "l": 1, **odd}
        return True
