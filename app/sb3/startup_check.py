"""Try the fast engine against SB3 on this device, before a run relies on it."""

import copy
import gc
import inspect
import platform
import warnings
from typing import Any

import gymnasium as gym
import llvmlite
import numpy as np
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv

from ..devices.device_plan import EngineChange
from ..envs.arrays import Space
from ..errors import describe
from ..jit.program import Backend
from ..jit.rng import separate_rng
from ..state.users_code import SB3
from ..trees import Array, Tree
from .engine import Engine

# The versions on which the test suite holds the CPU's back ends to SB3.
TESTED = {llvmlite: "0.50.", torch: "2.13.", stable_baselines3: "2.9."}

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
# The twins' arguments that are not the model's own, for the algorithms that take them.
_SHORT = {
    "seed": None,
    "verbose": 0,
    "tensorboard_log": None,
    "learning_rate": 3e-4,
    "clip_range": 0.2,
    "target_kl": None,
    "n_epochs": 2,
    "rollout_buffer_class": None,
    "rollout_buffer_kwargs": None,
    "action_noise": None,
    "replay_buffer_class": None,
    "replay_buffer_kwargs": None,
    "optimize_memory_usage": False,
    "learning_starts": 0,
    "train_freq": (_STEPS, "step"),
    "gradient_steps": 2,
    "exploration_initial_eps": 0.0,
    "exploration_final_eps": 0.0,
}


def needs_check(backend: Backend, device: str) -> bool:
    """Return whether the back end depends on a driver, or an untested compiler, library or CPU.

    The test suite vouches for the other cases.
    """
    tested = all(library.__version__.startswith(version) for library, version in TESTED.items())
    is_known_cpu = platform.machine() == "x86_64"
    return device != "cpu" or backend.name == "compile" or not (tested and is_known_cpu)


def fall_back_until_right(engine: Engine) -> None:
    """Try the engine's back end if it needs that, and fall back for as long as it disagrees."""
    while (backend := engine.backend) and needs_check(backend, engine.model.device.type):
        if not (problem := disagreement(engine.model, backend)):
            return
        slower = None if backend == Backend() else Backend()
        engine.fall_back(slower, f"{backend} failed its check ({problem})")


def disagreement(model: Any, backend: Backend) -> str:
    """Train two small twins of a model, on `backend` and on SB3, and say how the results differ.

    Return an empty string if they agree.
    """
    ours = _first_class(model, "berth.")
    # Where SB3 has no such algorithm, the reference is its own with no back end.
    has_twin = getattr(ours.fast_engine_class, "has_stock_twin", True)

    def trial(on: Backend | None) -> dict[str, Array]:
        with separate_rng(0, model.device), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the model itself has given them
            twin = _twin(model, _first_class(ours, SB3) if has_twin else ours)
            if not has_twin:
                twin.fast_engine.start(None)
            if on:
                stock = twin
                twin = object.__new__(ours)  # its constructor would repeat the audit's warnings
                vars(twin).update(vars(stock))
                engine = twin.fast_engine = twin.fast_engine_class(twin)
                engine.on_change = _fail
                engine.pack()
                engine.start(on)
            return _results(twin)

    try:
        expected = trial(None)
        found = trial(backend)
    except Exception as error:
        return describe(error).strip().splitlines()[0]
    finally:
        gc.collect()  # the trials' graphs and memory go now, and not in the middle of a capture
    for name, value in expected.items():
        error_size, size = (float(np.linalg.norm(x)) for x in (found[name] - value, value))
        if not error_size <= _TOLERANCE * size:
            return f"its {_COMPARED[name]} {error_size / max(size, 1e-30):.0%} off SB3's"
    return ""


def _first_class(thing: Any, package: str | tuple[str, ...]) -> Any:
    kind = thing if isinstance(thing, type) else type(thing)
    return next(base for base in kind.__mro__ if base.__module__.startswith(package))


def _twin(model: Any, kind: Any) -> Any:
    """Make a model like this one, which collects `_STEPS` random steps and makes two updates."""
    n_envs = min(model.n_envs, _MOST_ENVS)
    names = inspect.signature(kind).parameters
    envs = DummyVecEnv([lambda: _RandomEnv(model.observation_space, model.action_space)] * n_envs)
    arguments = vars(model) | _SHORT | {"buffer_size": 2 * _STEPS * n_envs}
    if isinstance(model, OnPolicyAlgorithm):
        arguments |= {"n_steps": _STEPS, "batch_size": _STEPS * n_envs}
        arguments["clip_range_vf"] = None if arguments.get("clip_range_vf") is None else 0.2
    arguments |= {"policy": model.policy_class, "env": envs}
    arguments["policy_kwargs"] = copy.deepcopy(model.policy_kwargs)
    twin = kind(**{name: arguments[name] for name in names if name in arguments})
    envs.seed(0)  # not by its `seed`, which would also change cuDNN's settings for good
    twin.action_space.seed(0)
    return twin


def _results(model: Any) -> dict[str, Array]:
    """Train the model for a few steps, and return what it has of `_COMPARED`."""
    model.set_logger(Logger(None, []))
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

    def action_masks(self) -> Array:
        """Mask every third choice, for an algorithm that asks."""
        choices = spaces.flatdim(self.action_space)
        if isinstance(self.action_space, spaces.MultiBinary):
            choices *= 2
        return np.array([choice % 3 != 1 for choice in range(choices)])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self._age = 0
        return _clipped(self.observation_space.sample()), {}

    def step(self, action: object) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._age += 1
        observation = _clipped(self.observation_space.sample())
        return observation, self.np_random.random(), False, self._age == _STEPS - 3, {}


def _clipped(sample: Tree) -> Tree:
    """Clip a sample: spaces often have nominal bounds that are far too wide for a network."""
    if isinstance(sample, dict):
        return {key: _clipped(part) for key, part in sample.items()}
    return sample.clip(-3, 3) if np.asarray(sample).dtype.kind == "f" else sample
