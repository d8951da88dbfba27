"""The global random streams that training draws from."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from app.envs.seeds import seed_globals


def get_streams(device: torch.device) -> dict[str, Any]:
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state().numpy(),
        "cuda": torch.cuda.get_rng_state(device).numpy() if device.type == "cuda" else None,
    }


def set_streams(streams: dict[str, Any], device: torch.device) -> None:
    random.setstate(streams["python"])
    np.random.set_state(streams["numpy"])
    torch.set_rng_state(torch.from_numpy(streams["torch"]))
    if streams["cuda"] is not None and device.type == "cuda":
        torch.cuda.set_rng_state(torch.from_numpy(streams["cuda"]), device)


@contextlib.contextmanager
def separate_streams(seed: int) -> Iterator[None]:
    """Inside, the global generators start from `seed`; afterwards they go on as if unused."""
    # Asking for a card's state would start CUDA, so only if something has done so already.
    device = torch.device("cuda:0" if torch.cuda.is_initialized() else "cpu")  # type: ignore[no-untyped-call]
    streams = get_streams(device)
    try:
        seed_globals(seed)
        yield
    finally:
        set_streams(streams, device)
