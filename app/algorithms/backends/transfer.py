"""Send several arrays to a GPU in one copy, without waiting for it."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_ALIGNMENT = 256  # bytes, as CUDA's own allocations have


class Transfer:
    """For arrays shaped like `examples`. They arrive in `tensors`, which are always the same."""

    def __init__(self, examples: Sequence[NDArray[Any]], device: torch.device) -> None:
        sizes = (array.nbytes + -array.nbytes % _ALIGNMENT for array in examples)
        *starts, size = itertools.accumulate(sizes, initial=0)
        places = list(zip(examples, starts, strict=True))
        self._arrived = torch.empty(size, dtype=torch.uint8, device=device)
        self.tensors = [
            self._arrived[start : start + array.nbytes]
            .view(torch.from_numpy(np.empty(0, array.dtype)).dtype)
            .view(array.shape)
            .data
            for array, start in places
        ]

        def buffer() -> tuple[torch.Tensor, list[NDArray[Any]], Any]:
            # Only a copy from pinned memory returns at once.
            pinned = torch.empty(size, dtype=torch.uint8, pin_memory=True)
            views = [np.ndarray(a.shape, a.dtype, pinned.numpy(), start) for a, start in places]
            return pinned, views, torch.cuda.Event()  # type: ignore[no-untyped-call]

        # One is filled while the other is on its way.
        self._buffers = itertools.cycle([buffer(), buffer()])

    def send(self, arrays: Sequence[NDArray[Any]]) -> None:
        pinned, views, sent = next(self._buffers)
        sent.synchronize()  # it waits only if the GPU is two transfers behind
        for view, array in zip(views, arrays, strict=True):
            view[...] = array
        self._arrived.copy_(pinned, non_blocking=True)
        sent.record()
