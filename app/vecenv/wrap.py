"""SB3's own wrappers around a vec-env: normalisation, then frame stacking."""

from typing import Any

from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize

from app.config.schema import Config
from app.errors import RequestError


def wrap(envs: VecEnv, config: Config, *, training: bool) -> VecEnv:
    if normalize := config.env.normalize:
        arguments: dict[str, Any] = dict(vars(normalize))
        if normalize.gamma is None:
            arguments["gamma"] = config.algo.gamma
        if normalize.norm_obs_keys is not None:
            arguments["norm_obs_keys"] = list(normalize.norm_obs_keys)
        try:
            envs = VecNormalize(envs, training=training, **arguments)
        except (ValueError, KeyError) as error:
            raise RequestError(
                f"env.normalize does not fit {envs.observation_space}: {error}\nName the parts to "
                "normalise in env.normalize.norm_obs_keys, or set env.normalize.norm_obs=false."
            ) from None
    if config.env.frame_stack > 1:
        try:
            envs = VecFrameStack(envs, config.env.frame_stack)
        except (AssertionError, TypeError):
            raise RequestError(
                f"env.frame_stack needs Box observations, not {envs.observation_space}. "
                "Leave it at 1."
            ) from None
    return envs
