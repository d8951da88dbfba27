"""Derive independent seeds from a run's seed.

With SB3's `seed + i`, the runs with seeds 1 and 2 would share all their env seeds but one.
"""

import random
import sys
from enum import IntEnum

import numpy as np


class SeedFor(IntEnum):
    """What a derived seed is for. The comments say what its index counts."""

    TRAINING = 0  # by env
    EVALUATION = 1  # by episode
    GLOBALS = 2  # by env
    RESUME = 3  # by timestep
    RESTART = 4  # by restart


def derive_seed(seed: int, purpose: SeedFor, index: int) -> int:
    """Derive a seed from the run's. It has 31 bits, which every simulator accepts."""
    return int(np.random.SeedSequence(seed, spawn_key=(purpose, index)).generate_state(1)[0] >> 1)


def seed_globals(seed: int) -> None:
    """Seed Python's, NumPy's and any loaded torch's global RNGs, which some envs draw from."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
