"""sb3-contrib's PPO with action masks."""

import functools
from collections.abc import Sequence
from typing import Any

import sb3_contrib
from sb3_contrib.common.maskable import buffers
from sb3_contrib.ppo_mask import ppo_mask
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from ..learn.collect import Row
from ..trees import Tree
from .algorithm import DeviceChecked, FastOnPolicy, engine_for
from .collectors import RolloutCollector
from .on_policy import has_minibatch_of_one
from .ppo import PPOEngine

_BUFFERS = (buffers.MaskableRolloutBuffer, buffers.MaskableDictRolloutBuffer)


class MaskablePPOEngine(PPOEngine):
    """PPO's update, with the masks as one more column."""

    buffer_classes = _BUFFERS
    policy_inputs = ("action_masks",)
    shows_last_values = False

    def _can_train(self) -> bool:
        return not (self.model.normalize_advantage and has_minibatch_of_one(self.model))

    def _as_samples(self, batch: Sequence[Tree]) -> object:
        if self._samples:
            return self._samples
        if isinstance(batch[0], dict):
            return buffers.MaskableDictRolloutBufferSamples(*self._as_tensors(batch))
        return buffers.MaskableRolloutBufferSamples(*self._as_tensors(batch))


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
        has_masks = not use_masking or ppo_mask.is_masking_supported(env)  # type: ignore[attr-defined]
        if not (engine.backend and has_masks and isinstance(rollout_buffer, _BUFFERS)):
            stock: Any = super(FastOnPolicy, self)
            arguments = env, callback, rollout_buffer, n_rollout_steps, use_masking
            return bool(stock.collect_rollouts(*arguments))

        def read_masks() -> Row:
            return {"action_masks": ppo_mask.get_action_masks(env)}  # type: ignore[attr-defined]

        read_inputs = read_masks if use_masking else None
        names = {"use_masking": use_masking, "action_masks": None}
        collector = RolloutCollector(engine, env, callback, rollout_buffer, read_inputs, names)
        return collector.run(n_rollout_steps)

    @functools.wraps(sb3_contrib.MaskablePPO.learn)
    def learn(self, *arguments: Any, **named: Any) -> Any:
        with engine_for(self).learning():  # its `learn` does not call `DeviceChecked`'s
            return super().learn(*arguments, **named)
