"""An env that opens a CUDA context on whatever it is shown, as a GPU simulator would."""

import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv

from ..devices import cuda


class Probe(CartPoleEnv):
    def __init__(self, context: bool) -> None:
        super().__init__()
        if context:
            cuda.open_context()


gym.register("Probe-v0", Probe, max_episode_steps=50)  # type: ignore[arg-type]
