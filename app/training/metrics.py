"""Pass what SB3 logs on to the trackers."""

import numbers
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.logger import KVWriter, Logger

from app.tracking.tracker import Tracker


class _Writer(KVWriter):
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker

    def write(self, key_values: dict[str, Any], key_excluded: Any, step: int = 0) -> None:
        row: dict[str, float] = {"timesteps": step}
        for name, value in key_values.items():
            if isinstance(value, np.generic | np.ndarray | torch.Tensor) and value.ndim == 0:
                value = value.item()
            if isinstance(value, numbers.Real):
                row[name] = value  # type: ignore[assignment]
        self._tracker.log(row)

    def close(self) -> None:
        pass


def sb3_logger(tracker: Tracker) -> Logger:
    return Logger(folder=None, output_formats=[_Writer(tracker)])
