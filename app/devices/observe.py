"""What a process really sees, found without starting CUDA."""

import ctypes
import os
import sys
from dataclasses import dataclass

from app.devices import cuda
from app.devices.mask import MASK


@dataclass(frozen=True)
class Sighting:
    pid: int
    mask: str | None
    cuda: dict[str, bool] | None  # see `cuda.current_cards`
    torch_imported: bool
    threads: int | None  # torch's


def observe() -> Sighting:
    # CUDA reads C's environment, which native code can change behind `os.environ`.
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    mask = getenv(MASK.encode())
    torch = sys.modules.get("torch")
    return Sighting(
        pid=os.getpid(),
        mask=None if mask is None else os.fsdecode(mask),
        cuda=cuda.current_cards(),
        torch_imported=torch is not None,
        threads=torch.get_num_threads() if torch else None,
    )
