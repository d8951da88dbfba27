"""Acting, and serving batches, for DQN, SAC, TD3 and DDPG. SB3's own loop collects for them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar, SupportsFloat

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor

from ..engine.base import Engine, noise_of
from ..engine.buffers import columns_of, is_plain, replay_batches, sample_on_host
from ..engine.extra_loss import Hook
from ..engine.support import Support
from ..jit.tape import check_not_nan
from ..jit.transfer import Array, Value, as_tensor, to_host
from ..learn.critics import Target

# What SB3 does to act, around the policy's `_predict`.
PREDICTING = ("predict", "obs_to_tensor")


class OffPolicyEngine(Engine):
    """The base of the off-policy engines: it acts, and samples the replay buffer."""

    def _prepare(self) -> None:
        policy = self.model.policy
        self._stock_buffer = bool(self.backend) and self._support.has_stock_buffer
        actor = getattr(policy, "actor", policy)
        acting = partial(_checked, self.jit.compiled(partial(_explore, policy)))
        self._act = self.jit.program(acting, self._acting, input_attributes=noise_of(actor))

    def act_to_collect(self) -> Array | None:
        """Return the actions for the model's latest observations, or None if SB3's code must."""
        if not self._acts_fast():
            return None
        return self._actions_for(self.model._last_obs)

    def act_on_device(self, observations: PyTorchObs) -> Tensor:
        """Return the actions to explore with, between -1 and 1, without leaving the device."""
        self._set_mode(training=False)
        if not self._acts_fast():
            with self.jit.skipping_validation():
                return _explore(self.model.policy, observations)
        actions = as_tensor(self._act(observations))
        if self._watched:
            self.jit.show_side_effects()
        return actions

    def _acts_fast(self) -> bool:
        if self._watched and self._flat:
            self._set_mode(training=False)  # as `predict` does, whatever a callback has left
            self.check(updating=False)
        return self._flat and self._support.has_stock_predict

    def _actions_for(self, observations: Value) -> Array:
        model = self.model
        actions = to_host(self._act(observations))
        if self._watched:
            self.jit.show_side_effects()
        if not isinstance(model.action_space, spaces.Box):
            return actions
        if not self._on_cpu and np.isnan(actions).any():
            self._validate()
        actions = actions.reshape(-1, *model.action_space.shape)
        if model.policy.squash_output:
            unscaled: Array = model.policy.unscale_action(actions)
            return unscaled
        return np.clip(actions, model.action_space.low, model.action_space.high)

    def _batches(self, count: int, size: int) -> Iterator[Sequence[Value]]:
        model = self.model
        is_undisturbed = self._flat and self._stock_buffer and not self._extras  # by users' code
        if is_undisturbed and is_plain(model.replay_buffer, model._vec_normalize_env):
            yield from replay_batches(model.replay_buffer, count, size, model.gamma)
            return
        for _ in range(count):
            buffer = model.replay_buffer
            normalizer = model._vec_normalize_env
            if not self._stock_buffer or self._extras:
                self._samples = buffer.sample(size, env=normalizer)
            else:
                self._samples = sample_on_host(buffer, size, normalizer)
            if self._reached or (self._watched and not self._stock_buffer):
                self._after_users_code()
            yield columns_of(self._samples, model.gamma)


class ActorCriticsEngine(OffPolicyEngine):
    """The base of SAC's and TD3's engines, which train an actor and several critics."""

    hooks: ClassVar[Sequence[Hook]] = (
        Hook("extra_critic_loss", "critic.optimizer", "critic_loss"),
        Hook("extra_actor_loss", "actor.optimizer", "actor_loss"),
    )

    def _can_train(self) -> bool:
        """Extra losses come between the steps of one update, so SB3's own `train` makes it."""
        return not self._extras

    def _why_not_flat(self, support: Support) -> str | None:
        if self._extras:
            return f"the update calls your {next(iter(self._extras))}"
        return support.why_not_flat

    def _prepare_updates(self, run: Callable[..., Tensor]) -> None:
        """Make a program for each value of the two flags that `run` takes first."""
        self._updates = {
            flags: self.jit.program(partial(run, *flags), self._updating, takes_hyper=True)
            for flags in itertools.product((False, True), repeat=2)
        }

    def _target_of(self, name: str, statistics: str) -> Target:
        model = self.model
        copies = zip(
            getattr(model, f"{statistics}_target"), getattr(model, statistics), strict=True
        )
        target = getattr(model, f"{name}_target")
        return Target(target, getattr(model, name), list(copies), is_flat=self._flat)

    def _end_update(self, read_metrics: Callable[[], dict[str, SupportsFloat]]) -> None:
        """Reading the metrics waits for the device, so a collector there does it now and then."""
        if self.collector:
            self.collector.read_metrics = read_metrics
        self._end_training(**({} if self.collector else read_metrics()))


def _explore(policy: Any, observations: PyTorchObs) -> Tensor:
    with torch.no_grad():
        actions: Tensor = policy._predict(observations, deterministic=False)
    return actions


def _checked(explore: Callable[[PyTorchObs], Tensor], observations: PyTorchObs) -> Tensor:
    actions = explore(observations)
    if actions.is_floating_point():
        check_not_nan(actions)
    return actions
