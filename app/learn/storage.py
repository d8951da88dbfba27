"""Experience in named columns, which are NumPy arrays on the host and tensors on a device."""

from collections.abc import Callable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ..trees import Tree, tree_map
from .collect import Row, Step

_TRANSITION = ("observations", "actions", "next_observations", "dones", "rewards", "timeouts")
_of_only_env = itemgetter((slice(None), 0))  # three times as quick as a `reshape`


class Cursor(Protocol):
    """How far the columns are filled, under the names that SB3's buffers have for it."""

    buffer_size: int  # in steps
    n_envs: int
    pos: int
    full: bool


class Rng(Protocol):
    """Draws the indices of samples, where the columns are."""

    def permutation(self, count: int) -> Tree:
        """Return the numbers below `count` in a random order."""

    def integers(self, limit: int, count: int) -> Tree:
        """Draw `count` numbers below `limit`."""


class NumpyRng:
    """NumPy's global generator, from which SB3 draws."""

    def permutation(self, count: int) -> Tree:
        return np.random.permutation(count)

    def integers(self, limit: int, count: int) -> Tree:
        return np.random.randint(0, limit, count)


class TorchRng:
    """torch's generator on a device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def permutation(self, count: int) -> Tree:
        return torch.randperm(count, device=self._device)

    def integers(self, limit: int, count: int) -> Tree:
        return torch.randint(limit, (count,), device=self._device)


@dataclass(frozen=True)
class Epoch:
    """The minibatches that take some columns' rows in an order, `size` at a time."""

    columns: Sequence[Tree]
    order: Tree
    size: int
    rng: Rng

    def __iter__(self) -> Iterator[list[Tree]]:
        for start in range(0, len(self.order), self.size):
            yield take(self.columns, self.order[start : start + self.size])

    def of_column(self, index: int) -> "Epoch":
        """Return the same minibatches with one column alone."""
        return Epoch([self.columns[index]], self.order, self.size, self.rng)

    def after(self, minibatches: int) -> "Epoch":
        """Return what is left after so many."""
        return Epoch(self.columns, self.order[minibatches * self.size :], self.size, self.rng)

    def repeated(self, times: int) -> "Epoch":
        """Join it to further epochs on the host, each in a new order. `size` must divide it."""
        if times == 1:
            return self
        further = [self.rng.permutation(len(self.order)) for _ in range(times - 1)]
        return Epoch(self.columns, np.concatenate([self.order, *further]), self.size, self.rng)


class Storage:
    """Columns of the shape (steps, envs, ...). Any may be replaced between two calls."""

    def __init__(self, cursor: Cursor, columns: MutableMapping[str, Tree], rng: Rng) -> None:
        self.columns = columns
        self._cursor = cursor
        self._rng = rng

    def add(self, row: Row) -> None:
        """Write the next step."""
        cursor = self._cursor
        position = cursor.pos
        columns = self.columns
        for name, value in row.items():
            column = columns[name]
            if type(column) is dict:
                for key, part in column.items():
                    part[position] = value[key].reshape(part.shape[1:])
            elif value.ndim + 1 == column.ndim:
                column[position] = value
            else:
                column[position] = value.reshape(column.shape[1:])
        cursor.pos = position + 1
        if cursor.pos == cursor.buffer_size:
            cursor.full = True

    def flat(self, names: Sequence[str]) -> list[Tree]:
        """Return these columns with a row for each sample: (steps * envs, ...)."""
        merge = _of_only_env if self._cursor.n_envs == 1 else merge_steps_and_envs
        return [tree_map(merge, self.columns[name]) for name in names]


class Rollout(Storage):
    """The steps that one on-policy update learns from."""

    def estimate_advantages(
        self, last_values: Tree, dones: Tree, gamma: float, gae_lambda: float
    ) -> None:
        """Fill in the advantages and returns by GAE. `last_values` and `dones` are (envs,)."""
        values = self.columns["values"]
        going_on = 1 - _shifted(self.columns["episode_starts"], dones)
        advantages = self.columns["advantages"]
        targets = self.columns["rewards"] + gamma * _shifted(values, last_values) * going_on
        advantages[:] = targets - values
        decays = gamma * gae_lambda * going_on
        rows = advantages
        if self._cursor.n_envs == 1:  # NumPy is several times quicker on scalars
            rows = advantages[:, 0]
            decays = decays[:, 0]
        later = rows[-1]
        for step in reversed(range(len(rows) - 1)):
            later = rows[step] + decays[step] * later
            rows[step] = later
        self.columns["returns"] = advantages + values

    def minibatches(self, names: Sequence[str], size: int | None, *more: Tree) -> Epoch:
        """Return one epoch of shuffled minibatches. Each has these columns, as (batch, ...).

        After them come its rows of any `more`, which are flat already.
        """
        assert self._cursor.full, "The rollout buffer is not full."
        order = self._rng.permutation(self._cursor.buffer_size * self._cursor.n_envs)
        return Epoch([*self.flat(names), *more], order, size or len(order), self._rng)


class Replay(Storage):
    """The latest transitions, for off-policy updates."""

    def add_transition(self, observations: Tree, actions: Tree, step: Step, *, timed: bool) -> None:
        """Write a step over the oldest. Unless it is `timed`, a time limit counts as a failure."""
        cursor = self._cursor
        position = cursor.pos
        row = {"observations": observations, "actions": actions}
        row["next_observations"] = next_observations_of(observations, step)
        row["rewards"] = step.rewards
        row["dones"] = step.dones
        self.add(row)
        if timed:
            self.columns["timeouts"][position] = 0 if step.timeouts is None else step.timeouts
        cursor.pos %= cursor.buffer_size

    def draw(self, size: int) -> Tree:
        """Draw the indices of `size` transitions."""
        cursor = self._cursor
        steps = self._rng.integers(cursor.buffer_size if cursor.full else cursor.pos, size)
        if cursor.n_envs == 1:
            return steps
        return steps * cursor.n_envs + self._rng.integers(cursor.n_envs, size)

    def sample(self, indices: Tree) -> Row:
        """Return those transitions. Rewards and dones are (batch, 1); a time limit is no done."""
        taken = take(self.flat(_TRANSITION), indices)
        observations, actions, next_observations, dones, rewards, timeouts = taken
        return {
            "observations": observations,
            "actions": actions,
            "next_observations": next_observations,
            "dones": (dones * (1 - timeouts))[:, None],
            "rewards": rewards[:, None],
        }


def bootstrapped(
    step: Step, values: Tree, value_of: Callable[[Tree, slice], Tree], gamma: float
) -> Tree:
    """Return the rewards, with the value of what lay beyond added where a time limit was met.

    `values` are those of the observations that the actions answered, and stand in where the envs
    give no final ones. On the host the step's own rewards are changed, as in SB3.
    `value_of` is also told which envs the observations are from.
    """
    finals = step.final_observations
    if isinstance(finals, list):
        for index in np.flatnonzero(step.timeouts):
            if finals[index] is not None:
                step.rewards[index] += gamma * value_of(finals[index], slice(index, index + 1))
        return step.rewards
    beyond = values if finals is None else value_of(finals, slice(None))
    return torch.where(step.timeouts, step.rewards + gamma * beyond.flatten(), step.rewards)


def take(columns: Sequence[Tree], rows: Tree) -> list[Tree]:
    """Select the same rows of each column."""
    if isinstance(rows, Tensor):
        return [tree_map(lambda part: part.index_select(0, rows), column) for column in columns]
    return [
        tree_map(lambda part: part.take(rows, 0), column)
        if type(column) is dict
        else column.take(rows, 0)
        for column in columns
    ]


def with_rows(batch: Tree, rows: Sequence[Tree]) -> Tree:
    """Return a copy of a batch on the host, with each of `rows` that is not None in its place."""
    changed = tree_map(np.array, batch)
    for index, row in enumerate(rows):
        if row is not None:
            tree_map(lambda part, value, index=index: part.__setitem__(index, value), changed, row)
    return changed


def next_observations_of(observations: Tree, step: Step) -> Tree:
    """Where an episode has ended, the step's own observations are those of the next."""
    finals = step.final_observations
    if step.timeouts is None:
        return step.observations
    if isinstance(finals, list):
        return with_rows(step.observations, finals)

    def choose(final: Tensor, following: Tensor) -> Tensor:
        return torch.where(step.dones.reshape(-1, *[1] * (final.ndim - 1)), final, following)

    return tree_map(choose, observations if finals is None else finals, step.observations)


def _shifted(column: Tree, last: Tree) -> Tree:
    """Return each step's successor in a column of (steps, envs), which for the last is `last`."""
    shifted = torch.empty_like(column) if isinstance(column, Tensor) else np.empty_like(column)
    shifted[:-1] = column[1:]
    shifted[-1] = last
    return shifted


def merge_steps_and_envs(column: Tree) -> Tree:
    """View a column of (steps, envs, ...) with a row for each sample."""
    return column.reshape(-1, *column.shape[2:])
