"""The global random streams that training draws from."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch

from app.envs.seeds import seed_globals


@contextlib.contextmanager
def separate_streams(seed: int) -> Iterator[None]:
    """Inside, the global generators start from `seed`; afterwards they go on as if unused."""
    python, numpy = random.getstate(), np.random.get_state()
    # Asking for a card's state would start CUDA, so only if something has done so already.
    with torch.random.fork_rng(devices=[0] if torch.cuda.is_initialized() else []):  # type: ignore[no-untyped-call]
        try:
            seed_globals(seed)
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
