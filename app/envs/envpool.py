"""EnvPool as a Gymnasium vector env that takes a seed at a reset, and can reset single envs."""

import re
import warnings
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from app.config.schema import EnvConfig
from app.config.suites import is_atari
from app.envs.vector import Source, Step
from app.errors import RequestError, suggest


class EnvPool(Source):
    _latest: Any  # every env's observation
    _actions: Any

    def __init__(self, config: EnvConfig, n_envs: int, threads: int) -> None:
        self._id, arguments = _task(config)
        self._arguments = {"num_envs": n_envs, "num_threads": threads, **arguments, **config.kwargs}
        self._atari = is_atari(config.id)
        super().__init__(self._make(0), config.id)
        self.metadata = {**self.env.metadata, "autoreset_mode": AutoresetMode.DISABLED}
        if self._atari:  # channels last, as the other vec-envs have them
            channels, *size = self.env.single_observation_space.shape or ()
            self.single_observation_space = gym.spaces.Box(0, 255, (*size, channels), np.uint8)

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        if options and "reset_mask" in options:
            # A step of just these envs resets them, and unlike `reset` lets a game go on.
            ended = np.flatnonzero(options["reset_mask"]).astype(np.int32)
            some, *_, info = self.env.step(self._actions[ended], ended)  # type: ignore[call-arg]
            self._latest = self._latest.copy()
            self._latest[info["env_id"]] = self._frames(some)
            return self._latest, {}
        if seed is not None:  # it takes one only when it is made
            self.env.close()
            self.env = self._make(seed)
        observations, info = self.env.reset()
        return self._frames(observations), info

    def step(self, actions: Any) -> Step:
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        self.scores = info["reward"] if self._atari else rewards
        if self._atari:
            self.games_over = info["terminated"].astype(bool) | truncated
        self._latest, self._actions = self._frames(observations), actions
        return self._latest, rewards, terminated, truncated, info

    def _frames(self, observations: Any) -> Any:
        if isinstance(observations, dict):
            raise RequestError(f"EnvPool's {self._id} observes a dict. Use vecenv=subproc for it.")
        return np.moveaxis(observations, 1, -1) if self._atari else observations

    def _make(self, seed: int) -> Any:
        import envpool  # an extra

        if self._id not in (known := envpool.list_all_envs()):
            raise RequestError(
                f"EnvPool has no {self._id}.{suggest(self._id, known)} "
                "For any other env, use vecenv=subproc."
            )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")
            try:
                # Env i gets seed + i, which must fit 31 bits.
                pool = envpool.make_gymnasium(self._id, seed=seed >> 1, **self._arguments)
            except TypeError as error:
                raise RequestError(f"EnvPool's {self._id}: {error}. Check env.kwargs.") from None
            pool.single_observation_space, pool.single_action_space  # noqa: B018 (made when asked)
        return pool


def _task(config: EnvConfig) -> tuple[str, dict[str, Any]]:
    """EnvPool's name for the env, and the arguments that make it the same env."""
    if not is_atari(config.id):
        return config.id, {}
    if (atari := config.atari) is None:
        raise RequestError("EnvPool always preprocesses Atari games. Leave env.atari on.")
    sticky = atari.action_repeat_probability
    if sticky is None:
        sticky = 0.0 if config.id.endswith("-v4") else 0.25
    game = re.sub(r"^ALE/|NoFrameskip|-v\d+$", "", config.id)
    return f"{game}-v5", {
        "stack_num": 1,
        "noop_max": max(atari.noop_max, 1),
        "frame_skip": atari.frame_skip,
        "img_height": atari.screen_size,
        "img_width": atari.screen_size,
        "episodic_life": atari.terminal_on_life_loss,
        "reward_clip": atari.clip_reward,
        "repeat_action_probability": sticky,
    }
