"""Try the fast engine against SB3 on this device, before a run relies on it."""

import copy
import gc
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
import stable_baselines3
import torch
from numpy.typing import NDArray
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from ..config.algorithms import OnPolicy
from ..config.schema import Config
from ..engine.program import Backend
from ..engine.rng import separate_rng
from ..envs.arrays import Space
from ..errors import describe
from .build import build_model

# The versions on which the test suite holds the CPU's back ends to SB3.
TESTED = {torch: "2.13.", stable_baselines3: "2.9."}

_STEPS = 8
_MOST_ENVS = 16
# A wrong result is off by far more than this; rounding, TF32's included, by far less.
_TOLERANCE = 0.03


def needs_check(backend: Backend, device: str) -> bool:
    """The tests vouch for the rest: it depends on no driver, compiler or unknown version."""
    tested = all(library.__version__.startswith(version) for library, version in TESTED.items())
    return device != "cpu" or backend.name == "compile" or not tested


def disagreement(config: Config, envs: VecEnv, policy: str, device: str, backend: Backend) -> str:
    """How a few steps on `backend` differ from SB3's, in a made-up env; nothing if they agree."""
    count = min(envs.num_envs, _MOST_ENVS)
    small = _shortened(config, count)

    def trial(on: Backend | None) -> dict[str, NDArray[Any]]:
        made_up = DummyVecEnv([lambda: _Noise(envs.observation_space, envs.action_space)] * count)
        return _results(build_model(small, made_up, policy, device, on), on)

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
            return f"its {name} {error_size / max(size, 1e-30):.0%} off SB3's"
    return ""


def _shortened(config: Config, n_envs: int) -> Config:
    """A config whose `_STEPS` steps act, and then make two updates."""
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


def _results(model: Any, backend: Backend | None) -> dict[str, NDArray[Any]]:
    """What acting, the value function and the updates gave, each under the words for it."""
    model.set_logger(Logger(None, []))
    if backend:
        model.on_engine_change = _fail
    before = _weights(model)
    model.learn(_STEPS * model.n_envs, log_interval=None)
    if buffer := getattr(model, "rollout_buffer", None):
        results = {
            "actions are": buffer.actions,
            "values are": buffer.values,
            "log-probabilities are": buffer.log_probs,
            "returns are": buffer.returns,
        }
    else:
        results = {"actions are": model.replay_buffer.actions}
    results["update is"] = _weights(model) - before
    return {name: np.array(value, float) for name, value in results.items()}


def _fail(change: Any) -> None:
    raise RuntimeError(change.cause)


def _weights(model: Any) -> Any:
    parts = [parameter.detach().cpu().flatten() for parameter in model.policy.parameters()]
    return torch.cat(parts).double().numpy()


class _Noise(gym.Env[Any, Any]):
    """Random observations and rewards, in episodes that are cut short."""

    def __init__(self, observations: Space, actions: Space) -> None:
        self.observation_space, self.action_space = copy.deepcopy((observations, actions))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self._age = 0
        return _tame(self.observation_space.sample()), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._age += 1
        observation = _tame(self.observation_space.sample())
        return observation, self.np_random.random(), False, self._age == _STEPS - 3, {}


def _tame(sample: Any) -> Any:
    """Spaces often have bounds that are only nominal, and far too wide for a network."""
    if isinstance(sample, dict):
        return {key: _tame(part) for key, part in sample.items()}
    return sample.clip(-3, 3) if np.asarray(sample).dtype.kind == "f" else sample
