"""SB3's own wrappers around a vec-env: normalisation and frame stacking."""

from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize

from app.config.algos import OffPolicy
from app.config.schema import Config, Normalize
from app.envs.spaces import observation_refusal
from app.errors import RequestError


def wrap(envs: VecEnv, config: Config, *, training: bool) -> VecEnv:
    normalize, frames = config.env.normalize, config.env.frame_stack
    # SB3's wrappers trip over such spaces before the policy is chosen; a stack needs an axis.
    if (normalize or frames > 1) and (
        refusal := observation_refusal(envs.observation_space, scalars=frames == 1)
    ):
        raise RequestError(f"In {config.env.id}, {refusal}")
    if normalize is None:
        return _stacked(envs, frames)
    gamma = getattr(config.algo, "gamma", 0.99)
    if isinstance(config.algo, OffPolicy):
        # A replay buffer stores what the normaliser was given, so that must have its final shape.
        envs = BaseAlgorithm._wrap_env(_stacked(envs, frames))
        return _normalised(envs, normalize, gamma, training)
    return _stacked(_normalised(envs, normalize, gamma, training), frames)


def _normalised(envs: VecEnv, normalize: Normalize, gamma: float, training: bool) -> VecEnv:
    arguments: dict[str, Any] = dict(vars(normalize))
    if normalize.gamma is None:
        arguments["gamma"] = gamma
    if normalize.norm_obs_keys is not None:
        arguments["norm_obs_keys"] = list(normalize.norm_obs_keys)
    try:
        return VecNormalize(envs, training=training, **arguments)
    except (ValueError, KeyError) as error:
        raise RequestError(
            f"env.normalize does not fit {envs.observation_space}: {error}\nName the parts to "
            "normalise in env.normalize.norm_obs_keys, or set env.normalize.norm_obs=false."
        ) from None


def _stacked(envs: VecEnv, frames: int) -> VecEnv:
    try:
        return VecFrameStack(envs, frames) if frames > 1 else envs
    except (AssertionError, TypeError):
        raise RequestError(
            f"env.frame_stack needs Box observations, not "
            f"{envs.observation_space}. Set env.frame_stack=1."
        ) from None
