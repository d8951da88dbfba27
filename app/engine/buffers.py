"""Faster versions of the methods of SB3's buffers, which work on the buffers' own arrays.

The arrays stay on the host, and there is no other copy of them: a callback may edit any row.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer, RolloutBuffer
from stable_baselines3.common.vec_env import VecNormalize

from ..jit.transfer import Array, Value, tree_map

_SCALARS = ("values", "log_probs", "advantages", "returns")
_GATHERED = 2**17  # bytes of observations
_TRANSITION = ("observations", "actions", "next_observations", "dones", "rewards", "timeouts")


def store(
    buffer: RolloutBuffer,
    observations: Value,
    actions: Array,
    rewards: Array,
    episode_starts: Array | None,
    values: Array,
    log_probs: Array,
) -> None:
    """Add a step to a rollout buffer."""
    row, stored = buffer.pos, buffer.observations
    if isinstance(stored, dict):
        for key, array in stored.items():
            array[row] = observations[key].reshape(array.shape[1:])
    else:
        stored[row] = observations.reshape(stored.shape[1:])
    buffer.actions[row] = actions.reshape(len(actions), -1)
    buffer.rewards[row] = rewards
    buffer.episode_starts[row] = episode_starts
    buffer.values[row] = values[:, 0]
    buffer.log_probs[row] = log_probs
    buffer.pos = row + 1
    if buffer.pos == buffer.buffer_size:
        buffer.full = True


def estimate_advantages(buffer: RolloutBuffer, last_values: Array, dones: Array) -> None:
    """Fill in the buffer's advantages and returns by GAE. Only the recurrence is a Python loop."""
    non_terminal = 1 - np.vstack([buffer.episode_starts[1:], dones])
    next_values = np.vstack([buffer.values[1:], last_values])
    advantages = buffer.advantages
    advantages[:] = buffer.rewards + buffer.gamma * next_values * non_terminal - buffer.values
    decays = buffer.gamma * buffer.gae_lambda * non_terminal
    # One env's steps are scalars, on which NumPy is several times quicker than on rows of one.
    rows, decays = (advantages[:, 0], decays[:, 0]) if buffer.n_envs == 1 else (advantages, decays)
    later = rows[-1]
    for step in reversed(range(len(rows) - 1)):
        later = rows[step] = rows[step] + decays[step] * later
    buffer.returns = advantages + buffer.values


def explained_variance(values: Array, returns: Array) -> float:
    """Return the share of the returns' variance that the values explain.

    It avoids `np.var`, which on a short rollout would take a tenth of the update's time.
    """

    def sum_of_squares(x: Array) -> float:
        centred = x - x.sum() / len(x)
        return float(centred.dot(centred))

    total = sum_of_squares(returns)
    return 1 - sum_of_squares(returns - values) / total if total else np.nan


def minibatches(buffer: RolloutBuffer, size: int | None) -> Iterator[list[Value]]:
    """Yield one epoch of minibatches, shuffled as by SB3, and leave the arrays as SB3 does.

    Each holds observations, actions, values, log-probabilities, advantages and returns.
    """
    assert buffer.full, "The rollout buffer is not full."
    order = np.random.permutation(buffer.buffer_size * buffer.n_envs)
    if not buffer.generator_ready:
        for name in ("observations", "actions", *_SCALARS):
            setattr(buffer, name, tree_map(buffer.swap_and_flatten, getattr(buffer, name)))
        buffer.generator_ready = True
    actions = buffer.actions
    if not isinstance(buffer.action_space, spaces.Discrete):  # which are made integers again
        actions = actions.astype(np.float32, copy=False)
    columns = [buffer.observations, actions, *(getattr(buffer, name).ravel() for name in _SCALARS)]
    size = size or len(order)
    for start in range(0, len(order), size):
        yield _take(columns, order[start : start + size])


def replay_batches(
    buffer: ReplayBuffer, count: int, size: int, gamma: float
) -> Iterator[list[Value]]:
    """Yield the `columns_of` `count` samples, from a plain buffer that nothing changes.

    Several are gathered at a time, since each gradient step leaves the processor's caches cold.
    """
    arrays = [getattr(buffer, name) for name in _TRANSITION]
    columns = [array.reshape(-1, *array.shape[2:]) for array in arrays]
    at_once = max(1, _GATHERED // (size * buffer.observations[0, 0].nbytes))
    for done in range(0, count, at_once):
        rows = np.concatenate([_draw(buffer, size) for _ in range(min(at_once, count - done))])
        obs, actions, next_obs, dones, rewards, timeouts = _take(columns, rows)
        discounts = (1 - dones * (1 - timeouts)) * np.float32(gamma)
        gathered = obs, actions, rewards[:, None], next_obs, discounts[:, None]
        starts = range(0, len(rows), size)
        yield from [[column[start : start + size] for column in gathered] for start in starts]


def is_plain(buffer: ReplayBuffer, normalizer: VecNormalize | None) -> bool:
    """Say whether sampling an SB3 buffer only takes rows of its arrays."""
    return type(buffer) is ReplayBuffer and not (normalizer or buffer.optimize_memory_usage)


def _draw(buffer: ReplayBuffer, size: int) -> Array:
    rows = np.random.randint(0, buffer.size(), size)
    if buffer.n_envs > 1:
        rows = rows * buffer.n_envs + np.random.randint(0, buffer.n_envs, size)
    return rows


def sample_on_host(buffer: ReplayBuffer, size: int, normalizer: VecNormalize | None) -> object:
    """Have a stock buffer sample a batch, which a program then sends to the GPU in one copy."""
    device = buffer.device
    buffer.device = torch.device("cpu")
    try:
        return buffer.sample(size, env=normalizer)
    finally:
        buffer.device = device


def columns_of(batch: Any, gamma: float) -> list[Value]:
    """Return a sample's observations, actions, rewards, next observations and discounts."""
    discounts = (1 - batch.dones) * (gamma if batch.discounts is None else batch.discounts)
    return [batch.observations, batch.actions, batch.rewards, batch.next_observations, discounts]


def _take(columns: Sequence[Value], rows: Array) -> list[Value]:
    return [
        {key: part.take(rows, 0) for key, part in column.items()}
        if isinstance(column, dict)
        else column.take(rows, 0)
        for column in columns
    ]
