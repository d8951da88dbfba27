"""A policy together with its interface, as one torch module that can be traced."""

from typing import Any, cast

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import (
    VecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecNormalize,
    VecTransposeImage,
)
from torch import Tensor, nn

from ..envs.spaces import Path, Space, parts
from ..envs.wrappers import MASKS
from ..models.normalizers import WHOLE
from ..sb3.loading import SavedModel
from ..sb3.observation_groups import unseen_by_actor
from ..trees import Array, Tree
from .inside import InsideWrappers
from .wrapper_graph import Tensors, as_tensors

PAST, NEXT = "past_", "next_past_"
# A recurrent actor's states. In the graph each is (batch, layers, units).
MEMORY = (f"{PAST}lstm_hidden", f"{PAST}lstm_cell")


def input_name(path: Path) -> str:
    """Name the graph's input for a part of an observation."""
    return "_".join(map(str, path)) or WHOLE


def named_parts(value: Any) -> dict[str, Any]:
    """Return the parts of a dict or a `Dict` space by name. Anything else is one part."""
    return dict(value) if isinstance(value, dict | spaces.Dict) else {WHOLE: value}


class ExportedPolicy(nn.Module):
    """A policy with its normalisation, frame stacking, action scaling and any wrappers inside.

    With a frame stack or an LSTM, it also takes the earlier frames or states, and returns them
    for the next call.
    """

    def __init__(
        self,
        saved: SavedModel,
        envs: VecEnv,
        wrapped: VecEnv,
        inside: InsideWrappers | None,
        masked: bool,
    ) -> None:
        """`envs` are what the policy sees, and `wrapped` are those beneath its normaliser."""
        super().__init__()
        self.policy, self._interface, self.masked = saved.policy, saved.interface, masked
        self._layers: list[VecEnvWrapper] = []
        while isinstance(envs, VecEnvWrapper) and envs is not wrapped:
            self._layers.insert(0, envs)
            envs = envs.venv
        self._spaces = named_parts(wrapped.observation_space)
        own = inside.bottom if inside else wrapped
        self.observation_space: Space = own.observation_space
        self.action_space: Space = own.action_space
        wrappers = inside.wrappers if inside else []
        self._observed = [as_tensors(w, "observation") for w in wrappers if w.layer.observations]
        self._acted = [as_tensors(w, "action") for w in reversed(wrappers) if w.layer.actions]
        # A stack's earlier frames are kept for every key, and a wrapper may read any.
        needs_all = self._observed or self._interface.frames > 1
        self.unseen = [] if needs_all else unseen_by_actor(self.policy)
        self.is_recurrent = hasattr(self.policy, "lstm_actor")

    def blank_past(self, count: int) -> dict[str, Array]:
        """Return the frames and states for `count` envs at the start of an episode: all zeros."""
        past = {}
        for layer in self._layers:
            for key, stack in _stacks(layer).items():
                frames = _drop_oldest(torch.from_numpy(stack.stacked_obs[:1]), stack)
                past[PAST + key] = np.repeat(np.zeros_like(frames), count, 0)
        for name in MEMORY if self.is_recurrent else ():
            layers, _, units = cast(Any, self.policy).lstm_hidden_state_shape
            past[name] = np.zeros((count, layers, units), np.float32)
        return past

    def forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        """Return the deterministic actions for raw observations, then any past to keep."""
        seen, past = self._beneath_normaliser(inputs), []
        count = next(iter(seen.values())).shape[0]
        seen |= {key: torch.zeros(count, *self._spaces[key].shape) for key in self.unseen}
        for layer in self._layers:
            if isinstance(layer, VecNormalize):
                for key, moments in named_parts(layer.obs_rms).items() if layer.norm_obs else ():
                    seen[key] = _normalised(seen[key], layer, moments)
            elif isinstance(layer, VecFrameStack):
                for key, stack in _stacks(layer).items():
                    earlier = inputs[PAST + key]
                    seen[key] = torch.cat(
                        [earlier, seen[key].to(earlier.dtype)], stack.stack_dimension
                    )
                    past.append(_drop_oldest(seen[key], stack))
            elif isinstance(layer, VecTransposeImage):  # SB3 turns images channels first
                for key, space in named_parts(layer.venv.observation_space).items():
                    if is_image_space(space):
                        seen[key] = seen[key].permute(0, 3, 1, 2)
        is_dict = isinstance(self.policy.observation_space, spaces.Dict)
        masks = {MASKS: inputs[MASKS]} if self.masked else {}
        given = {key: seen[key] for key in self._interface.keys} if is_dict else seen[WHOLE]
        if self.is_recurrent:
            actions, *states = self._remembering(given, inputs, masks)
            past += states
        else:
            actions = self.policy._predict(given, deterministic=True, **masks)
        return *self._envs_own(self._scaled(actions)), *past

    def _remembering(
        self, observations: Tree, inputs: dict[str, Tensor], masks: dict[str, Tensor]
    ) -> list[Tensor]:
        """Return the actions and the next states. The caller clears those, so no episode starts."""
        policy: Any = self.policy
        states = tuple(inputs[name].transpose(0, 1) for name in MEMORY)
        starts = states[0].new_zeros(states[0].shape[1])
        actions, states = policy._predict(observations, states, starts, deterministic=True, **masks)
        return [actions, *(state.transpose(0, 1) for state in states)]

    def _beneath_normaliser(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        if not self._observed:
            return {key: inputs[key] for key in self._spaces if key not in self.unseen}
        values = {path: inputs[input_name(path)] for path, _ in parts(self.observation_space)}
        for function in self._observed:
            values = function(values)
        named = {input_name(path): value for path, value in values.items()}
        return {key: _cast(named[key], space.dtype) for key, space in self._spaces.items()}

    def _envs_own(self, actions: Tensor) -> list[Tensor]:
        if self._interface.action_type:
            actions = _cast(actions.round(), self._interface.action_type)
        if not self._acted:
            return [actions]
        values: Tensors = {(): actions}
        for function in self._acted:
            values = function(values)
        return [_cast(values[path], part.dtype) for path, part in parts(self.action_space)]

    def _scaled(self, actions: Tensor) -> Tensor:
        space = self.policy.action_space
        actions = actions.reshape(-1, *(space.shape or ()))
        if not isinstance(space, spaces.Box):
            return actions
        low, high = (torch.tensor(end, dtype=actions.dtype) for end in (space.low, space.high))
        if self.policy.squash_output:
            return low + 0.5 * (actions + 1) * (high - low)
        return torch.minimum(torch.maximum(actions, low), high)


def _cast(values: Tensor, dtype: Any) -> Tensor:
    return values.to(getattr(torch, np.dtype(dtype).name))


def _normalised(values: Tensor, layer: VecNormalize, moments: RunningMeanStd) -> Tensor:
    mean, spread = torch.tensor(moments.mean), torch.tensor(np.sqrt(moments.var + layer.epsilon))
    return ((values.double() - mean) / spread).float().clamp(-layer.clip_obs, layer.clip_obs)


def _stacks(layer: VecEnvWrapper) -> dict[str, Any]:
    if not isinstance(layer, VecFrameStack):
        return {}
    return named_parts(getattr(layer.stacked_obs, "sub_stacked_observations", layer.stacked_obs))


def _drop_oldest(frames: Tensor, stack: Any) -> Tensor:
    size = frames.shape[stack.stack_dimension]
    one = size // stack.n_stack
    return frames.narrow(stack.stack_dimension, one, size - one)
