"""Refuse a buffer that cannot fit in memory, and stop training that has diverged."""

import itertools
import math
import re

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.vec_env import VecEnv

from ..config.algorithms import OffPolicy, OnPolicy
from ..config.schema import Config
from ..devices.allocation import Allocation
from ..devices.gpu import GIB
from ..errors import BerthError, RequestError
from ..sb3.extra_modules import modules_of
from .model_state import arrays_of

_LOSSES = (
    "train/loss",
    "train/policy_loss",
    "train/value_loss",
    "train/actor_loss",
    "train/critic_loss",
    "train/ent_coef_loss",
    "train/extra_loss",
)
_FLOATS = (np.floating, float)


def check_buffer_fits(config: Config, envs: VecEnv, allocation: Allocation) -> None:
    """Refuse a replay or rollout buffer that needs more memory than the run may use."""

    def size(space: spaces.Space[object]) -> int:
        if isinstance(space, spaces.Dict):
            return sum(map(size, space.values()))
        return math.prod(space.shape or ()) * np.dtype(space.dtype).itemsize

    algo = config.algo
    if isinstance(algo, OffPolicy):
        key, rows, copies = "buffer_size", algo.buffer_size, 1 if algo.optimize_memory_usage else 2
    elif isinstance(algo, OnPolicy):
        key, rows, copies = "n_steps", algo.n_steps * envs.num_envs, 1
    else:
        return
    needed = rows * (copies * size(envs.observation_space) + size(envs.action_space) + 12)
    if needed > allocation.memory:
        jobs = allocation.jobs
        share = f"each of the {jobs} jobs that run at once has" if jobs > 1 else "this run may use"
        fitting = getattr(algo, key) * allocation.memory // needed // 2
        raise RequestError(
            f"algo.{key}={getattr(algo, key):,} needs {needed / GIB:,.1f} GiB of memory, and "
            f"{share} {allocation.memory / GIB:,.1f} GiB. Lower it: {fitting:,} would take half."
        )


def check_built_buffers_fit(model: BaseAlgorithm, allocation: Allocation) -> None:
    """Do the same for a custom algorithm's. Their memory is only taken as they fill."""
    buffers = [each for each in vars(model).values() if isinstance(each, BaseBuffer)]
    needed = sum(array.nbytes for buffer in buffers for _, array in arrays_of(buffer))
    if needed > allocation.memory:
        raise RequestError(
            f"The buffers of {type(model).__name__} need {needed / GIB:,.1f} GiB of memory, and "
            f"this run may use {allocation.memory / GIB:,.1f} GiB. Make them smaller in "
            "algo.kwargs."
        )


def check_losses(model: BaseAlgorithm) -> None:
    """Raise if a loss that the last update logged is NaN or infinite."""
    logged = model.logger.name_to_value
    for name in _LOSSES:
        value = logged.get(name)
        if value is not None and isinstance(value, _FLOATS) and not math.isfinite(value):
            raise _diverged(f"{name} became {value}", model)


def check_weights(model: BaseAlgorithm) -> None:
    """Raise if any weight of the policy, or of an extra module, is NaN or infinite."""
    extra = (module.named_parameters(name) for name, module in modules_of(model).items())
    for name, tensor in itertools.chain(model.policy.named_parameters(), *extra):
        if not tensor.isfinite().all():
            raise _diverged(f"{name} is no longer finite", model)


def check_not_from_nan(error: Exception, model: BaseAlgorithm) -> None:
    """Raise "Training diverged" if NaN is behind `error`. torch's own errors hide that cause."""
    check_weights(model)
    if isinstance(error, ValueError) and re.search(r"(?s)invalid values.*\bnan\b", str(error)):
        raise _diverged("the policy's output became NaN", model) from None


def _diverged(what: str, model: BaseAlgorithm) -> BerthError:
    return BerthError(
        f"Training diverged: {what} at timestep {model.num_timesteps:,}. These weights were not "
        "saved. Try a lower algo.learning_rate, or env.normalize=true."
    )
