"""Give a subclass whole transitions: for its `extra_reward`, and for its extra loss's batches.

It is a callback, since every loop that collects calls those: the engine's, SB3's and the user's.
"""

import contextlib
import functools
from collections import namedtuple
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import BaseBuffer, RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor

from ..errors import RequestError
from ..jit.transfer import as_tensor, to_host
from ..learn.storage import NumpyRng, Rollout, merge_steps_and_envs, next_observations_of, take
from ..trees import Tree, tree_leaves, tree_map
from .buffers import is_on_device, rollout_of
from .host_envs import STEP_LOCALS, as_step
from .overrides import is_overridden, replaced

_GAE = "compute_returns_and_advantage"


class TransitionBatch(NamedTuple):
    """What `extra_reward` gets: a row for each transition, in the form of an extra loss's batch."""

    observations: PyTorchObs
    actions: Tensor
    next_observations: PyTorchObs  # where an episode has ended, its last


def around(model: Any, callback: BaseCallback) -> BaseCallback:
    """Return a model's callback, within one that follows the transitions if it needs that."""
    is_on_policy = hasattr(model, "rollout_buffer")
    has_bonus = is_overridden(model, "extra_reward")
    if not (has_bonus or (is_on_policy and model.needs_next_observations)):
        return callback
    if isinstance(getattr(model, "replay_buffer", None), HerReplayBuffer):
        raise RequestError(
            f"HER computes its rewards anew, which would drop {type(model).__name__}.extra_reward. "
            "Add the bonus in the env's compute_reward, or use a plain replay buffer."
        )
    follower = (_OverRollouts if is_on_policy else _AtEachStep)([callback])
    follower.init_callback(model)
    return follower


class _Follower(CallbackList):
    model: Any

    def _init_callback(self) -> None:
        """Its one callback has had that call."""

    def _agreed(self, goes_on: bool) -> bool:
        """Ranks that are to pool their transitions must first hear of one that ends training."""
        ranks = self.model.fast_engine.jit.ranks
        if ranks and is_overridden(self.model, "extra_reward"):
            return all(ranks.share(goes_on))
        return goes_on

    def _bonus_by_env(self, *columns: Tree) -> Tensor:
        """Ask for the bonus (steps, envs) of some transitions, among those of all the ranks."""
        model, ranks = self.model, self.model.fast_engine.jit.ranks
        steps = len(tree_leaves(columns)[0])
        if ranks is None:
            return self._bonus(*tree_map(merge_steps_and_envs, columns)).reshape(steps, -1)
        whole = tree_map(lambda part: ranks.joined(as_tensor(part), axis=1), columns)
        with replaced(model, "n_envs", model.n_envs * ranks.count):
            bonus = self._bonus(*tree_map(merge_steps_and_envs, whole))
        return bonus.reshape(steps, ranks.count, -1)[:, ranks.number]

    def _bonus(self, *columns: Tree) -> Tensor:
        """Ask for the bonus (rows,) of some transitions."""
        model = self.model
        batch = TransitionBatch(*tree_map(functools.partial(_copy_on, model.device), columns))
        rows = len(batch.actions)
        with torch.no_grad():
            bonus = model.extra_reward(batch)
        shape = getattr(bonus, "shape", None)
        if not isinstance(bonus, Tensor | np.ndarray) or shape not in ((rows,), (rows, 1)):
            found = repr(bonus) if shape is None else f"the shape {tuple(shape)}"
            raise RequestError(
                f"{type(model).__name__}.extra_reward must return a tensor with one number for "
                f"each of the {rows} transitions, and it returned {found}."
            )
        bonus = as_tensor(bonus).detach().flatten().float()
        model.logger.record("rollout/extra_reward", bonus.mean().item())
        return bonus


class _AtEachStep(_Follower):
    """Adds the bonus before a step goes into the replay buffer, so it is asked for only once."""

    def _on_step(self) -> bool:
        if not self._agreed(super()._on_step()):
            return False
        model = self.model
        step = as_step(*(self.locals[name] for name in STEP_LOCALS))
        shapes = model.replay_buffer.obs_shape
        observations = _in_shapes(model._last_obs, shapes)
        following = _in_shapes(next_observations_of(None, step), shapes)
        actions = self.locals["buffer_actions"].reshape(model.n_envs, -1)
        of_one_step = tree_map(lambda part: part[None], (observations, actions, following))
        bonus = to_host(self._bonus_by_env(*of_one_step)[0])
        normalizer = model.get_vec_normalize_env()
        if normalizer is None:
            step.rewards[:] += bonus
        else:  # the buffer holds rewards as they were before it
            normalizer.old_reward = normalizer.old_reward + bonus
        return True


class _OverRollouts(_Follower):
    """Keeps each step's next observations, and adds the bonus once the rollout is whole."""

    def _on_rollout_start(self) -> None:
        self._following: list[Tree] = []
        self._has_added = False
        super()._on_rollout_start()

    def _on_step(self) -> bool:
        buffer = self.model.rollout_buffer
        is_last = len(self._following) + 1 == buffer.buffer_size
        goes_on = super()._on_step()
        if (is_last or not goes_on) and not self._agreed(goes_on):
            return False
        envs = self.model.fast_engine.device_envs
        if envs:
            following = next_observations_of(envs.observations, envs.latest_step)
            self._following.append(tree_map(Tensor.clone, following))
        else:
            step = as_step(*(self.locals[name] for name in STEP_LOCALS))
            self._following.append(tree_map(np.array, next_observations_of(None, step)))
        if is_last and getattr(getattr(buffer, _GAE), "__func__", None) is not _STOCK_GAE:
            self._add_before_own_estimate(buffer)
        return True

    def _on_rollout_end(self) -> None:
        if not self._has_added:
            self._add_after_gae(self.model.rollout_buffer)
        super()._on_rollout_end()

    def _add_before_own_estimate(self, buffer: RolloutBuffer) -> None:
        estimate = getattr(buffer, _GAE)
        stack = contextlib.ExitStack()

        def add_and_estimate(*arguments: object, **named: object) -> None:
            stack.close()
            self._add_to_rewards(buffer)
            estimate(*arguments, **named)

        stack.enter_context(replaced(buffer, _GAE, add_and_estimate))

    def _add_after_gae(self, buffer: RolloutBuffer) -> None:
        """GAE is linear in the rewards, so the bonus's advantages can be added to the env's."""
        bonus = self._add_to_rewards(buffer)
        if bonus is None:
            return
        columns = rollout_of(buffer).columns
        zeros = 0 * columns["episode_starts"]
        own = {"rewards": bonus, "values": zeros, "advantages": 0 * zeros}
        own["episode_starts"] = columns["episode_starts"]
        alone = Rollout(buffer, own, NumpyRng())
        alone.estimate_advantages(zeros[0], zeros[0], buffer.gamma, buffer.gae_lambda)
        columns["advantages"] += own["advantages"]
        columns["returns"] += own["advantages"]

    def _add_to_rewards(self, buffer: RolloutBuffer) -> Tree:
        """Return the bonus (steps, envs), if the model gives one."""
        self._has_added = True
        columns = rollout_of(buffer).columns
        following = tree_map(_stacked_like, columns["observations"], *self._following)
        self._following = []
        if self.model.needs_next_observations:
            self.model.fast_engine.next_observations = NextObservations(buffer, following)
        if not is_overridden(self.model, "extra_reward"):
            return None
        transitions = columns["observations"], as_tensor(columns["actions"]).float(), following
        bonus: Tree = self._bonus_by_env(*transitions)
        bonus = bonus.to(self.model.device) if is_on_device(buffer) else to_host(bonus)
        bonus = bonus.reshape(columns["rewards"].shape)
        columns["rewards"] += bonus
        return bonus


_STOCK_GAE = getattr(RolloutBuffer, _GAE)


class NextObservations:
    """Those of one rollout, in the order in which its buffer numbers the samples."""

    def __init__(self, buffer: RolloutBuffer, by_step: Tree) -> None:
        flatten = merge_steps_and_envs if is_on_device(buffer) else BaseBuffer.swap_and_flatten
        self.rows = tree_map(flatten, by_step)
        self._latest: Tree = None  # of the batch that the buffer's own `get` gave last
        self._buffer: Any = buffer

    def copy_rows(self, to: tuple[Tree, Tree], source: tuple[Tree, Tree]) -> None:
        """Copy some over others, on the host. Each is given as its steps and its envs."""
        first, second = (envs * self._buffer.buffer_size + steps for steps, envs in (to, source))
        for part in tree_leaves(self.rows):
            part[first] = part[second]

    @contextlib.contextmanager
    def following_get(self) -> Iterator[None]:
        """Note which of them belong to each batch that the buffer gives within the block."""
        buffer = self._buffer
        get_samples = buffer._get_samples

        def get_and_keep(indices: Tree, *arguments: object, **named: object) -> object:
            samples = get_samples(indices, *arguments, **named)
            [rows] = take([self.rows], indices)
            if hasattr(buffer, "pad"):  # a recurrent policy's
                rows = tree_map(lambda part: buffer.pad(part).flatten(0, 1), rows)
            self._latest = tree_map(functools.partial(_copy_on, buffer.device), rows)
            return samples

        with replaced(buffer, "_get_samples", get_and_keep):
            yield

    def added_to(self, samples: object) -> object:
        """Return the latest such batch, with them."""
        if self._latest is None:
            raise RequestError(
                "needs_next_observations cannot follow this buffer's batches. Have its `get` call "
                "`_get_samples` with their indices, as SB3's does."
            )
        return with_next_observations(samples, self._latest)


def with_next_observations(samples: Any, following: Tree) -> object:
    """Return a rollout buffer's samples with one more field."""
    kind: type = type(samples)
    return _extended(kind)(*samples, following)


@functools.cache
def _extended(kind: Any) -> Callable[..., object]:
    return namedtuple(kind.__name__, [*kind._fields, "next_observations"])


def _stacked_like(column: Tree, *steps: Tree) -> Tree:
    if isinstance(column, Tensor):
        return torch.stack(steps).reshape(column.shape)
    return np.array(steps, column.dtype).reshape(column.shape)


def _in_shapes(observations: Tree, shapes: Any) -> Tree:
    if isinstance(shapes, dict):
        return {key: _in_shapes(observations[key], shape) for key, shape in shapes.items()}
    return observations.reshape(-1, *shapes)


def _copy_on(device: torch.device, value: Tree) -> Tensor:
    return as_tensor(value).to(device, copy=True)
