"""A policy with all that stands between it and the env, as one torch module."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecFrameStack, VecNormalize
from torch import Tensor, nn

from app.envs.masks import MASKS

WHOLE = "observation"  # the name of an observation that is not a dict
PAST, NEXT = "past_", "next_past_"


def parts(value: Any) -> dict[str, Any]:
    return dict(value) if isinstance(value, dict | spaces.Dict) else {WHOLE: value}


class Deployed(nn.Module):
    """With a frame stack, it also takes the earlier frames, and returns them for the next call."""

    def __init__(self, policy: BasePolicy, envs: VecEnv, masked: bool) -> None:
        super().__init__()
        self.policy, self.masked = policy, masked
        self._layers: list[VecEnvWrapper] = []
        while isinstance(envs, VecEnvWrapper):
            self._layers.insert(0, envs)
            envs = envs.venv
        self._keys = list(parts(envs.observation_space))

    def blank_past(self, count: int) -> dict[str, Any]:
        """The earlier frames at the start of an episode."""
        return {
            PAST + key: np.repeat(
                np.zeros_like(_drop_oldest(torch.from_numpy(stack.stacked_obs[:1]), stack)),
                count,
                0,
            )
            for layer in self._layers
            for key, stack in _stacks(layer).items()
        }

    def forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        seen, past = {key: inputs[key] for key in self._keys}, []
        for layer in self._layers:
            if isinstance(layer, VecNormalize):
                seen |= {
                    key: _normalised(seen[key], layer, m) for key, m in _moments(layer).items()
                }
            elif isinstance(layer, VecFrameStack):
                for key, stack in _stacks(layer).items():
                    earlier = inputs[PAST + key]
                    seen[key] = torch.cat(
                        [earlier, seen[key].to(earlier.dtype)], stack.stack_dimension
                    )
                    past.append(_drop_oldest(seen[key], stack))
            else:  # SB3 turns images channels first
                for key, space in parts(layer.venv.observation_space).items():
                    seen[key] = (
                        seen[key].permute(0, 3, 1, 2) if is_image_space(space) else seen[key]
                    )
        is_dict = isinstance(self.policy.observation_space, spaces.Dict)
        masks = {MASKS: inputs[MASKS]} if self.masked else {}
        actions = self.policy._predict(
            seen if is_dict else seen[WHOLE], deterministic=True, **masks
        )
        return self._scaled(actions), *past

    def _scaled(self, actions: Tensor) -> Tensor:
        space = self.policy.action_space
        actions = actions.reshape(-1, *(space.shape or ()))
        if not isinstance(space, spaces.Box):
            return actions
        low, high = (torch.tensor(end, dtype=actions.dtype) for end in (space.low, space.high))
        if self.policy.squash_output:
            return low + 0.5 * (actions + 1) * (high - low)
        return torch.minimum(torch.maximum(actions, low), high)


def _moments(layer: VecNormalize) -> dict[str, Any]:
    return parts(layer.obs_rms) if layer.norm_obs else {}


def _normalised(values: Tensor, layer: VecNormalize, moments: Any) -> Tensor:
    mean, spread = torch.tensor(moments.mean), torch.tensor(np.sqrt(moments.var + layer.epsilon))
    return ((values.double() - mean) / spread).float().clamp(-layer.clip_obs, layer.clip_obs)


def _stacks(layer: VecEnvWrapper) -> dict[str, Any]:
    if not isinstance(layer, VecFrameStack):
        return {}
    return parts(getattr(layer.stacked_obs, "sub_stacked_observations", layer.stacked_obs))


def _drop_oldest(frames: Tensor, stack: Any) -> Tensor:
    size = frames.shape[stack.stack_dimension]
    one = size // stack.n_stack
    return frames.narrow(stack.stack_dimension, one, size - one)
