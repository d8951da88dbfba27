"""Columns of transitions, each an array or a dict of arrays, on the host or on the GPU."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from app.algorithms.backends.program import Value

# The share of a GPU's memory that a buffer may take. Of the total, so that runs repeat.
_SHARE = 0.25


def each(function: Callable[[Any], Any], column: Value) -> Value:
    if isinstance(column, dict):
        return {key: function(part) for key, part in column.items()}
    return function(column)


def as_rows(column: Value) -> Value:
    """A view of SB3's (steps, envs, ...) arrays with a row for each transition."""
    return each(lambda array: array.reshape(-1, *array.shape[2:]), column)


def take(columns: Sequence[Value], rows: Any) -> list[Value]:
    if isinstance(rows, np.ndarray):
        return [each(lambda part: part.take(rows, 0), column) for column in columns]
    return [each(lambda part: part.index_select(0, rows), column) for column in columns]


def fits_on(device: torch.device, columns: Sequence[Value]) -> bool:
    """False on the CPU, where the host's arrays serve as they are."""
    parts = [p for c in columns for p in (c.values() if isinstance(c, dict) else [c])]
    return sum(part.nbytes for part in parts) < _SHARE * device_memory(device)


def device_memory(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0


class Replay:
    """Samples from SB3's replay buffer, which stays the one that is saved and that callbacks see.

    A plain buffer is mirrored on the GPU if it fits, so that only new transitions are sent.
    """

    _COLUMNS = ("observations", "actions", "next_observations", "dones", "rewards", "timeouts")

    def __init__(self, buffer: Any, normalizer: VecNormalize | None, device: torch.device) -> None:
        self.buffer, self._normalizer, self._device = buffer, normalizer, device
        self._host: list[Value] = []  # a plain buffer's columns, with a row for each transition
        self._mirror: list[torch.Tensor] = []
        self._mirrored_at: int | None = None
        if type(buffer) is ReplayBuffer and not (normalizer or buffer.optimize_memory_usage):
            self._host = [as_rows(getattr(buffer, name)) for name in self._COLUMNS]
            if fits_on(device, self._host):
                self._mirror = [
                    torch.empty_like(torch.from_numpy(c), device=device) for c in self._host
                ]

    def catch_up(self, timesteps: int) -> None:
        """Send the mirror what has been added since the last call."""
        last, self._mirrored_at = self._mirrored_at, timesteps
        if self._mirror:
            end, filled = (n * self.buffer.n_envs for n in (self.buffer.pos, self.buffer.size()))
            start = end - (filled if last is None else min(timesteps - last, filled))
            spans = [slice(max(start, 0), end), *([slice(start, None)] * (start < 0))]
            for host, mirror in zip(self._host, self._mirror, strict=True):
                for span in spans:
                    mirror[span] = torch.from_numpy(host[span])

    def sample(self, size: int, gamma: float) -> list[Value]:
        """Observations, actions, rewards, next observations, and the discounts on their values."""
        buffer = self.buffer
        if self._host:
            rows: Any = np.random.randint(0, buffer.size(), size)
            if buffer.n_envs > 1:
                rows = rows * buffer.n_envs + np.random.randint(0, buffer.n_envs, size)
            if self._mirror:
                rows = torch.as_tensor(rows, device=self._device)
            now, actions, then, dones, rewards, timeouts = take(self._mirror or self._host, rows)
            discounts = gamma * (1 - dones * (1 - timeouts))
            return [now, actions, rewards[:, None], then, discounts[:, None]]
        if type(buffer) in (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer):
            buffer.to_torch = lambda array: array  # a program takes arrays as they are
        try:
            batch = buffer.sample(size, env=self._normalizer)
        finally:
            vars(buffer).pop("to_torch", None)
        discounts = (1 - batch.dones) * (gamma if batch.discounts is None else batch.discounts)
        return [
            batch.observations,
            batch.actions,
            batch.rewards,
            batch.next_observations,
            discounts,
        ]
