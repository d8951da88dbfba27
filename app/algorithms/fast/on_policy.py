"""Collecting rollouts, and serving them in minibatches, for PPO and A2C."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.utils import explained_variance
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from app.algorithms.backends.program import Value, to_host
from app.algorithms.fast import actor_critic
from app.algorithms.fast.base import FastAlgorithm
from app.algorithms.fast.distributions import exploration_weights
from app.algorithms.fast.storage import as_rows, each, fits_on, take

_COLUMNS = ("observations", "actions", "values", "log_probs", "advantages", "returns")


class FastOnPolicy(FastAlgorithm, OnPolicyAlgorithm):
    def _prepare(self) -> None:
        self._optimizer = self._flatten(self.policy.optimizer)
        self._act = self._program(self.backend.compiled(partial(actor_critic.act, self.policy)))
        self._value = self._program(torch.no_grad()(self.policy.predict_values))
        self._loss_and_figures = self.backend.compiled(self._loss)
        self._differentiate = self._program(self._gradient)
        self._step = self._program(self._apply)

    def _loss(self, *batch: Any) -> tuple[Tensor, Tensor]:
        """The loss of a minibatch, and the figures to log."""
        raise NotImplementedError

    def _total_loss(self, policy: Tensor, entropy: Tensor, value: Tensor) -> Tensor:
        loss = policy + self.vf_coef * value
        return loss + self.ent_coef * entropy if self.ent_coef else loss

    def _gradient(self, *batch: Any) -> Tensor:
        loss, figures = self._loss_and_figures(*batch)
        self._optimizer.differentiate(loss)
        return figures.detach()

    def _apply(self) -> Tensor:
        self._optimizer.step(self.max_grad_norm)
        return torch.empty(0, device=self.device)

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: Any, n_rollout_steps: int
    ) -> bool:
        """As SB3's, with its names for the locals that callbacks read."""
        policy, buffer, space = self.policy, rollout_buffer, self.action_space
        policy.set_training_mode(False)
        if buffer.generator_ready:  # a callback has had SB3 reshape its arrays
            buffer.reset()
        buffer.pos, buffer.full = 0, False
        if self.use_sde:
            policy.reset_noise(env.num_envs)
        callback.on_rollout_start()
        shape = (env.num_envs, *(space.shape or ()))
        whole = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        for n_steps in range(n_rollout_steps):
            if self.use_sde and self.sde_sample_freq > 0 and n_steps % self.sde_sample_freq == 0:
                policy.reset_noise(env.num_envs)
            observations = self._last_obs
            weights = exploration_weights(policy.action_dist) if self.use_sde else ()
            acted = to_host(self._act(observations, *weights))
            actions = acted[:, 2:].astype(np.int64 if whole else np.float32).reshape(shape)
            clipped_actions = actions
            if isinstance(space, spaces.Box):
                clipped_actions = (
                    policy.unscale_action(actions)
                    if policy.squash_output
                    else np.minimum(np.maximum(actions, space.low), space.high)
                )
            new_obs, rewards, dones, infos = env.step(clipped_actions)
            self.num_timesteps += env.num_envs
            if getattr(callback, "reads_locals", True):
                values, log_probs = torch.from_numpy(acted[:, :1]), torch.from_numpy(acted[:, 1])
                obs_tensor = each(torch.as_tensor, observations)
                callback.update_locals(locals())
            if not callback.on_step():
                return False
            if True in dones.tolist():
                self._update_info_buffer(infos, dones)
                self._bootstrap(rewards, dones, infos)
            _store(buffer.observations, n_steps, observations)
            buffer.actions[n_steps] = acted[:, 2:]
            buffer.rewards[n_steps] = rewards
            buffer.episode_starts[n_steps] = self._last_episode_starts
            buffer.values[n_steps] = acted[:, 0]
            buffer.log_probs[n_steps] = acted[:, 1]
            buffer.pos = n_steps + 1
            self._last_obs, self._last_episode_starts = new_obs, dones  # type: ignore[assignment]
        buffer.full = True
        values = torch.as_tensor(self._value(new_obs))
        _estimate_advantages(buffer, to_host(values)[:, 0], dones)
        callback.update_locals(locals())
        callback.on_rollout_end()
        return True

    def _bootstrap(self, rewards: NDArray[Any], dones: NDArray[Any], infos: list[Any]) -> None:
        """An episode that was cut short would have gone on to earn its last state's value."""
        for index in np.flatnonzero(dones):
            last = infos[index].get("terminal_observation")
            if last is not None and infos[index].get("TimeLimit.truncated", False):
                value = self._value(each(lambda part: np.array([part]), last))
                rewards[index] += self.gamma * to_host(value)[0, 0]

    def _rollout(self) -> list[Value]:
        """The buffer's columns with a row for each transition, on the learner's GPU if they fit."""
        columns = [as_rows(getattr(self.rollout_buffer, name)) for name in _COLUMNS]
        if fits_on(self.device, columns):
            return [each(partial(torch.as_tensor, device=self.device), c) for c in columns]
        return columns

    def _minibatches(self, columns: list[Value], size: int) -> Iterator[list[Value]]:
        # The same shuffle as SB3's, whose rows run env by env.
        envs, steps = np.divmod(np.random.permutation(self.n_steps * self.n_envs), self.n_steps)
        order: Any = steps * self.n_envs + envs
        if torch.is_tensor(columns[-1]):
            order = torch.as_tensor(order, device=self.device)
        for start in range(0, len(order), size):
            yield take(columns, order[start : start + size])

    def _record(self, **figures: Any) -> None:
        values, returns = self.rollout_buffer.values, self.rollout_buffer.returns
        figures["explained_variance"] = explained_variance(values.ravel(), returns.ravel())
        if hasattr(self.policy, "log_std"):
            figures["std"] = self.policy.log_std.detach().exp().mean().item()
        super()._record(**figures)


def _store(arrays: Any, row: int, observations: Any) -> None:
    if isinstance(arrays, dict):
        for key, array in arrays.items():
            _store(array, row, observations[key])
    else:
        arrays[row] = observations.reshape(arrays.shape[1:])


def _estimate_advantages(buffer: Any, last_values: NDArray[Any], dones: NDArray[Any]) -> None:
    """Generalised advantage estimation, with only its recurrence left in the loop."""
    going_on = 1 - np.vstack([buffer.episode_starts[1:], dones])
    next_values = np.vstack([buffer.values[1:], last_values])
    advantages = buffer.rewards + buffer.gamma * next_values * going_on - buffer.values
    decays = buffer.gamma * buffer.gae_lambda * going_on
    later = advantages[-1]
    for now, decay in zip(advantages[-2::-1], decays[-2::-1], strict=True):
        now += decay * later
        later = now
    buffer.advantages, buffer.returns = advantages, advantages + buffer.values
