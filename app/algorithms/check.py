"""Try the fast engine against SB3 on this device, before a run relies on it."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecEnv

from app.algorithms.backends.program import Backend
from app.algorithms.build import build_model
from app.algorithms.randomness import separate_streams
from app.config.algos import OnPolicy
from app.config.schema import Config
from app.envs.arrays import Space
from app.errors import describe

_STEPS = 8
# A wrong update is off by far more than this; rounding, TF32's included, by far less.
_TOLERANCE = 0.03


def needs_check(backend: Backend, device: str) -> bool:
    """The tests vouch for the rest: it does not depend on a driver or a compiler."""
    return device != "cpu" or backend.name == "compile"


def disagreement(config: Config, envs: VecEnv, policy: str, device: str, backend: Backend) -> str:
    """How updates on `backend` differ from SB3's on a made-up batch; nothing if they agree."""
    if isinstance(config.algo, OnPolicy):
        changes: dict[str, Any] = {
            "n_steps": _STEPS,
            "n_epochs": 2,
            "batch_size": _STEPS * envs.num_envs,
        }
    else:
        changes = {
            "buffer_size": 2 * _STEPS * envs.num_envs,
            "replay_buffer_class": None,
            "replay_buffer_kwargs": None,
            "optimize_memory_usage": False,
        }
    changes = {key: value for key, value in changes.items() if hasattr(config.algo, key)}
    small = replace(config, algo=replace(config.algo, **changes))
    with separate_streams(0):
        expected = _movement(build_model(small, envs, policy, device))
        try:
            found = _movement(build_model(small, envs, policy, device, backend))
        except Exception as error:
            return describe(error).strip().splitlines()[0]
    error_size, size = float((found - expected).norm()), float(expected.norm())
    if error_size <= _TOLERANCE * size:
        return ""
    return f"its update is {error_size / max(size, 1e-30):.0%} off SB3's"


def _movement(model: Any) -> torch.Tensor:
    """How two updates on random transitions change the weights."""
    model.set_logger(Logger(None, []))
    before = _weights(model)
    model.observation_space.seed(0)

    def draw(space: Space) -> Any:
        samples = [space.sample() for _ in range(model.n_envs)]
        if isinstance(samples[0], dict):
            return {key: _tame([sample[key] for sample in samples]) for key in samples[0]}
        return _tame(samples)

    on_policy = hasattr(model, "rollout_buffer")
    dones = np.zeros(model.n_envs, bool)
    for _ in range(_STEPS):
        now, then = draw(model.observation_space), draw(model.observation_space)
        rewards = np.random.rand(model.n_envs)
        if on_policy:
            with torch.no_grad():
                actions, values, log_probs = model.policy(model.policy.obs_to_tensor(now)[0])
            model.rollout_buffer.add(now, actions.cpu().numpy(), rewards, dones, values, log_probs)
        else:
            infos: list[dict[str, Any]] = [{}] * model.n_envs
            model.replay_buffer.add(now, then, draw(model.action_space), rewards, dones, infos)
    if on_policy:
        model.rollout_buffer.compute_returns_and_advantage(values, dones)
        model.train()
    else:
        model.train(gradient_steps=2, batch_size=model.batch_size)
    return _weights(model) - before


def _tame(samples: list[Any]) -> Any:
    """Spaces often have bounds that are only nominal, and far too wide for a network."""
    batch = np.array(samples)
    return batch.clip(-3, 3) if batch.dtype.kind == "f" else batch


def _weights(model: BaseAlgorithm) -> torch.Tensor:
    return torch.cat([parameter.detach().flatten() for parameter in model.policy.parameters()])
