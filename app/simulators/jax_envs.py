"""Envs that are pure JAX functions, as MuJoCo Playground's and Brax's are.

They are vectorised and compiled here, and their arrays reach torch through DLPack with no copy.
"""

import os
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from ..devices.gpu import MASK
from ..errors import RequestError
from ..state.wrappers import layers_of
from .base import Simulator

_EPISODE_STEPS = 1000  # Brax's default
# Brax's and Playground's wrappers for what `JaxEnv` does itself.
_TRAINING_WRAPPERS = ("AutoResetWrapper", "BraxAutoResetWrapper", "EpisodeWrapper", "VmapWrapper")


def check_device() -> None:
    """Refuse a JAX that would fall to the CPU although this process was given a GPU."""
    if os.environ.get(MASK) and jax.default_backend() == "cpu":
        # JAX's builds for other versions of CUDA would overwrite torch's cuDNN and NCCL.
        major = (torch.version.cuda or "13").partition(".")[0]
        raise RequestError(
            f"The envs are planned on a GPU, and JAX sees only the CPU. Install jax[cuda{major}], "
            "or set device.envs=cpu."
        )


def _without_training_wrappers(env: Any) -> Any:
    """They would hide each episode's last observation, and pass its time limit off as a failure."""
    while type(env).__name__ in _TRAINING_WRAPPERS:
        env = env.env
    for layer in layers_of(env):
        if type(layer).__name__ in _TRAINING_WRAPPERS:
            raise RequestError(
                f"The env has Brax's {type(layer).__name__} beneath {type(env).__name__}. Leave it "
                "out, or put it outermost: Berth batches, limits and resets the envs itself."
            )
    return env


class JaxEnv(Simulator):
    """Many copies of an env with `reset(key)` and `step(state, action)`, with a time limit.

    An episode that ends starts again from a state that was made beforehand, since making one in
    every step would cost as much as the step. Those states are renewed once in each time limit.
    """

    def __init__(self, env: Any, num_envs: int, action_limit: float) -> None:
        super().__init__(_without_training_wrappers(env))
        check_device()
        limits = (each for each in layers_of(env) if type(each).__name__ == "EpisodeWrapper")
        settings = next(limits, None) or self.attribute("_config")
        env = self.env
        repeat = getattr(settings, "action_repeat", None) or self.attribute("action_repeat")
        limit = getattr(settings, "episode_length", None) or self.attribute("episode_length")
        self._repeat = int(repeat or 1)
        self._limit = int(limit or _EPISODE_STEPS) // self._repeat
        self.num_envs = num_envs
        self.action_space = gym.spaces.Box(-action_limit, action_limit, (env.action_size,))
        self._make_states = jax.jit(
            lambda key: jax.vmap(env.reset)(jax.random.split(key, num_envs))
        )
        self._advance = jax.jit(self._step_and_reset)
        # What torch was given last. It reads that in its own time, while XLA would at once reuse
        # the memory of an array that is dropped. So it is kept until XLA has waited for torch.
        self._lent: Any = None
        self._describe(self._reset(0))

    def randomise_ages(self) -> None:
        self._ages = jax.random.randint(self._next_key(), (self.num_envs,), 0, self._limit)

    def render(self) -> Any:
        first = jax.tree.map(lambda part: part[0] if self._has_rows(part) else part, self._state)
        return np.asarray(self.env.render(getattr(first, "pipeline_state", first)))

    def _reset(self, seed: int | None) -> Any:
        if self._lent is not None and self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        if seed is not None:
            self._key = jax.random.PRNGKey(seed)
        self._state = self._make_states(self._next_key())
        self._steps = 0
        self._ages = jnp.zeros(self.num_envs, jnp.int32)
        self._lent = self._state.obs
        return _to_torch(self._lent)

    def _step(self, actions: Tensor) -> tuple[Any, Any, Any, Any, Any, Mapping[str, Any]]:
        # In evaluation no two episodes may have the same start.
        if self._steps % self._limit == 0 or (self.evaluates and not self._ages.all()):
            self._starts = self._make_states(self._next_key())
        self._steps += 1
        moves = jnp.from_dlpack(actions.contiguous().clone())
        # It waits for the actions, which torch computes after its reads of the last results.
        self._state, self._ages, self._lent = self._advance(
            self._state, self._starts, self._ages, moves
        )
        *step, metrics = _to_torch(self._lent)
        observations, rewards, terminated, truncated, last = step
        return observations, rewards, terminated, truncated, last, {"log": metrics, **metrics}

    def _step_and_reset(self, state: Any, starts: Any, ages: Any, actions: Any) -> Any:
        rewards = jnp.zeros(self.num_envs)
        for _ in range(self._repeat):
            state = jax.vmap(self.env.step)(state, actions)
            rewards += state.reward
        terminated = state.done != 0
        truncated = ages + 1 >= self._limit
        done = terminated | truncated

        def restarted(first: Any, now: Any) -> Any:
            if not self._has_rows(now):  # such as Warp's contacts, which all the envs share
                return now
            return jnp.where(done.reshape(-1, *[1] * (now.ndim - 1)), first, now).astype(
                first.dtype
            )

        after = jax.tree.map(restarted, starts, state)
        metrics = {k: v for k, v in state.metrics.items() if hasattr(v, "shape")}
        results = after.obs, rewards, terminated, truncated, state.obs, metrics
        return after, jnp.where(done, 0, ages + 1), results

    def _has_rows(self, part: Any) -> bool:
        return bool(part.shape[:1] == (self.num_envs,))

    def _next_key(self) -> Any:
        self._key, key = jax.random.split(self._key)
        return key


def _to_torch(arrays: Any) -> Any:
    return jax.tree.map(from_dlpack, arrays)
