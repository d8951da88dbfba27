"""Derive independent seeds from a run's seed, and look after the global generators.

With SB3's `seed + i`, the runs with seeds 1 and 2 would share all their env seeds but one.
"""

import contextlib
import pickle
import random
import secrets
import sys
from collections.abc import Iterator
from enum import IntEnum
from typing import Any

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


class OwnGlobals:
    """The global generators as one env has them, as if it had its process to itself."""

    def __init__(self) -> None:
        seed_globals(secrets.randbits(31))
        self._states = _global_states()
        self.used = False  # whether the env has been seen to seed them, or to draw from them

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """Make them the process's within a block."""
        before = python, numpy, of_torch = self._states
        random.setstate(python)
        np.random.set_state(numpy)
        if of_torch is not None:
            sys.modules["torch"].set_rng_state(sys.modules["torch"].from_numpy(of_torch))
        yield
        self._states = _global_states()
        pairs = (pair for pair in zip(before, self._states, strict=True) if pair[0] is not None)
        self.used = self.used or any(pickle.dumps(a) != pickle.dumps(b) for a, b in pairs)


def _global_states() -> tuple[Any, Any, Any]:
    torch = sys.modules.get("torch")
    return random.getstate(), np.random.get_state(), torch and torch.get_rng_state().numpy()
