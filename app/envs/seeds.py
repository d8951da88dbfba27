"""Derive independent seeds from a run's seed, and look after the global generators.

With SB3's `seed + i`, the runs with seeds 1 and 2 would share all their env seeds but one.
"""

import random
import secrets
import sys
from collections.abc import Callable
from enum import IntEnum
from typing import TypeVar

import numpy as np

from ..trees import Array, Tree

T = TypeVar("T")
GlobalStates = tuple[Tree, Tree, Array | None]  # Python's, NumPy's and torch's
_STRIDES = {"native": 1, "envpool": 2}  # EnvPool is given half of its seed


class SeedFor(IntEnum):
    """What a derived seed is for. The comments say what its index counts."""

    TRAINING = 0  # by env
    EVALUATION = 1  # by episode
    GLOBALS = 2  # by env
    RESUME = 3  # by timestep
    RESTART = 4  # by restart
    RANK = 5  # by rank


def derive_seed(seed: int, purpose: SeedFor, index: int) -> int:
    """Derive a seed from the run's. It has 31 bits, which every simulator accepts."""
    return int(np.random.SeedSequence(seed, spawn_key=(purpose, index)).generate_state(1)[0] >> 1)


def seed_of_env(seed: int, index: int, vecenv: str = "dummy") -> int:
    """Derive the seed of a run's training env, whichever rank has it.

    A batch takes its first env's, and counts up from that for the others.
    """
    if stride := _STRIDES.get(vecenv):
        return (derive_seed(seed, SeedFor.TRAINING, 0) + stride * index) % 2**31
    return derive_seed(seed, SeedFor.TRAINING, index)


def seed_globals(seed: int) -> None:
    """Seed Python's, NumPy's and any loaded torch's global RNGs, which some envs draw from."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


class OwnGlobals:
    """The global generators as one env has them, as if it had its process to itself."""

    def __init__(self, seed: int | None = None) -> None:
        seed_globals(secrets.randbits(31) if seed is None else seed)
        self.states = global_states()

    def call(self, function: Callable[..., T], /, *arguments: object, **named: object) -> T:
        """Call a function with these generators in the place of the process's."""
        set_global_states(self.states)
        try:
            return function(*arguments, **named)
        finally:
            self.states = global_states()


def global_states() -> GlobalStates:
    """Return the states of Python's, NumPy's and any loaded torch's global generators."""
    torch = sys.modules.get("torch")
    of_torch = torch.get_rng_state().numpy() if torch else None
    return random.getstate(), np.random.get_state(), of_torch


def set_global_states(states: GlobalStates) -> None:
    """Put back what `global_states` returned."""
    python, numpy, of_torch = states
    random.setstate(python)
    np.random.set_state(numpy)
    if of_torch is not None and (torch := sys.modules.get("torch")):
        torch.set_rng_state(torch.from_numpy(of_torch))
