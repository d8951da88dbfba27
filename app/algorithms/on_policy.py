"""Collecting rollouts, and serving them in minibatches, for PPO and A2C."""

from collections.abc import Iterator, Sequence
from functools import partial
from operator import methodcaller
from typing import Any, SupportsFloat

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import DTypeLike
from stable_baselines3.common import distributions as stock
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import (
    DictRolloutBufferSamples,
    PyTorchObs,
    RolloutBufferSamples,
)
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from ..engine.base import Engine
from ..engine.buffers import each, estimate_advantages, explained_variance, minibatches, store
from ..engine.callbacks import is_passive
from ..engine.distributions import (
    Bernoulli,
    Categorical,
    Gaussian,
    LatestDistribution,
    StateDependent,
    exploration_weights,
)
from ..engine.dummy_step import quick_step_for
from ..engine.extra_loss import ExtraLoss
from ..engine.obstacles import Parts
from ..engine.transfer import Array, Value, to_host

_has_episode = methodcaller("__contains__", "episode")
_UPDATE_INFOS = OnPolicyAlgorithm._update_info_buffer
Distribution = Categorical | Bernoulli | Gaussian
DISTRIBUTIONS = (
    stock.BernoulliDistribution,
    stock.CategoricalDistribution,
    stock.DiagGaussianDistribution,
    stock.MultiCategoricalDistribution,
    stock.StateDependentNoiseDistribution,
)


class OnPolicyEngine(Engine):
    """The base of PPO's and A2C's engines: it collects rollouts, and steps on their `_loss`."""

    def read_parts(self) -> Sequence[Any]:
        policy = self.model.policy
        reimplemented = policy, policy._modules["mlp_extractor"], policy.action_dist
        return *reimplemented, self.model.rollout_buffer, policy.optimizer

    def parts(self) -> Parts:
        *reimplemented, buffer, optimizer = self.read_parts()
        return Parts(self.policy, reimplemented, buffer, [optimizer], {}, (), DISTRIBUTIONS)

    def _prepare(self) -> None:
        program, compiled = self._runner.program, self._runner.compiled
        self._stock_buffer &= type(self.rollout_buffer) in (RolloutBuffer, DictRolloutBuffer)
        self._on_cpu = self.device.type == "cpu"
        self._optimizer = self._optimizer_for(self.policy.optimizer)
        # SB3 hands a user's module the very array that it then stores, so edits must reach it.
        acting = partial(program, writes_back=not self._flat)
        self._act = acting(compiled(partial(act, self.policy)))
        self._value = acting(torch.no_grad()(self.policy.predict_values))
        self._loss_and_metrics = compiled(self._loss)
        self._differentiate = program(self._gradient)
        self._step = program(self._apply)
        self._update = program(self._minimise)
        self._with_entropy = bool(self.ent_coef) or getattr(self, "_with_entropy", False)

    def _loss(self, observations: PyTorchObs, *batch: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss of a minibatch, and the metrics to log."""
        raise NotImplementedError

    def _total_loss(self, policy: Tensor, entropy: Tensor, value: Tensor) -> Tensor:
        loss: Tensor = policy + self.vf_coef * value
        return loss + self.ent_coef * entropy if self._with_entropy else loss

    def _gradient(self, *batch: Value) -> Tensor:
        loss, metrics = self._loss_and_metrics(*batch)
        self._optimizer.differentiate(loss)
        return metrics.detach()

    def _apply(self) -> Tensor:
        self._optimizer.step(self.max_grad_norm)
        return torch.empty(0, device=self.device)

    def _minimise(self, *batch: Value) -> Tensor:
        metrics = self._gradient(*batch)
        self._apply()
        return metrics

    def _step_on(self, batch: Sequence[Value]) -> None:
        """Apply the gradient of a minibatch, with that of any `extra_loss` of the model's."""
        if extra := self._extras.get("extra_loss"):
            self._optimizer.step(
                self.max_grad_norm, self._extra_for(extra, self._as_samples(batch))
            )
        else:
            self._step()

    def _extra_for(self, extra: ExtraLoss, samples: Any) -> Tensor:
        """Call the hook. As in SB3's `train`, the latest distribution is the minibatch's."""
        latest = LatestDistribution(self.policy, samples.observations, differentiable=True)
        self.policy.action_dist.distribution = latest
        return extra(samples)

    def check(self, *, updating: bool) -> bool:
        if updating and self.backend:
            self._note_entropy()
        return super().check(updating=updating)

    def _hyperparameters_hold(self) -> bool:
        self._note_entropy()
        return super()._hyperparameters_hold()

    def _note_entropy(self) -> None:
        if self.model.ent_coef:
            self._with_entropy = True  # it stays on, so that a schedule may pass through zero

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: Any, n_rollout_steps: int
    ) -> bool:
        """Fill the rollout buffer as SB3 does. Return False if a callback stops training.

        Callbacks read this function's locals, so they have the names that SB3 gives them.
        """
        model = self.model
        own_infos = getattr(model._update_info_buffer, "__func__", None) is not _UPDATE_INFOS
        watched = self._watched and (own_infos or not is_passive(callback))
        if model.policy.training or not self._flat:
            model.policy.set_training_mode(False)
        n_steps = 0
        rollout_buffer.reset()
        if model.use_sde:
            model.policy.reset_noise(env.num_envs)
        callback.on_rollout_start()
        space = model.action_space
        choices = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        form = np.int64 if choices else np.float32, (env.num_envs, *(space.shape or ()))
        continuous, one_choice = isinstance(space, spaces.Box), isinstance(space, spaces.Discrete)
        fast = not self._watched or self.check(updating=False)
        watched = watched or not fast
        plain, quick_step = self._is_stock(rollout_buffer), quick_step_for(env)
        values: Value
        log_probs: Value
        while n_steps < n_rollout_steps:
            if model.use_sde and model.sde_sample_freq > 0 and n_steps % model.sde_sample_freq == 0:
                model.policy.reset_noise(env.num_envs)
            if watched:
                obs_tensor = self._on_device(model._last_obs)
                actions, values, log_probs = self._act_for_callbacks(fast, obs_tensor, *form)
            else:
                noise = self._noise() if model.use_sde else ()
                acted = to_host(self._act(model._last_obs, *noise))
                actions = acted[:, 2:].astype(form[0]).reshape(form[1])
                values, log_probs = acted[:, :1], acted[:, 1]
            clipped_actions = self._clip_actions(actions) if continuous else actions
            step_envs = quick_step if quick_step and not watched else env.step
            new_obs, rewards, dones, infos = step_envs(clipped_actions)
            model.num_timesteps += env.num_envs
            if watched:
                callback.update_locals(locals() | {"self": model})
            if not callback.on_step():
                callback.update_locals(locals() | {"self": model})
                return False
            if watched or self._reached:
                fast = self.check(updating=False)
                watched = watched or not fast
            n_steps += 1
            if watched and one_choice:
                actions = actions.reshape(-1, 1)
            if watched or True in dones.tolist() or any(map(_has_episode, infos)):
                model._update_info_buffer(infos, dones)
                for idx, done in enumerate(dones):
                    # Bootstrap from the last value where a time limit ended the episode.
                    if done and infos[idx].get("TimeLimit.truncated", False):
                        rewards[idx] += model.gamma * self._terminal_value(fast, infos[idx])
            step = model._last_obs, actions, rewards, model._last_episode_starts
            if not watched and plain:
                store(rollout_buffer, *step, values, log_probs)
            elif self._is_stock(rollout_buffer):
                store(rollout_buffer, *step, to_host(values), to_host(log_probs))
            else:
                rollout_buffer.add(*step, _tensor(values), _tensor(log_probs))
            model._last_obs, model._last_episode_starts = new_obs, dones
        values = self._values(fast, new_obs)
        if self._is_stock(rollout_buffer):
            estimate_advantages(rollout_buffer, to_host(values)[:, 0], dones)
        else:
            rollout_buffer.compute_returns_and_advantage(last_values=values, dones=dones)
        callback.update_locals(locals() | {"self": model})
        callback.on_rollout_end()
        return True

    def act_on_device(self, observations: PyTorchObs) -> tuple[Tensor, Tensor, Tensor]:
        """Return the actions, values and log-probabilities, without leaving the device."""
        if self.backend and (not self._watched or self.check(updating=False)):
            acted = _tensor(self._act(observations))
            return acted[:, 2:], acted[:, 0], acted[:, 1]
        with torch.no_grad():
            actions, values, log_probs = self.policy(observations)
        return actions, values.flatten(), log_probs

    def _on_device(self, observations: Value) -> PyTorchObs:
        if self._on_cpu and type(observations) is np.ndarray:
            return torch.from_numpy(observations)
        return obs_as_tensor(observations, self.device)

    def _noise(self) -> tuple[Tensor, ...]:
        return exploration_weights(self.model.policy.action_dist, self.model.n_envs)

    def _act_for_callbacks(
        self, fast: bool, observations: PyTorchObs, dtype: DTypeLike, shape: tuple[int, ...]
    ) -> tuple[Array, Tensor, Tensor]:
        """Act, and return what SB3 shows callbacks: actions as an array, the rest as tensors."""
        if not fast:
            with torch.no_grad():
                actions, values, log_probs = self.policy(observations)
            return to_host(actions), values, log_probs
        model = self.model
        acted = self._act(model._last_obs if self._on_cpu else observations, *self._noise())
        model.policy.action_dist.distribution = LatestDistribution(model.policy, observations)
        values, log_probs = _tensor(acted[:, :1]), _tensor(acted[:, 1])
        return to_host(acted)[:, 2:].astype(dtype).reshape(shape), values, log_probs

    def _clip_actions(self, actions: Array) -> Value:
        policy, space = self.model.policy, self.model.action_space
        if policy.squash_output:
            return policy.unscale_action(actions)
        return np.minimum(np.maximum(actions, space.low), space.high)

    def _values(self, fast: bool, observations: Value) -> Tensor:
        if fast:
            return _tensor(self._value(observations))
        with torch.no_grad():
            values: Tensor = self.policy.predict_values(self._on_device(observations))
        return values

    def _terminal_value(self, fast: bool, info: dict[str, Any]) -> Any:
        if (last := info.get("terminal_observation")) is None:
            return 0
        space: Any = self.observation_space
        if isinstance(last, np.ndarray) and last.shape == space.shape:
            batch = np.array([last])
        else:  # SB3 knows the other forms that it may have
            batch = each(to_host, self.policy.obs_to_tensor(last)[0])
        return to_host(self._values(fast, batch))[0, 0]

    def _is_stock(self, buffer: RolloutBuffer) -> bool:
        return bool(self._stock_buffer and buffer is self.model.rollout_buffer and self.backend)

    def _minibatches(self, size: int | None) -> Iterator[Sequence[Value]]:
        if self._stock_buffer:
            yield from minibatches(self.rollout_buffer, size)
            return
        for samples in self.rollout_buffer.get(size):
            self._samples = samples
            yield [getattr(samples, name) for name in RolloutBufferSamples._fields]

    def _as_samples(self, batch: Sequence[Value]) -> object:
        """Return the latest minibatch in the form that the buffer's own `get` gives it."""
        if not self._stock_buffer:
            return self._samples
        observations, actions, *rest = batch
        columns = observations, actions.astype(np.float32, copy=False), *rest
        kind = DictRolloutBufferSamples if isinstance(observations, dict) else RolloutBufferSamples
        return kind(*(each(self.model.rollout_buffer.to_torch, column) for column in columns))

    def _end_training(self, **metrics: SupportsFloat) -> None:
        values, returns = self.rollout_buffer.values, self.rollout_buffer.returns
        metrics["explained_variance"] = explained_variance(values.ravel(), returns.ravel())
        if hasattr(self.policy, "log_std"):
            metrics["std"] = self.policy.log_std.detach().exp().mean().item()
        super()._end_training(**metrics)


def _tensor(value: Value) -> Tensor:
    tensor: Tensor = torch.from_numpy(value) if type(value) is np.ndarray else value
    return tensor


def forward(
    policy: ActorCriticPolicy, observations: PyTorchObs, weights: Tensor | None = None
) -> tuple[Distribution, Tensor]:
    """Run the policy, and return its distribution over actions and its values."""
    features: Value = policy.extract_features(observations)
    for_actor, for_critic = (features, features) if policy.share_features_extractor else features
    latent = policy.mlp_extractor.forward_actor(for_actor)
    values = policy.value_net(policy.mlp_extractor.forward_critic(for_critic)).squeeze(1)
    outputs, kind = policy.action_net(latent), policy.action_dist
    if isinstance(kind, stock.CategoricalDistribution):
        return Categorical(outputs, [kind.action_dim]), values
    if isinstance(kind, stock.MultiCategoricalDistribution):
        return Categorical(outputs, list(map(int, kind.action_dims))), values
    if isinstance(kind, stock.BernoulliDistribution):
        return Bernoulli(outputs), values
    if isinstance(kind, stock.StateDependentNoiseDistribution):
        return StateDependent(kind, outputs, policy.log_std, latent, weights), values
    return Gaussian(outputs, policy.log_std), values


@torch.no_grad()
def act(policy: ActorCriticPolicy, observations: PyTorchObs, *weights: Tensor) -> Tensor:
    """Sample actions, and return a row for each env: value, log-probability, action.

    They are one tensor so that one transfer brings them all to the host.
    """
    distribution, values = forward(policy, observations, *weights)
    actions = distribution.sample()
    return torch.cat([values[:, None], distribution.log_prob(actions)[:, None], actions.float()], 1)


def evaluate(
    policy: ActorCriticPolicy, observations: PyTorchObs, actions: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the values, the log-probabilities of `actions`, and the entropy loss."""
    distribution, values = forward(policy, observations)
    log_probs, entropy = distribution.log_prob(actions), distribution.entropy()
    return values, log_probs, log_probs.mean() if entropy is None else -entropy.mean()


def standardised(advantages: Tensor) -> Tensor:
    """Scale the advantages to a mean of 0 and a standard deviation of 1."""
    centred = advantages - advantages.mean()
    return centred / (((centred**2).sum() / (len(centred) - 1)).sqrt() + 1e-8)
