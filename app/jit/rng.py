"""Save and restore the state of the global RNGs: Python's, NumPy's and torch's."""

import random
from typing import Any

import numpy as np
import torch

RngState = dict[str, Any]


def get_rng_state(device: torch.device) -> RngState:
    """Return the state of the global RNGs, with CUDA's if `device` is a GPU."""
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state().numpy(),
        "cuda": torch.cuda.get_rng_state(device).numpy() if device.type == "cuda" else None,
    }


def set_rng_state(rng_state: RngState, device: torch.device) -> None:
    """Restore what `get_rng_state` returned."""
    random.setstate(rng_state["python"])
    np.random.set_state(rng_state["numpy"])
    torch.set_rng_state(torch.from_numpy(rng_state["torch"]))
    if rng_state["cuda"] is not None and device.type == "cuda":
        torch.cuda.set_rng_state(torch.from_numpy(rng_state["cuda"]), device)


def torch_has_drawn(since: RngState, device: torch.device) -> bool:
    """Say whether torch has drawn a random number since that state."""
    now = get_rng_state(device)
    return not all(np.array_equal(now[name], since[name]) for name in ("torch", "cuda"))
