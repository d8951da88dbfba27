"""Send several arrays to a GPU in one copy, without waiting for it."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_ALIGNMENT = 256  # bytes, as CUDA's own allocations have
# An array or a tensor, or a dict of them. Results stay on the device until `to_host`.
Value = Any
Call = Callable[[Sequence[Value]], Value]  # takes the inputs with their dicts flattened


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


def to_host(value: Value) -> NDArray[Any]:
    array: NDArray[Any] = value if type(value) is np.ndarray else value.cpu().numpy()
    return array


def rows_to_host(values: Sequence[Value]) -> NDArray[Any]:
    """Several results as one array, in one transfer."""
    if all(isinstance(value, Tensor) for value in values):
        return to_host(torch.stack(list(values)))
    return np.array([to_host(value) for value in values])


def tensor_copy(value: Value) -> Tensor:
    return torch.as_tensor(value).detach().clone(memory_format=torch.contiguous_format)


def make_slots(examples: Sequence[Value], device: torch.device) -> tuple[list[Tensor], Call]:
    """Tensors on the device that hold `examples`, and a function that puts other inputs in them."""
    if device.type == "cpu":
        slots = list(map(tensor_copy, examples))
        arrays = [slot.numpy() for slot in slots]

        def copy_in(inputs: Sequence[Value]) -> None:
            for array, value in zip(arrays, inputs):  # noqa: B905 (it is slower, on every step)
                array[...] = value if type(value) is np.ndarray else value.detach().numpy()

        return slots, copy_in

    hosted = [i for i, v in enumerate(examples) if isinstance(v, np.ndarray) or v.is_cpu]
    transfer = Transfer([to_host(examples[i]) for i in hosted], device) if hosted else None
    sent = dict(zip(hosted, transfer.tensors, strict=True)) if transfer else {}
    slots = [sent[i] if i in sent else tensor_copy(value) for i, value in enumerate(examples)]
    others = [i for i in range(len(slots)) if i not in sent]

    def send(inputs: Sequence[Value]) -> None:
        if transfer:
            transfer.send([to_host(inputs[i]) for i in hosted])
        for i in others:
            slots[i].copy_(inputs[i].detach())

    send(examples)
    return slots, send


def flatten(inputs: Sequence[Value]) -> Sequence[Value]:
    return [x for v in inputs for x in ([v[k] for k in sorted(v)] if isinstance(v, dict) else [v])]


def nest(flat: Sequence[Tensor], like: Sequence[Value]) -> list[Value]:
    """Undo `flatten`. Each dict keeps its own order."""
    parts = iter(flat)
    return [
        value | {key: next(parts) for key in sorted(value)}
        if isinstance(value, dict)
        else next(parts)
        for value in like
    ]
