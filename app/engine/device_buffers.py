"""SB3's buffers with their columns on the learner's device, for envs whose tensors are there too.

A column is still an attribute. Reading it copies it to the host, and any edits count from the next
time that the buffer is used.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from stable_baselines3.common import type_aliases as sb3
from stable_baselines3.common.buffers import (
    BaseBuffer,
    DictReplayBuffer,
    DictRolloutBuffer,
    ReplayBuffer,
    RolloutBuffer,
)
from torch import Tensor

from ..jit.transfer import Value, to_host, to_numpy_copy, tree_map
from .device_normalizer import DeviceNormalizer


class DeviceBuffer(BaseBuffer):
    """What the two kinds share."""

    columns: dict[str, Value]  # each a tensor or a dict of them, by step and then by env
    stock_class: type[BaseBuffer]
    before_lending: Callable[[], None]  # if it is set, it does what the collector has put off

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("columns", ()):
            raise AttributeError(name)
        if "before_lending" in vars(self):
            self.before_lending()
        lent = vars(self)[name] = tree_map(self._lent, self.columns[name])
        return lent

    def __reduce_ex__(self, protocol: Any) -> Any:
        return object.__new__, (self.stock_class,), vars(self.on_host())

    def take_back(self) -> None:
        """Copy to the device the columns that have been read, since they may have been edited."""
        for name in self.columns.keys() & vars(self).keys():
            write(self.columns[name], ..., tree_map(torch.as_tensor, vars(self).pop(name)))

    def on_host(self) -> Any:
        """Return SB3's own buffer, with what this one holds."""
        self.take_back()
        stock: Any = object.__new__(self.stock_class)
        vars(stock).update(
            {name: tree_map(to_host, column) for name, column in self.columns.items()}
        )
        ours = ("columns", "normalizer", "before_lending")
        vars(stock).update({k: v for k, v in vars(self).items() if k not in ours})
        return stock

    def _lent(self, tensor: Tensor) -> Value:
        return to_host(tensor)


class DeviceRollouts(DeviceBuffer):
    """A rollout buffer on the device."""

    def reset(self) -> None:
        """Empty it."""
        for name in self.columns:
            vars(self).pop(name, None)
        self.pos, self.full = 0, False

    def get(self, batch_size: int | None = None) -> Iterator[Any]:
        """Yield one epoch of shuffled minibatches, as SB3's does."""
        self.take_back()
        names = ("observations", "actions", "values", "log_probs", "advantages", "returns")
        columns = [tree_map(lambda part: part.flatten(0, 1), self.columns[name]) for name in names]
        is_dict = isinstance(columns[0], dict)
        kind: Any = sb3.DictRolloutBufferSamples if is_dict else sb3.RolloutBufferSamples
        order = torch.randperm(self.buffer_size * self.n_envs, device=self.device)
        for rows in torch.split(order, batch_size or len(order)):
            observations, actions, *rest = (take(column, rows) for column in columns)
            yield kind(observations, actions.float(), *rest)

    def estimate_advantages(self, last_values: Tensor, dones: Tensor) -> None:
        """Fill in the advantages and returns by GAE."""
        buffer: Any = self
        columns = self.columns
        going_on = 1 - torch.cat([columns["episode_starts"][1:], dones[None].float()])
        next_values = torch.cat([columns["values"][1:], last_values[None]])
        advantages = columns["rewards"] + buffer.gamma * next_values * going_on - columns["values"]
        decays = buffer.gamma * buffer.gae_lambda * going_on
        for step in reversed(range(self.buffer_size - 1)):
            advantages[step].addcmul_(decays[step], advantages[step + 1])
        columns["advantages"], columns["returns"] = advantages, advantages + columns["values"]

    def _lent(self, tensor: Tensor) -> Value:
        return to_numpy_copy(tensor)  # as in SB3, the next rollout leaves a kept array alone


class DeviceReplay(DeviceBuffer):
    """A replay buffer on the device. Like SB3's, it holds what the normaliser was given."""

    normalizer: DeviceNormalizer

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """Draw a batch, as SB3's does."""
        self.take_back()
        rows = torch.randint(self.size() * self.n_envs, (batch_size,), device=self.device)
        drawn = {
            name: take(tree_map(lambda part: part.flatten(0, 1), column), rows)
            for name, column in self.columns.items()
        }
        now, then, rewards = drawn["observations"], drawn["next_observations"], drawn["rewards"]
        if env is not None:
            now, then = self.normalizer.observations(now), self.normalizer.observations(then)
            rewards = self.normalizer.rewards(rewards)
        dones = drawn["dones"] * (1 - drawn["timeouts"])
        kind: Any = (
            sb3.DictReplayBufferSamples if isinstance(now, dict) else sb3.ReplayBufferSamples
        )
        return kind(now, drawn["actions"], then, dones[:, None], rewards[:, None])


class DeviceRolloutBuffer(DeviceRollouts, RolloutBuffer):  # type: ignore[misc]
    stock_class = RolloutBuffer


class DeviceDictRolloutBuffer(DeviceRollouts, DictRolloutBuffer):  # type: ignore[misc]
    stock_class = DictRolloutBuffer


class DeviceReplayBuffer(DeviceReplay, ReplayBuffer):
    stock_class = ReplayBuffer


class DeviceDictReplayBuffer(DeviceReplay, DictReplayBuffer):
    stock_class = DictReplayBuffer


_ON_DEVICE: tuple[type[DeviceBuffer], ...] = (
    DeviceDictRolloutBuffer,
    DeviceDictReplayBuffer,
    DeviceRolloutBuffer,
    DeviceReplayBuffer,
)


def moved_to_device(buffer: Any) -> Any:
    """Return a buffer like one of SB3's own, with its contents, whose columns are on its device."""
    moved = copy.copy(buffer)
    if isinstance(buffer, RolloutBuffer):
        moved.reset()

    def uploaded(array: Any) -> Tensor:
        filled = torch.from_numpy(array[: moved.size()])
        column = torch.zeros(array.shape, dtype=filled.dtype, device=buffer.device)
        column[: len(filled)].copy_(filled)
        return column

    names = [
        k for k, v in vars(moved).items() if k != "obs_shape" and isinstance(v, np.ndarray | dict)
    ]
    moved.columns = {name: tree_map(uploaded, vars(moved).pop(name)) for name in names}
    moved.__class__ = next(kind for kind in _ON_DEVICE if isinstance(buffer, kind.stock_class))
    return moved


def write(column: Value, row: Any, values: Value) -> None:
    """Copy a tensor, or each of a dict's, into a row of a column."""
    if isinstance(column, dict):
        for key, part in column.items():
            write(part, row, values[key])
    else:
        column[row].copy_(values.reshape(column[row].shape))


def take(column: Value, rows: Tensor) -> Value:
    """Select rows of a tensor, or of each of a dict's."""
    return tree_map(lambda part: part.index_select(0, rows), column)
