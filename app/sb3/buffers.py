"""SB3's buffers as `Storage`.

On the host the columns are the buffer's own arrays, so a callback may edit any row. On a device a
column is still an attribute: reading it makes a host copy, which is uploaded at the next use.
"""

from collections.abc import Iterator, Sequence
from operator import methodcaller
from typing import Any

import numpy as np
import torch
from stable_baselines3.common import buffers as sb3
from stable_baselines3.common import type_aliases as samples
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor

from ..envs.wrappers import MASKS
from ..jit.transfer import as_tensor, to_host, to_numpy_copy
from ..learn.actor_critic import COLUMNS
from ..learn.storage import NumpyRng, Replay, Rollout, TorchRng
from ..trees import Array, Tree, tree_map
from .device_envs import DeviceEnvs
from .lazy import Movable, as_movable

_SCALARS = ("values", "log_probs", "advantages", "returns")
_ON_DEVICE = "device_columns"
_NUMPY = NumpyRng()


class HostRollout(Rollout):
    """It leaves the arrays as SB3 does, which flattens them env by env at the first minibatch."""

    def __init__(self, buffer: sb3.RolloutBuffer) -> None:
        super().__init__(buffer, vars(buffer), _NUMPY)
        self._buffer = buffer

    def flat(self, names: Sequence[str]) -> list[Tree]:
        if not self._buffer.generator_ready:
            for name in names:
                self.columns[name] = tree_map(self._buffer.swap_and_flatten, self.columns[name])
            self._buffer.generator_ready = True
        return [self.columns[n].ravel() if n in _SCALARS else self.columns[n] for n in names]


def rollout_of(buffer: sb3.RolloutBuffer) -> Rollout:
    """Return the storage of a stock rollout buffer. Ask again after the user's code has run."""
    if isinstance(buffer, MovableBuffer) and buffer.is_on_device():
        return Rollout(buffer, buffer.uploaded(), TorchRng(buffer.device))
    return HostRollout(buffer)


def replay_of(buffer: sb3.ReplayBuffer) -> Replay:
    """Return the storage of a stock replay buffer. Ask again after the user's code has run."""
    if isinstance(buffer, MovableBuffer) and buffer.is_on_device():
        return Replay(buffer, buffer.uploaded(), TorchRng(buffer.device))
    return Replay(buffer, vars(buffer), _NUMPY)


def is_on_device(buffer: object) -> bool:
    """Say whether a buffer's columns are on a device."""
    return isinstance(buffer, MovableBuffer) and buffer.is_on_device()


class MovableBuffer(Movable, sb3.BaseBuffer):
    """A buffer that is SB3's own until its columns move to the device."""

    def __getattr__(self, name: str) -> Tree:
        columns = vars(self).get(_ON_DEVICE, ())
        if name not in columns:
            raise AttributeError(name)
        # As in SB3, the next rollout leaves a kept array alone, and a replay buffer does not.
        copy = to_numpy_copy if isinstance(self, sb3.RolloutBuffer) else to_host
        vars(self)[name] = tree_map(copy, columns[name])
        return vars(self)[name]

    def is_on_device(self) -> bool:
        """Say where the columns are."""
        return _ON_DEVICE in vars(self)

    def is_column(self, name: str) -> bool:
        """Say whether an attribute on the host has an entry for each step of each env."""
        value = vars(self)[name]
        parts = value.values() if isinstance(value, dict) else [value]
        shapes = {part.shape[:2] if isinstance(part, np.ndarray) else None for part in parts}
        return shapes == {(self.buffer_size, self.n_envs)}

    def move_to_device(self, envs: DeviceEnvs) -> None:
        """Move the columns. If the device has no room, it raises and they stay where they are."""
        if isinstance(self, sb3.RolloutBuffer):
            self.reset()

        def upload(array: Array) -> Tensor:
            filled = torch.from_numpy(array[: self.size()])
            column = torch.zeros(array.shape, dtype=filled.dtype, device=self.device)
            column[: len(filled)].copy_(filled)
            return column

        names = [*filter(self.is_column, vars(self))]
        vars(self)[_ON_DEVICE] = {name: tree_map(upload, vars(self)[name]) for name in names}
        self.device_envs = envs
        for name in names:
            del vars(self)[name]

    def move_to_host(self) -> None:
        """Undo that."""
        state = self.stock_state()
        vars(self).clear()
        vars(self).update(state)

    def uploaded(self) -> dict[str, Tree]:
        """Return the columns on the device, with any edits of their host copies."""
        columns: dict[str, Tree] = vars(self)[_ON_DEVICE]
        for name in columns.keys() & vars(self).keys():
            tree_map(_copy_into, columns[name], vars(self).pop(name))
        return columns

    def stock_state(self) -> dict[str, Any]:
        columns = self.uploaded() if self.is_on_device() else {}
        state = vars(self) | tree_map(to_host, columns)
        return {name: state[name] for name in state if name not in (_ON_DEVICE, "device_envs")}


class MovableRollouts(MovableBuffer, sb3.RolloutBuffer):
    """A rollout buffer whose columns can move to a device."""

    def reset(self) -> None:
        if not self.is_on_device():
            super().reset()
            return
        for name, column in vars(self)[_ON_DEVICE].items():
            vars(self).pop(name, None)
            tree_map(methodcaller("fill_", name == MASKS), column)  # they allow all
        sb3.BaseBuffer.reset(self)

    def get(self, batch_size: int | None = None) -> Iterator[Any]:  # type: ignore[override]
        if self.is_on_device():
            yield from self.samples_on_device(batch_size)
        else:
            yield from super().get(batch_size)

    def samples_on_device(self, batch_size: int | None) -> Iterator[Any]:
        """Yield what `get` does, from the columns on the device."""
        yield from map(as_rollout_samples, rollout_of(self).minibatches(COLUMNS, batch_size))


class _MovableReplay(MovableBuffer, sb3.ReplayBuffer):
    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        if not self.is_on_device():
            return super().sample(batch_size, env)
        replay = replay_of(self)
        drawn = replay.sample(replay.draw(batch_size))
        if env is not None:  # like SB3's, it holds what the normaliser was given
            normalizer = self.device_envs.normalizer
            for name in ("observations", "next_observations"):
                drawn[name] = normalizer.observations(drawn[name])
            drawn["rewards"] = normalizer.rewards(drawn["rewards"])
        if isinstance(drawn["observations"], dict):
            return samples.DictReplayBufferSamples(**drawn)
        return samples.ReplayBufferSamples(**drawn)


class RolloutBuffer(MovableRollouts):
    stock_class = sb3.RolloutBuffer


class DictRolloutBuffer(MovableRollouts, sb3.DictRolloutBuffer):  # type: ignore[misc]
    stock_class = sb3.DictRolloutBuffer


class ReplayBuffer(_MovableReplay):
    stock_class = sb3.ReplayBuffer


class DictReplayBuffer(_MovableReplay, sb3.DictReplayBuffer):
    stock_class = sb3.DictReplayBuffer


def make_buffer_movable(model: Any) -> None:
    """Replace a new model's buffer with a movable one, if it is of a plain kind."""
    of_engine = getattr(model.fast_engine_class, "movable_buffers", ())
    kinds = (RolloutBuffer, DictRolloutBuffer, ReplayBuffer, DictReplayBuffer, *of_engine)
    for name in vars(model).keys() & {"rollout_buffer", "replay_buffer"}:
        setattr(model, name, as_movable(getattr(model, name), kinds))


def as_rollout_samples(batch: Sequence[Tree]) -> object:
    """Return the `COLUMNS`, as tensors, in the form that SB3's `get` gives them."""
    observations, actions, *scalars = batch
    if isinstance(observations, dict):
        return samples.DictRolloutBufferSamples(observations, actions.float(), *scalars)
    return samples.RolloutBufferSamples(observations, actions.float(), *scalars)


def _copy_into(column: Tensor, values: Tree) -> None:
    column.copy_(as_tensor(values).reshape(column.shape))
