"""Save and restore the state of the global RNGs: Python's, NumPy's and torch's."""

import contextlib
import random
from collections.abc import Iterator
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


def host_has_drawn(since: RngState) -> bool:
    """Say whether Python or NumPy has."""
    now = get_rng_state(torch.device("cpu"))
    before = since["numpy"]["state"]
    is_same = all(
        np.array_equal(before[name], part) for name, part in now["numpy"]["state"].items()
    )
    return now["python"] != since["python"] or not is_same


@contextlib.contextmanager
def separate_rng(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global RNGs for a block, and afterwards restore them as if it had not run."""
    # Asking for a card's state would start CUDA, so only if something has done so already.
    if device is None or device.type != "cuda":
        device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")  # type: ignore[no-untyped-call]
    rng_state = get_rng_state(device)
    try:
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)
        yield
    finally:
        set_rng_state(rng_state, device)
