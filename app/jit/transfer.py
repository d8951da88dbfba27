"""Move a program's inputs to the device, and its results back to the host."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ..trees import Array, Tree

_ALIGNMENT = 256  # bytes, as CUDA's own allocations have
Call = Callable[[Sequence[Tree]], Tree]  # takes the inputs with their dicts flattened


class Transfer:
    """Sends several arrays to a GPU in one copy, without waiting for it.

    The arrays must be shaped like `examples`. They always arrive in the same `tensors`.
    """

    def __init__(self, examples: Sequence[Array], device: torch.device) -> None:
        sizes = (array.nbytes + -array.nbytes % _ALIGNMENT for array in examples)
        *starts, size = itertools.accumulate(sizes, initial=0)
        self._device = device
        places = list(zip(examples, starts, strict=True))
        self._on_device = torch.empty(size, dtype=torch.uint8, device=device)
        self.tensors = [
            self._on_device[start : start + array.nbytes]
            .view(torch.from_numpy(np.empty(0, array.dtype)).dtype)
            .view(array.shape)
            .data
            for array, start in places
        ]

        def buffer() -> tuple[Tensor, list[Array], torch.cuda.Event]:
            # Only a copy from pinned memory returns at once.
            pinned = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
            views = [np.ndarray(a.shape, a.dtype, pinned.numpy(), start) for a, start in places]
            return pinned, views, torch.cuda.Event()  # type: ignore[no-untyped-call]

        # One is filled while the other is on its way.
        self._buffers = itertools.cycle([buffer(), buffer()])

    def send(self, arrays: Sequence[Array]) -> None:
        """Start copying `arrays` into `tensors`."""
        pinned, views, sent = next(self._buffers)
        sent.synchronize()  # it waits only if the GPU is two transfers behind
        for view, array in zip(views, arrays, strict=True):
            view[...] = array
        self._on_device.copy_(pinned, non_blocking=True)
        sent.record(torch.cuda.current_stream(self._device))


def to_host(value: Tree) -> Array:
    """Return an array or a tensor as a NumPy array, waiting for the device if need be."""
    if type(value) is np.ndarray:
        return value
    array: Array = value.numpy() if value.is_cpu else value.cpu().numpy()
    return array


def rows_to_host(values: Sequence[Tree]) -> Array:
    """Stack several results into one NumPy array, in one transfer."""
    if all(isinstance(value, Tensor) for value in values):
        return to_host(torch.stack(list(values)))
    return np.array([to_host(value) for value in values])


def as_tensor(value: Tree) -> Tensor:
    """Do as `torch.as_tensor` does, but move nothing to torch's default device."""
    if type(value) is np.ndarray:
        return torch.from_numpy(value)
    return value if isinstance(value, Tensor) else torch.as_tensor(value, device="cpu")


def tensor_copy(value: Tree) -> Tensor:
    """Copy an array or a tensor into a new contiguous tensor."""
    return as_tensor(value).detach().clone(memory_format=torch.contiguous_format)


def make_slots(examples: Sequence[Tree], device: torch.device) -> tuple[list[Tensor], Call]:
    """Copy `examples` to the device. Return those tensors, and a function that refills them."""
    if device.type == "cpu":
        slots = list(map(tensor_copy, examples))
        arrays = [slot.numpy() for slot in slots]

        def copy_in(inputs: Sequence[Tree]) -> None:
            for array, value in zip(arrays, inputs):  # noqa: B905 (it is slower, on every step)
                array[...] = value if type(value) is np.ndarray else value.detach().numpy()

        def copy_in_one(inputs: Sequence[Tree]) -> None:
            [value] = inputs
            arrays[0][...] = value if type(value) is np.ndarray else value.detach().numpy()

        return slots, copy_in_one if len(slots) == 1 else copy_in

    on_host = [i for i, v in enumerate(examples) if isinstance(v, np.ndarray) or v.is_cpu]
    transfer = Transfer([to_host(examples[i]) for i in on_host], device) if on_host else None
    sent = dict(zip(on_host, transfer.tensors, strict=True)) if transfer else {}
    slots = [sent[i] if i in sent else tensor_copy(value) for i, value in enumerate(examples)]
    others = [i for i in range(len(slots)) if i not in sent]

    def send(inputs: Sequence[Tree]) -> None:
        if transfer:
            transfer.send([to_host(inputs[i]) for i in on_host])
        for i in others:
            slots[i].copy_(inputs[i].detach())

    send(examples)
    return slots, send


def flatten(inputs: Sequence[Tree]) -> Sequence[Tree]:
    """Replace each dict among the inputs with its values, in the order of their keys."""
    return [x for v in inputs for x in ([v[k] for k in sorted(v)] if isinstance(v, dict) else [v])]


def nest(flat: Sequence[Tensor], like: Sequence[Tree]) -> list[Tree]:
    """Undo `flatten`, giving `flat` the structure of `like`. Each dict keeps its own order."""
    parts = iter(flat)
    return [
        value | {key: next(parts) for key in sorted(value)}
        if isinstance(value, dict)
        else next(parts)
        for value in like
    ]


def to_numpy_copy(tensor: Tensor) -> Array:
    """Copy a tensor into an array that shares no memory with it."""
    return np.array(to_host(tensor))
