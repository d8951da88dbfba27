"""Decide whether a model's data stays on the device that it shares with its envs, and move it."""

import logging
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.type_aliases import TrainFrequencyUnit

from ..envs.batched import BatchedEnvs
from ..envs.spaces import Space, parts
from ..jit.patches import first_patch, names_behind
from ..state.wrappers import layers_of
from .buffers import MovableBuffer
from .device_envs import DeviceEnvs
from .device_normalizer import MovableVecNormalize
from .engine import Engine
from .overrides import is_overridden

log = logging.getLogger(__name__)


def move_to_device(engine: Engine, group: BatchedEnvs, info_keys: tuple[str, ...]) -> str | None:
    """Have an engine step envs that have just been reset as tensors, or say why it cannot."""
    model = engine.model
    if why := group.why_not_tensors():
        return why
    if group.device and group.device.type != model.device.type:
        return f"the envs are on {group.device}, and the learner on {model.device}"
    for wrapper in layers_of(model.env, "venv")[:-1]:
        if type(wrapper) is not MovableVecNormalize:
            return f"{type(wrapper).__name__} works on the host"
    if not all(_is_vector(part) for _, part in parts(model.observation_space)):
        return "the observations are not arrays of float32"
    if first_patch(names_behind(model, ["collect_rollouts"])):
        return "your collect_rollouts works on the host"
    if why := _why_on_host(engine):
        return why
    envs = DeviceEnvs(model, group, info_keys)
    try:
        _buffer_of(model).move_to_device(envs)
    except torch.OutOfMemoryError:
        envs.synchronise()
        return "the buffer does not fit on the GPU"
    engine.device_envs = envs
    engine.device_buffer = _buffer_of(model)
    return None


def leave_device_if_needed(engine: Engine) -> None:
    """Before a rollout, move the data back to the host if the model has changed so that it must."""
    envs = engine.device_envs
    if envs is None:
        return
    why = _why_on_host(engine)
    if engine.model.env is not envs.vec_env or _buffer_of(engine.model) is not engine.device_buffer:
        why = "the envs or the buffer were replaced"
    if why:
        engine.synchronise()
        engine.device_buffer.move_to_host()
        engine.device_envs = None
        log.warning("From here on each step of the envs is copied to the host, since %s.", why)


def _why_on_host(engine: Engine) -> str | None:
    """It is quick, and covers what a callback may change."""
    model = engine.model
    if engine.backend is None:
        return "SB3's own code collects"
    if model.use_sde or hasattr(model, "exploration_rate"):
        return f"{'gSDE' if model.use_sde else 'DQN'} explores on the host"
    buffer = _buffer_of(model)
    is_plain = isinstance(buffer, MovableBuffer) and engine.support.has_stock_buffer
    if not is_plain or getattr(buffer, "optimize_memory_usage", False):
        return f"this {type(buffer).__name__} is kept on the host"
    noise = getattr(model.action_noise, "base_noise", model.action_noise)
    if noise is not None and type(noise) is not NormalActionNoise:
        return f"{type(noise).__name__} is drawn on the host"
    if hasattr(model, "train_freq") and model.train_freq.unit != TrainFrequencyUnit.STEP:
        return "algo.train_freq counts episodes"
    if hasattr(model, "replay_buffer") and is_overridden(model, "extra_reward"):
        return "your extra_reward is added to each step on the host"
    if engine.support.why_not_own_steps:
        return f"{engine.support.why_not_own_steps}, and that works on the host"
    return None if engine.support.has_stock_predict else "your policy predicts on the host"


def _buffer_of(model: Any) -> Any:
    return model.rollout_buffer if hasattr(model, "rollout_buffer") else model.replay_buffer


def _is_vector(space: Space) -> bool:
    return isinstance(space, spaces.Box) and space.dtype == np.float32 and bool(space.shape)
