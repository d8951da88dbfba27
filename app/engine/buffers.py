"""What SB3's own buffers do, on their own arrays, with less overhead.

The arrays stay on the host, and there is no other copy of them: a callback may edit any row.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from .transfer import Value

Array = NDArray[Any]

_FIGURES = ("values", "log_probs", "advantages", "returns")
_TRANSITION = ("observations", "actions", "next_observations", "dones", "rewards", "timeouts")


def each(function: Callable[[Any], Any], column: Value) -> Value:
    if isinstance(column, dict):
        return {key: function(part) for key, part in column.items()}
    return function(column)


def store(
    buffer: Any,
    observations: Value,
    actions: Array,
    rewards: Array,
    episode_starts: Any,
    values: Array,
    log_probs: Array,
) -> None:
    """Add a step to a rollout buffer."""
    row, kept = buffer.pos, buffer.observations
    if isinstance(kept, dict):
        for key, array in kept.items():
            array[row] = observations[key].reshape(array.shape[1:])
    else:
        kept[row] = observations.reshape(kept.shape[1:])
    buffer.actions[row] = actions.reshape(len(actions), -1)
    buffer.rewards[row] = rewards
    buffer.episode_starts[row] = episode_starts
    buffer.values[row] = values[:, 0]
    buffer.log_probs[row] = log_probs
    buffer.pos = row + 1
    if buffer.pos == buffer.buffer_size:
        buffer.full = True


def estimate_advantages(buffer: Any, last_values: Array, dones: Array) -> None:
    """Generalised advantage estimation, with only its recurrence left in the loop."""
    going_on = 1 - np.vstack([buffer.episode_starts[1:], dones])
    next_values = np.vstack([buffer.values[1:], last_values])
    advantages = buffer.advantages
    advantages[:] = buffer.rewards + buffer.gamma * next_values * going_on - buffer.values
    decays = buffer.gamma * buffer.gae_lambda * going_on
    later = advantages[-1]
    for now, decay in zip(advantages[-2::-1], decays[-2::-1], strict=True):
        now += decay * later
        later = now
    buffer.returns = advantages + buffer.values


def explained_variance(values: Array, returns: Array) -> float:
    """On a short rollout, `np.var` would take a tenth of the update's time."""

    def spread(x: Array) -> float:
        centred = x - x.sum() / len(x)
        return float(centred.dot(centred))

    total = spread(returns)
    return 1 - spread(returns - values) / total if total else np.nan


def minibatches(buffer: Any, size: int | None) -> Iterator[list[Value]]:
    """One epoch over a rollout buffer, with SB3's shuffle. It leaves the arrays as SB3 does."""
    assert buffer.full, "The rollout buffer is not full."
    order = np.random.permutation(buffer.buffer_size * buffer.n_envs)
    if not buffer.generator_ready:
        for name in ("observations", "actions", *_FIGURES):
            setattr(buffer, name, each(buffer.swap_and_flatten, getattr(buffer, name)))
        buffer.generator_ready = True
    actions = buffer.actions
    actions = actions if actions.dtype == np.int64 else actions.astype(np.float32, copy=False)
    columns = [buffer.observations, actions, *(getattr(buffer, name).ravel() for name in _FIGURES)]
    size = size or len(order)
    for start in range(0, len(order), size):
        yield _take(columns, order[start : start + size])


def replay_batch(
    buffer: Any, stock: bool, size: int, gamma: float, normalizer: VecNormalize | None
) -> list[Value]:
    """Observations, actions, rewards, next observations, and the discounts on their values."""
    if stock and type(buffer) is ReplayBuffer and not (normalizer or buffer.optimize_memory_usage):
        rows = np.random.randint(0, buffer.size(), size)
        if buffer.n_envs > 1:
            rows = rows * buffer.n_envs + np.random.randint(0, buffer.n_envs, size)
        arrays = [getattr(buffer, name) for name in _TRANSITION]
        columns = [array.reshape(-1, *array.shape[2:]) for array in arrays]
        now, actions, then, dones, rewards, timeouts = _take(columns, rows)
        discounts = (1 - dones * (1 - timeouts)) * np.float32(gamma)
        return [now, actions, rewards[:, None], then, discounts[:, None]]
    device = buffer.device
    if stock:  # a program sends the whole batch to the GPU in one copy
        buffer.device = torch.device("cpu")
    try:
        batch = buffer.sample(size, env=normalizer)
    finally:
        buffer.device = device
    discounts = (1 - batch.dones) * (gamma if batch.discounts is None else batch.discounts)
    return [batch.observations, batch.actions, batch.rewards, batch.next_observations, discounts]


def _take(columns: Sequence[Value], rows: Array) -> list[Value]:
    return [
        {key: part.take(rows, 0) for key, part in column.items()}
        if isinstance(column, dict)
        else column.take(rows, 0)
        for column in columns
    ]
