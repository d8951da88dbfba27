"""Collecting rollouts, and serving them in minibatches, for PPO and A2C."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import methodcaller
from typing import Any, SupportsFloat

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import DTypeLike
from stable_baselines3.common import on_policy_algorithm
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import (
    DictRolloutBufferSamples,
    PyTorchObs,
    RolloutBufferSamples,
)
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from ..engine.base import Engine, noise_of
from ..engine.buffers import estimate_advantages, explained_variance, minibatches, store
from ..engine.callbacks import is_passive
from ..engine.dummy_step import quick_step_for
from ..engine.support import Parts, StandIns
from ..jit.errors import CheckFailed
from ..jit.tape import check_not_nan
from ..jit.transfer import Array, Value, to_host, tree_map
from ..learn.actor_critic import act, evaluate
from ..learn.steps import GradientStep, Loss
from ..state.users_code import find_users_code, home_of, is_known

_NOT_IN_ROLLOUTS = {"__init__", "_setup_model", "_excluded_save_params", "learn", "train"}
_has_episode = methodcaller("__contains__", "episode")
_UPDATE_INFOS = OnPolicyAlgorithm._update_info_buffer


class OnPolicyEngine(Engine):
    """The base of PPO's and A2C's engines: it collects rollouts, and steps on their `loss`."""

    stand_ins = StandIns("collect_rollouts", ("ent_coef", "vf_coef", "max_grad_norm"))
    loss: Loss  # it takes the policy first

    _with_entropy = False
    _is_reached_in_steps = True  # by code of the user's, other than a callback
    _passive_callback: BaseCallback | None = None
    _stepped: tuple[VecEnv, Callable[[Array], Any] | None] | None = None  # and its quicker step

    def parts(self) -> Parts:
        policy = self.model.policy
        return Parts([policy], [policy.optimizer], self.model.rollout_buffer)

    def expect(self, callback: BaseCallback) -> None:
        super().expect(callback)
        self._is_reached_in_steps = self._reached and _steps_run_users_code(self.model)
        self._passive_callback = callback if is_passive(callback) else None
        self._stepped = self.model.env, quick_step_for(self.model.env)

    def _read_parts(self) -> Sequence[object]:
        policy = self.model.policy
        return policy, vars(policy).get("action_dist"), policy.optimizer, self.model.rollout_buffer

    def _shared_hyper(self) -> dict[str, Any]:
        model = self.model
        if model.ent_coef:
            self._with_entropy = True  # it stays on, so that a schedule may pass through zero
        return {
            "vf_coef": float(model.vf_coef),
            "ent_coef": float(model.ent_coef) if self._with_entropy else None,
            "max_grad_norm": float(model.max_grad_norm),
            "normalize_advantage": bool(model.normalize_advantage),
            "discrete": isinstance(model.action_space, spaces.Discrete),
        }

    def _prepare(self) -> None:
        jit = self.jit
        policy = self.model.policy
        is_plain = type(self.model.rollout_buffer) in (RolloutBuffer, DictRolloutBuffer)
        self._stock_buffer = is_plain and bool(self.backend) and self._support.has_stock_buffer
        acting = partial(_checked, jit.compiled(partial(act, policy)))
        self._act = jit.program(acting, self._acting, input_attributes=noise_of(policy))
        self._value = jit.program(partial(_values_of, policy), self._acting)
        loss = jit.compiled(partial(type(self).loss, policy))
        self._prepare_gradient_step(self._step_for(loss))

    def _step_for(self, loss: Loss) -> GradientStep:
        return GradientStep(loss, self._optimizer_for(self.model.policy.optimizer))

    def _evaluate_again(self, samples: Any) -> object:
        hyper = self.jit.hyperparameters.values
        return evaluate(self.model.policy, hyper, samples.observations, samples.actions)

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: Any, n_rollout_steps: int
    ) -> bool:
        """Fill the rollout buffer as SB3 does. Return False if a callback stops training.

        Callbacks read this function's locals, so they have the names that SB3 gives them.
        """
        model = self.model
        own_infos = getattr(model._update_info_buffer, "__func__", None) is not _UPDATE_INFOS
        watched = self._watched and (own_infos or callback is not self._passive_callback)
        self._set_mode(training=False)
        n_steps = 0
        rollout_buffer.reset()
        if model.use_sde:
            model.policy.reset_noise(env.num_envs)
        callback.on_rollout_start()
        space = model.action_space
        choices = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        form = np.int64 if choices else np.float32, (env.num_envs, *(space.shape or ()))
        continuous, one_choice = isinstance(space, spaces.Box), isinstance(space, spaces.Discrete)
        fast = self._acts_fast()
        watched = watched or not fast
        plain = self._is_stock(rollout_buffer)
        quick_step = self._stepped[1] if self._stepped and self._stepped[0] is env else None
        values: Value
        log_probs: Value
        while n_steps < n_rollout_steps:
            if model.use_sde and model.sde_sample_freq > 0 and n_steps % model.sde_sample_freq == 0:
                model.policy.reset_noise(env.num_envs)
            if watched:
                obs_tensor = self._on_device(model._last_obs)
                actions, values, log_probs = self._act_for_callbacks(fast, obs_tensor, *form)
            else:
                acted = self._on_host(self._act(model._last_obs))
                if self._is_reached_in_steps:
                    self.jit.show_side_effects()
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
            if watched or self._is_reached_in_steps:
                fast = self._acts_fast()
                watched = watched or not fast
                plain = plain and self._stock_buffer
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
        if self._watched:
            self.jit.show_side_effects()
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
        if self._acts_fast():
            acted = _tensor(self._act(observations))
            if self._watched:
                self.jit.show_side_effects()
            return acted[:, 2:], acted[:, 0], acted[:, 1]
        actions, values, log_probs = self._act_in_python(observations)
        return actions, values.flatten(), log_probs

    def _acts_fast(self) -> bool:
        """Say whether a program acts. The user's own networks get the very arrays that SB3's do."""
        if self._watched:
            self.check(updating=False)
        return self._flat

    def _act_in_python(self, observations: PyTorchObs) -> tuple[Tensor, Tensor, Tensor]:
        def sample() -> tuple[Tensor, Tensor, Tensor]:
            actions, values, log_probs = self.model.policy(observations)
            check_not_nan(log_probs)
            return actions, values, log_probs

        with torch.no_grad():
            try:
                with self.jit.skipping_validation():
                    return sample()
            except (CheckFailed, RuntimeError) as error:
                return self.jit.with_validation(sample, error)

    def _on_host(self, acted: Value) -> Array:
        if type(acted) is np.ndarray:
            return acted
        array = to_host(acted)
        if not self._on_cpu and np.isnan(array[:, 1]).any():
            self._validate()
        return array

    def _on_device(self, observations: Value) -> PyTorchObs:
        if self.backend and self._on_cpu and type(observations) is np.ndarray:
            return torch.from_numpy(observations)
        return on_policy_algorithm.obs_as_tensor(  # type: ignore[attr-defined]
            observations, self.model.device
        )

    def _act_for_callbacks(
        self, fast: bool, observations: PyTorchObs, dtype: DTypeLike, shape: tuple[int, ...]
    ) -> tuple[Array, Tensor, Tensor]:
        """Act, and return what SB3 shows callbacks: actions as an array, the rest as tensors."""
        if not fast:
            actions, values, log_probs = self._act_in_python(observations)
            array = to_host(actions)
            if not self._on_cpu and np.isnan(array).any():
                self._validate()
            return array, values, log_probs
        acted = self._act(self.model._last_obs if self._on_cpu else observations)
        self.jit.show_side_effects()
        values, log_probs = _tensor(acted[:, :1]), _tensor(acted[:, 1])
        return self._on_host(acted)[:, 2:].astype(dtype).reshape(shape), values, log_probs

    def _clip_actions(self, actions: Array) -> Value:
        policy, space = self.model.policy, self.model.action_space
        if policy.squash_output:
            return policy.unscale_action(actions)
        return np.minimum(np.maximum(actions, space.low), space.high)

    def _values(self, fast: bool, observations: Value) -> Tensor:
        if fast:
            return _tensor(self._value(observations))
        return _values_of(self.model.policy, self._on_device(observations))

    def _terminal_value(self, fast: bool, info: dict[str, Any]) -> Any:
        if (last := info.get("terminal_observation")) is None:
            return 0
        space: Any = self.model.observation_space
        if isinstance(last, np.ndarray) and last.shape == space.shape:
            batch = np.array([last])
        else:  # SB3 knows the other forms that it may have
            batch = tree_map(to_host, self.model.policy.obs_to_tensor(last)[0])
        return to_host(self._values(fast, batch))[0, 0]

    def _is_stock(self, buffer: RolloutBuffer) -> bool:
        return bool(self._stock_buffer and buffer is self.model.rollout_buffer and self.backend)

    def _minibatches(self, size: int | None) -> Iterator[Sequence[Value]]:
        self._samples = None
        if self._stock_buffer:
            yield from minibatches(self.model.rollout_buffer, size)
            return
        for samples in self.model.rollout_buffer.get(size):
            if self._watched and not self._support.has_stock_buffer:
                self._after_users_code()
            self._samples = samples
            yield [getattr(samples, name) for name in RolloutBufferSamples._fields]

    def _as_samples(self, batch: Sequence[Value]) -> object:
        """Return the latest minibatch in the form that the buffer's own `get` gives it."""
        if self._samples is not None:
            return self._samples
        observations, actions, *rest = batch
        columns = observations, actions.astype(np.float32, copy=False), *rest
        kind = DictRolloutBufferSamples if isinstance(observations, dict) else RolloutBufferSamples
        return kind(*(tree_map(self.model.rollout_buffer.to_torch, column) for column in columns))

    def _end_training(self, **metrics: SupportsFloat) -> None:
        values, returns = self.model.rollout_buffer.values, self.model.rollout_buffer.returns
        metrics["explained_variance"] = explained_variance(values.ravel(), returns.ravel())
        if hasattr(self.model.policy, "log_std"):
            metrics["std"] = self.model.policy.log_std.detach().exp().mean().item()
        super()._end_training(**metrics)


def _tensor(value: Value) -> Tensor:
    tensor: Tensor = torch.from_numpy(value) if type(value) is np.ndarray else value
    return tensor


def _steps_run_users_code(model: Any) -> bool:
    """A subclass's own methods run only if they are called, and these are not within a rollout."""
    for base in type(model).__mro__:
        overridden = {name for name in vars(base) if hasattr(OnPolicyAlgorithm, name)}
        methods = {name for name in overridden if callable(vars(base)[name])} - _NOT_IN_ROLLOUTS
        has_properties = any(isinstance(each, property) for each in vars(base).values())
        if not is_known(home_of(base)) and (methods or has_properties):
            return True
    return find_users_code([model.env, model.rollout_buffer, model.policy]) is not None


def _checked(act: Callable[[PyTorchObs], Tensor], observations: PyTorchObs) -> Tensor:
    acted = act(observations)
    check_not_nan(acted[:, 1])
    return acted


def _values_of(policy: Any, observations: PyTorchObs) -> Tensor:
    with torch.no_grad():
        values: Tensor = policy.predict_values(observations)
    return values
