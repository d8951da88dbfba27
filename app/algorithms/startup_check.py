"""Try the fast engine against SB3 on this device, before a run relies on it."""

import copy
import gc
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
import stable_baselines3
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from ..config.algorithms import OnPolicy
from ..config.schema import Config
from ..devices.device_plan import EngineChange
from ..engine.program import Backend
from ..engine.rng import separate_rng
from ..engine.transfer import Array, Value
from ..envs.arrays import Space
from ..errors import describe
from .build import build_model

# The versions on which the test suite holds the CPU's back ends to SB3.
TESTED = {torch: "2.13.", stable_baselines3: "2.9."}

_STEPS = 8
_MOST_ENVS = 16
# A wrong result is off by far more than this; rounding, TF32's included, by far less.
_TOLERANCE = 0.03
# What is compared, and its wording in a message. All but the last are arrays of the buffer.
_COMPARED = {
    "actions": "actions are",
    "values": "values are",
    "log_probs": "log-probabilities are",
    "returns": "returns are",
    "weight_change": "update is",
}


def needs_check(backend: Backend, device: str) -> bool:
    """Return whether the back end depends on a driver, a compiler or an untested library version.

    The test suite vouches for the other cases.
    """
    tested = all(library.__version__.startswith(version) for library, version in TESTED.items())
    return device != "cpu" or backend.name == "compile" or not tested


def disagreement(config: Config, envs: VecEnv, policy: str, device: str, backend: Backend) -> str:
    """Train briefly on `backend` and on SB3, in a random env, and say how the results differ.

    Return an empty string if they agree.
    """
    count = min(envs.num_envs, _MOST_ENVS)
    small = _shortened(config, count)

    def trial(on: Backend | None) -> dict[str, Array]:
        env = DummyVecEnv([lambda: _RandomEnv(envs.observation_space, envs.action_space)] * count)
        return _results(build_model(small, env, policy, device, on), on)

    try:
        with separate_rng(0):
            expected, found = trial(None), trial(backend)
    except Exception as error:
        return describe(error).strip().splitlines()[0]
    finally:
        gc.collect()  # the trials' graphs and memory go now, and not in the middle of a capture
    for name, value in expected.items():
        error_size, size = (float(np.linalg.norm(x)) for x in (found[name] - value, value))
        if not error_size <= _TOLERANCE * size:
            return f"its {_COMPARED[name]} {error_size / max(size, 1e-30):.0%} off SB3's"
    return ""


def _shortened(config: Config, n_envs: int) -> Config:
    """Return a config that collects `_STEPS` steps and then makes two updates."""
    changes: dict[str, Any] = {"learning_rate": 3e-4, "clip_range": 0.2, "target_kl": None}
    if isinstance(config.algo, OnPolicy):
        changes |= {"n_steps": _STEPS, "n_epochs": 2, "batch_size": _STEPS * n_envs}
    else:
        changes |= {
            "buffer_size": 2 * _STEPS * n_envs,
            "replay_buffer_class": None,
            "replay_buffer_kwargs": None,
            "optimize_memory_usage": False,
            "learning_starts": 0,
            "train_freq": (_STEPS, "step"),
            "gradient_steps": 2,
            "exploration_initial_eps": 0.0,
            "exploration_final_eps": 0.0,
        }
    changes = {key: value for key, value in changes.items() if hasattr(config.algo, key)}
    return replace(config, algo=replace(config.algo, **changes))


def _results(model: Any, backend: Backend | None) -> dict[str, Array]:
    """Train the model for a few steps, and return what it has of `_COMPARED`."""
    model.set_logger(Logger(None, []))
    if backend:
        model.on_engine_change = _fail
    before = _weights(model)
    model.learn(_STEPS * model.n_envs, log_interval=None)
    buffer = getattr(model, "rollout_buffer", None) or model.replay_buffer
    results = {name: getattr(buffer, name) for name in _COMPARED if hasattr(buffer, name)}
    results["weight_change"] = _weights(model) - before
    return {name: np.array(value, float) for name, value in results.items()}


def _fail(change: EngineChange) -> None:
    raise RuntimeError(change.cause)


def _weights(model: BaseAlgorithm) -> Array:
    parts = [parameter.detach().cpu().flatten() for parameter in model.policy.parameters()]
    return torch.cat(parts).double().numpy()


class _RandomEnv(gym.Env[Any, Any]):
    """An env of random observations and rewards, whose episodes end by truncation."""

    def __init__(self, observations: Space, actions: Space) -> None:
        self.observation_space, self.action_space = copy.deepcopy((observations, actions))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self._age = 0
        return _clipped(self.observation_space.sample()), {}

    def step(self, action: object) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._age += 1
        observation = _clipped(self.observation_space.sample())
        return observation, self.np_random.random(), False, self._age == _STEPS - 3, {}


def _clipped(sample: Value) -> Value:
    """Clip a sample: spaces often have nominal bounds that are far too wide for a network."""
    if isinstance(sample, dict):
        return {key: _clipped(part) for key, part in sample.items()}
    return sample.clip(-3, 3) if np.asarray(sample).dtype.kind == "f" else sample
