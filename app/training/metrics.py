"""Pass what SB3 logs on to the trackers."""

import logging
import numbers
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import KVWriter, Logger

from app.envs.group import INFO
from app.evaluation.episodes import mean_figures
from app.runs.metrics import TRAIN_RETURN
from app.tracking.tracker import Tracker

log = logging.getLogger(__name__)


class _Writer(KVWriter):
    def __init__(self, tracker: Tracker, model: BaseAlgorithm, info_keys: tuple[str, ...]) -> None:
        self._tracker, self._model, self._unseen = tracker, model, info_keys

    def write(self, key_values: dict[str, Any], key_excluded: Any, step: int = 0) -> None:
        row: dict[str, float] = {"timesteps": step}
        if TRAIN_RETURN in key_values:
            row |= mean_figures("rollout", self._model.ep_info_buffer or ())
            for key in self._unseen:
                if f"rollout/{INFO}{key}" not in row:
                    log.warning("env.info_keys: no training episode has ended with %s yet.", key)
            self._unseen = ()
        for name, value in key_values.items():
            if isinstance(value, np.generic | np.ndarray | torch.Tensor) and value.ndim == 0:
                value = value.item()
            if isinstance(value, numbers.Real):
                row[name] = value  # type: ignore[assignment]
        self._tracker.log(row)

    def close(self) -> None:
        pass


def sb3_logger(tracker: Tracker, model: BaseAlgorithm, info_keys: tuple[str, ...]) -> Logger:
    return Logger(folder=None, output_formats=[_Writer(tracker, model, info_keys)])
