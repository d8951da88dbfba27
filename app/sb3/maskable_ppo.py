"""sb3-contrib's PPO with action masks."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sb3_contrib
from sb3_contrib.common.maskable import buffers
from sb3_contrib.ppo_mask import ppo_mask
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from ..envs.wrappers import MASKS
from ..learn.actor_critic import COLUMNS
from ..learn.collect import Row
from ..trees import Tree
from .algorithm import DeviceChecked, FastOnPolicy, engine_for
from .buffers import MovableRollouts, rollout_of
from .collectors import RolloutCollector
from .device_constants import FillingConstants
from .device_path import leave_device_if_needed
from .engine import Engine
from .on_policy import has_minibatch_of_one
from .ppo import PPOEngine

_BUFFERS = (buffers.MaskableRolloutBuffer, buffers.MaskableDictRolloutBuffer)


class _MovableMasks(MovableRollouts):
    def samples_on_device(self, batch_size: int | None) -> Iterator[Any]:
        yield from map(_as_samples, rollout_of(self).minibatches((*COLUMNS, MASKS), batch_size))


class MaskableRolloutBuffer(_MovableMasks, buffers.MaskableRolloutBuffer):  # type: ignore[misc]
    stock_class = buffers.MaskableRolloutBuffer


class MaskableDictRolloutBuffer(_MovableMasks, buffers.MaskableDictRolloutBuffer):  # type: ignore[misc]
    stock_class = buffers.MaskableDictRolloutBuffer


def _as_samples(batch: Sequence[Tree]) -> object:
    if isinstance(batch[0], dict):
        return buffers.MaskableDictRolloutBufferSamples(*batch)
    return buffers.MaskableRolloutBufferSamples(*batch)


def mask_reader(engine: Engine, env: VecEnv) -> Callable[[], Row]:
    """Return a function that asks the envs for their masks, wherever those are."""
    if envs := engine.device_envs:
        return lambda: {MASKS: envs.action_masks()}
    return lambda: {MASKS: ppo_mask.get_action_masks(env)}  # type: ignore[attr-defined]


class MaskablePPOEngine(PPOEngine):
    """PPO's update, with the masks as one more column."""

    buffer_classes = _BUFFERS
    movable_buffers = (MaskableRolloutBuffer, MaskableDictRolloutBuffer)
    policy_inputs = (MASKS,)
    shows_last_values = False

    def _can_train(self) -> bool:
        return not (self.model.normalize_advantage and has_minibatch_of_one(self.model))

    def _as_samples(self, batch: Sequence[Tree]) -> object:
        return self._samples or _as_samples(self._as_tensors(batch))

    def _compiled(self, function: Callable[..., Tree]) -> Callable[..., Tree]:
        """Its distribution makes two constants at each call, which a GPU would be waited for."""
        if self.is_on_cpu or self.jit.backend.name == "compile":
            return super()._compiled(function)

        def filling(*arguments: Tree) -> Tree:
            with FillingConstants():
                return function(*arguments)

        return filling


class MaskablePPO(FastOnPolicy, sb3_contrib.MaskablePPO, DeviceChecked, OnPolicyAlgorithm):
    """sb3-contrib's MaskablePPO, on the fast engine."""

    fast_engine_class = MaskablePPOEngine

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: Any,
        n_rollout_steps: int,
        use_masking: bool = True,
    ) -> bool:
        """Fill the rollout buffer. Returns False if a callback has stopped training."""
        engine = engine_for(self)
        leave_device_if_needed(engine)
        has_masks = engine.device_envs or not use_masking or ppo_mask.is_masking_supported(env)  # type: ignore[attr-defined]
        if not (engine.backend and has_masks and isinstance(rollout_buffer, _BUFFERS)):
            stock: Any = super(FastOnPolicy, self)
            arguments = env, callback, rollout_buffer, n_rollout_steps, use_masking
            return bool(stock.collect_rollouts(*arguments))
        read_inputs = mask_reader(engine, env) if use_masking else None
        names = {"use_masking": use_masking, "action_masks": None}
        collector = RolloutCollector(engine, env, callback, rollout_buffer, read_inputs, names)
        return collector.run(n_rollout_steps)

    @functools.wraps(sb3_contrib.MaskablePPO.learn)
    def learn(self, *arguments: Any, **named: Any) -> Any:
        with engine_for(self).learning():  # its `learn` does not call `DeviceChecked`'s
            return super().learn(*arguments, **named)
