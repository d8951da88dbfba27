"""Draw random numbers apart from training's."""

import contextlib
from collections.abc import Iterator

import torch

from ..envs.seeds import seed_globals
from ..jit.rng import get_rng_state, set_rng_state


@contextlib.contextmanager
def separate_rng(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global RNGs for a block, and afterwards restore them as if it had not run."""
    # Asking for a card's state would start CUDA, so only if something has done so already.
    if device is None or device.type != "cuda":
        device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")  # type: ignore[no-untyped-call]
    rng_state = get_rng_state(device)
    try:
        seed_globals(seed)
        yield
    finally:
        set_rng_state(rng_state, device)
