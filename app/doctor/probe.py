"""The env that `berth doctor` trains on in its trials."""

import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv

from ..devices import cuda


class Probe(CartPoleEnv):
    """CartPole that can open a CUDA context on the visible GPU, as a GPU simulator would."""

    def __init__(self, context: bool) -> None:
        super().__init__()
        if context:
            cuda.open_context()


gym.register("Probe-v0", Probe, max_episode_steps=50)  # type: ignore[arg-type]
