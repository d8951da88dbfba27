"""Step a script's `DummyVecEnv` without the deep copies that take a fifth of a cheap env's step.

Only for a caller that shows the step's infos to no one, and keeps none but an episode's last.
"""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from ..jit.patches import first_patch, names_behind
from ..jit.transfer import Array

_STEPPING = ("step", "step_async", "step_wait", "_save_obs", "_obs_from_buf")


def quick_step_for(env: VecEnv) -> Callable[[Array], Any] | None:
    """Return a stand-in for `env.step`, if the env is SB3's own class and observes one array."""
    if type(env) is not DummyVecEnv or env.keys != [None]:
        return None
    return None if first_patch(names_behind(env, _STEPPING)) else partial(_step, env)


def _step(vec_env: Any, actions: Array) -> tuple[Array, Array, Array, list[dict[str, Any]]]:
    observations, rewards, dones = vec_env.buf_obs[None], vec_env.buf_rews, vec_env.buf_dones
    vec_env.actions, infos, ended = actions, vec_env.buf_infos, False
    for index, env in enumerate(vec_env.envs):
        observation, rewards[index], terminated, truncated, info = env.step(actions[index])
        infos[index], info["TimeLimit.truncated"] = info, truncated and not terminated
        dones[index] = done = terminated or truncated
        if done:
            info["terminal_observation"] = observation
            observation, vec_env.reset_infos[index] = env.reset()
        observations[index] = observation
        ended = ended or done or "episode" in info
    return observations.copy(), rewards.copy(), dones.copy(), deepcopy(infos) if ended else infos
