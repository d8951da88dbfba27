"""The standard Atari preprocessing, as SB3's `AtariWrapper` does it, without importing torch."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from app.config.schema import Atari


def emulator_arguments(atari: Atari) -> dict[str, Any]:
    """The wrapper skips frames, so the emulator must not as well."""
    sticky = atari.action_repeat_probability
    return {"frameskip": 1} | ({} if sticky is None else {"repeat_action_probability": sticky})


class AtariGame(gym.Wrapper[Any, Any, Any, Any]):
    """Gymnasium's frames, with a life as an episode, a press of FIRE to start it, and clipping."""

    def __init__(self, env: gym.Env[Any, Any], atari: Atari) -> None:
        sizes = (atari.noop_max, atari.frame_skip, atari.screen_size)
        super().__init__(gym.wrappers.AtariPreprocessing(env, *sizes, grayscale_newaxis=True))
        emulator: Any = env.unwrapped
        self._atari, self._ale = atari, emulator.ale
        self._opening = (1, 2) if "FIRE" in emulator.get_action_meanings() else ()
        self._lives, self._over = 0, True

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        frame, reward, terminated, truncated, info = self.env.step(action)
        self._over = terminated or truncated
        before, self._lives = self._lives, self._ale.lives()
        # Some games show no lives left for a while before they end.
        terminated |= self._atari.terminal_on_life_loss and 0 < self._lives < before
        reward = np.sign(float(reward)) if self._atari.clip_reward else reward
        return frame, reward, terminated, truncated, info

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        goes_on = self._atari.terminal_on_life_loss and not self._over
        if goes_on and arguments.get("seed") is None:
            actions = (0, *self._opening)
        else:
            actions = self._opening
            frame, info = self.env.reset(**arguments)
        for action in actions:
            frame, _, terminated, truncated, info = self.env.step(action)
            if terminated or truncated:
                frame, info = self.env.reset()
        self._lives, self._over = self._ale.lives(), False
        return frame, info
