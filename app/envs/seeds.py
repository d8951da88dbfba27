"""Seeds for envs. With SB3's `seed + i`, runs 1 and 2 would share all but one stream."""

import random
import sys
from enum import IntEnum

import numpy as np


class SeedFor(IntEnum):
    TRAINING = 0  # by env
    EVALUATION = 1  # by episode
    GLOBALS = 2  # by env
    RESUME = 3  # by timestep
    RESTART = 4  # by restart


def derive_seed(seed: int, stream: SeedFor, index: int) -> int:
    """31 bits, which every simulator accepts."""
    return int(np.random.SeedSequence(seed, spawn_key=(stream, index)).generate_state(1)[0] >> 1)


def seed_globals(seed: int) -> None:
    """For envs that draw from the global generators rather than from their own `np_random`."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
