"""Average the metrics that a simulator reports, without waiting for its device."""

import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


class Logs:
    """The running total of each metric, and the count of the values in it."""

    def __init__(self) -> None:
        self._totals: dict[str, Any] = {}  # numbers, or tensors on any device
        self._counts: dict[str, Any] = {}

    def add(self, metrics: object) -> None:
        """Count the mean of each number or tensor in a mapping once. Ignore anything else."""
        for name, value in metrics.items() if isinstance(metrics, Mapping) else ():
            if isinstance(value, Tensor) and value.numel():
                self._add(str(name), value.detach().float().mean(), 1)
            elif isinstance(value, numbers.Real):
                self._add(str(name), float(value), 1)

    def add_episodes(self, metrics: Mapping[str, Tensor], ended: Tensor) -> None:
        """Count the metrics (envs,) of those envs that have `ended` (envs,) an episode."""
        count = ended.sum()
        for name, values in metrics.items():
            self._add(name, values.float().masked_fill(~ended, 0).sum(), count)

    def take_means(self) -> dict[str, float]:
        """Return each metric's mean since the last call."""
        names = list(self._totals)
        values = _floats([*self._totals.values(), *self._counts.values()])
        self._totals.clear()
        self._counts.clear()
        rows = zip(names, values[: len(names)], values[len(names) :], strict=True)
        return {name: total / count for name, total, count in rows if count}

    def _add(self, name: str, total: Tensor | float, count: Tensor | int) -> None:
        self._totals[name] = self._totals.get(name, 0) + total
        self._counts[name] = self._counts.get(name, 0) + count


def _floats(values: list[Any]) -> list[float]:
    """Read numbers and scalar tensors, those on a GPU in one transfer."""
    on_gpu = [isinstance(value, Tensor) and not value.is_cpu for value in values]
    remote = [value.float() for value, far in zip(values, on_gpu, strict=True) if far]
    read = iter(torch.stack(remote).tolist() if remote else ())
    return [next(read) if far else float(value) for value, far in zip(values, on_gpu, strict=True)]
