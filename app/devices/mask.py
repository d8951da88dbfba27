"""Read CUDA_VISIBLE_DEVICES as CUDA does, taking the narrower reading where it is undocumented."""

import re
from collections.abc import Sequence

from app.devices.gpu import Gpu

MASK = "CUDA_VISIBLE_DEVICES"

_INTEGER = re.compile(r"\s*\+?([0-9]{1,9})")


def has_integers(mask: str) -> bool:
    return _INTEGER.match(mask) is not None


def apply_mask(mask: str, gpus: Sequence[Gpu], numbered: Sequence[Gpu]) -> list[Gpu]:
    """The GPUs that `mask` shows, in its order. `numbered` is what its integers count through."""
    shown: list[Gpu] = []
    for entry in mask.split(","):
        if has_integers(mask):
            digits = _INTEGER.match(entry)
            matches = numbered[int(digits[1]) :][:1] if digits else []
        else:
            matches = matching(entry, gpus)
        if len(matches) != 1:
            break  # the first invalid entry ends the list
        if matches[0] in shown:
            return []  # and a repeated one voids it
        shown.append(matches[0])
    return shown


def matching(prefix: str, gpus: Sequence[Gpu]) -> list[Gpu]:
    if not prefix.startswith(("GPU-", "MIG-")):
        return []
    return [gpu for gpu in gpus if gpu.uuid.startswith(prefix) or gpu.alias == prefix]
