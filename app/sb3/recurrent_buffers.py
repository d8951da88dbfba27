"""Draw sb3-contrib's padded minibatches from a recurrent buffer's columns, wherever those are."""

from collections.abc import Iterator
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np
import torch
from sb3_contrib.common.recurrent import buffers as contrib
from sb3_contrib.common.recurrent import type_aliases as samples
from torch import Tensor

from ..envs.wrappers import MASKS
from ..jit.transfer import as_tensor, tensor_copy, to_host
from ..learn.actor_critic import COLUMNS
from ..learn.sequences import Sequences
from ..trees import Array, Tree, tree_map
from .buffers import MovableRollouts, is_on_device, rollout_of

# In the order of `RNNStates`. Each is (steps, layers, envs, units) until it is flattened.
STATE_COLUMNS = ("hidden_states_pi", "cell_states_pi", "hidden_states_vf", "cell_states_vf")


class MaskableRecurrentSamples(NamedTuple):
    """sb3-contrib's recurrent samples, and the actions that were allowed."""

    observations: Tree
    actions: Tensor
    old_values: Tensor
    old_log_prob: Tensor
    advantages: Tensor
    returns: Tensor
    lstm_states: samples.RNNStates
    episode_starts: Tensor
    mask: Tensor  # 0 in the rows of padding
    action_masks: Tensor


class Drawn(NamedTuple):
    """A minibatch."""

    samples: Any  # as the buffer's `get` gives them
    rows: Tensor  # those that are not padding
    lengths: Array | None  # of its sequences; None if the buffer's own `get` has made them
    next_observations: Tree = None  # if they are needed


def as_states(parts: Any) -> samples.RNNStates:
    """Group four tensors that are in the order of `STATE_COLUMNS`."""
    return samples.RNNStates((parts[0], parts[1]), (parts[2], parts[3]))


class SequenceSampler:
    """Reads one full rollout. A sample's number counts through one env's steps after another's."""

    def __init__(self, buffer: Any, next_observations: Tree = None) -> None:
        """Any `next_observations` have a row for each sample, in the order that `flat` gives."""
        assert buffer.full, "Rollout buffer must be full before sampling from it"
        self._buffer = buffer
        self._is_on_device = is_on_device(buffer)
        self._names = [*COLUMNS, "episode_starts"]
        if hasattr(buffer, "mask_dims"):
            self._names.append(MASKS)
        self._more = {} if next_observations is None else {"next_observations": next_observations}
        # On a device, reading them is the one wait of an update.
        self._starts_on_device: Array | None = None

    def epoch(self, size: int | None, *, rotated: bool = True) -> Iterator[Drawn]:
        """Yield the minibatches in order, from a random sample on if they are `rotated`."""
        buffer = self._buffer
        count = buffer.buffer_size * buffer.n_envs
        columns = self._columns()
        first = np.random.randint(count) if rotated else 0
        order = np.roll(np.arange(count), -first)
        starts = self._episode_starts(columns) != 0
        starts[:: buffer.buffer_size] = True
        size = size or count
        for start in range(0, count, size):
            numbers = order[start : start + size]
            yield self._draw(columns, numbers, Sequences.cut(starts[numbers]))

    def _columns(self) -> dict[str, Tree]:
        """On the host it leaves them flattened, as `get` does."""
        buffer = self._buffer
        rollout = rollout_of(buffer)
        names = [*self._names, *STATE_COLUMNS]
        if self._is_on_device:
            by_step = methodcaller("unflatten", 0, (buffer.buffer_size, buffer.n_envs))
            more: dict[str, Tree] = tree_map(by_step, self._more)
            return {name: rollout.columns[name] for name in names} | more
        for name in () if buffer.generator_ready else STATE_COLUMNS:
            rollout.columns[name] = rollout.columns[name].swapaxes(1, 2)
        columns = dict(zip(names, rollout.flat(names), strict=True))
        return columns | {"episode_starts": columns["episode_starts"].ravel(), **self._more}

    def _episode_starts(self, columns: dict[str, Tree]) -> Array:
        starts: Array = columns["episode_starts"]
        if not self._is_on_device:
            return starts
        if self._starts_on_device is None:
            self._starts_on_device = to_host(starts).T.ravel()
        return self._starts_on_device

    def _draw(self, columns: dict[str, Tree], numbers: Array, sequences: Sequences) -> Drawn:
        gather = self._gather_on_device if self._is_on_device else self._gather_on_host
        batch, rows = gather(columns, numbers, sequences)
        self._buffer.seq_start_indices = sequences.firsts
        mask = torch.zeros_like(batch["returns"]).index_fill_(0, rows, 1)
        states = as_states([batch[name] for name in STATE_COLUMNS])
        fields = [*map(batch.get, COLUMNS), states, batch["episode_starts"], mask]
        kind: Any = samples.RecurrentRolloutBufferSamples
        if MASKS in batch:
            kind = MaskableRecurrentSamples
            fields.append(batch[MASKS])
        elif isinstance(batch["observations"], dict):
            kind = samples.RecurrentDictRolloutBufferSamples
        return Drawn(kind(*fields), rows, sequences.lengths, batch.get("next_observations"))

    def _gather_on_host(
        self, columns: dict[str, Tree], numbers: Array, sequences: Sequences
    ) -> tuple[dict[str, Tree], Tensor]:
        size = sequences.padded_size

        def pad(column: Array) -> Array:
            padded = np.zeros((size, *column.shape[1:]), column.dtype)
            padded[sequences.rows] = column[numbers]
            return padded

        batch = {name: tree_map(pad, columns[name]) for name in (*self._names, *self._more)}
        for name in STATE_COLUMNS:
            batch[name] = columns[name][numbers[sequences.firsts]].swapaxes(0, 1)
        return tree_map(self._upload, (batch, sequences.rows))  # type: ignore[no-any-return]

    def _gather_on_device(
        self, columns: dict[str, Tree], numbers: Array, sequences: Sequences
    ) -> tuple[dict[str, Tree], Tensor]:
        envs, steps = np.divmod(numbers, self._buffer.buffer_size)
        indices = [steps, envs, sequences.rows, steps[sequences.firsts], envs[sequences.firsts]]
        uploaded = torch.split(self._upload(np.concatenate(indices)), [*map(len, indices)])
        at_steps, in_envs, rows, first_steps, first_envs = uploaded

        def pad(column: Tensor) -> Tensor:
            padded = column.new_zeros(sequences.padded_size, *column.shape[2:])
            return padded.index_copy(0, rows, column[at_steps, in_envs])

        batch = {name: tree_map(pad, columns[name]) for name in (*self._names, *self._more)}
        for name in STATE_COLUMNS:
            batch[name] = columns[name][first_steps, :, first_envs].transpose(0, 1).contiguous()
        return batch, rows

    def _upload(self, array: Array) -> Tensor:
        """Copy it into torch's own memory, since a product's last bits depend on its alignment."""
        device = self._buffer.device
        source = as_tensor(array)
        if device.type == "cpu":
            return tensor_copy(source)
        # Only a copy from pinned memory returns at once.
        pinned = torch.empty(source.shape, dtype=source.dtype, device="cpu", pin_memory=True)
        return pinned.copy_(source).to(device, non_blocking=True)


class MovableSequences(MovableRollouts):
    """A recurrent buffer whose columns can move to a device."""

    def is_column(self, name: str) -> bool:
        return name in STATE_COLUMNS or super().is_column(name)

    def samples_on_device(self, batch_size: int | None) -> Iterator[Any]:
        return (drawn.samples for drawn in SequenceSampler(self).epoch(batch_size))


class RecurrentRolloutBuffer(MovableSequences, contrib.RecurrentRolloutBuffer):  # type: ignore[misc]
    stock_class = contrib.RecurrentRolloutBuffer


class RecurrentDictRolloutBuffer(MovableSequences, contrib.RecurrentDictRolloutBuffer):  # type: ignore[misc]
    stock_class = contrib.RecurrentDictRolloutBuffer
