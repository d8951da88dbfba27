"""The collectives of a run's ranks. Every rank makes the same calls, in the same order.

Nothing that comes from another rank is unpickled.
"""

import json
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..trees import Array

if TYPE_CHECKING:
    from .watch import Watch

_SLOT = 4096  # bytes of a note that the first collective carries
_HEADER = 8
_SLICE = timedelta(seconds=0.1)  # of a wait, after which signals and failures are looked at


class Ranks:
    """This rank's end of torch's default process group, which is gloo's."""

    def __init__(self, watch: "Watch") -> None:
        self.number = dist.get_rank()
        self.count = dist.get_world_size()
        self.collectives = 0  # so far
        self.nccl: dist.ProcessGroup | None = None  # for tensors on a GPU
        self.pending: object = None  # the latest collective, if it has not ended
        self.check = watch.check
        self._watch = watch

    def add_up(self, tensor: Tensor) -> None:
        """Replace a contiguous tensor by its sum over the ranks. All get the same bits."""
        if self.nccl and not tensor.is_cpu:
            self.collectives += 1
            self.check()
            dist.all_reduce(tensor, group=self.nccl)
            return
        on_host = tensor.detach().cpu()
        self._wait(dist.all_reduce(on_host, async_op=True), f"a sum of {tensor.numel()} numbers")
        if not tensor.is_cpu:
            tensor.copy_(on_host)

    def from_rank_0(self, tensor: Tensor) -> Tensor:
        """Return, on the host, rank 0's tensor of this one's shape."""
        copy = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        self._wait(dist.broadcast(_bytes_of(copy), 0, async_op=True), "rank 0's tensor")
        return copy

    def joined(self, tensor: Tensor, axis: int) -> Tensor:
        """Return, on the host, every rank's tensor of this one's shape, joined along an axis."""
        own = tensor.detach().cpu().contiguous()
        parts = [torch.empty_like(own) for _ in range(self.count)]
        work = dist.all_gather(list(map(_bytes_of, parts)), _bytes_of(own), async_op=True)
        self._wait(work, "the ranks' transitions")
        return torch.cat(parts, axis)

    def share(self, note: object) -> list[Any]:
        """Return every rank's note, in their order. It is anything that JSON holds."""
        text = json.dumps(note).encode()
        slots = self._gather(len(text).to_bytes(_HEADER, "little") + text[:_SLOT], _HEADER + _SLOT)
        sizes = [int.from_bytes(slot[:_HEADER], "little") for slot in slots]
        texts = [slot[_HEADER:] for slot in slots]
        if max(sizes) > _SLOT:
            rests = self._gather(text[_SLOT:], max(sizes) - _SLOT)
            texts = [first + rest for first, rest in zip(texts, rests, strict=True)]
        return [json.loads(each[:size]) for each, size in zip(texts, sizes, strict=True)]

    def send(self, array: Array) -> None:
        """Send an array to rank 0, which calls `receive`."""
        if array.nbytes:
            content = torch.from_numpy(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
            self._wait(dist.isend(content, 0), "a checkpoint", in_slices=False)

    def receive(self, rank: int, shape: tuple[int, ...], dtype: object) -> Array:
        """Return the array that a rank sends."""
        array: Array = np.empty(shape, dtype)  # type: ignore[call-overload]
        if array.nbytes:
            content = torch.from_numpy(array.reshape(-1).view(np.uint8))
            self._wait(dist.irecv(content, rank), "a checkpoint", in_slices=False)
        return array

    def _gather(self, content: bytes, size: int) -> list[bytes]:
        own = torch.frombuffer(bytearray(content.ljust(size)), dtype=torch.uint8)
        parts = [torch.empty_like(own) for _ in range(self.count)]
        self._wait(dist.all_gather(parts, own, async_op=True), "the ranks' notes")
        return [part.numpy().tobytes() for part in parts]

    def _wait(self, work: Any, what: str, *, in_slices: bool = True) -> None:
        """gloo breaks off a send whose wait has timed out, but not a collective."""
        watch = self._watch
        self.collectives += in_slices
        self.pending = work
        watch.waiting_for = what
        while in_slices and not _has_ended(work):
            watch.raise_if_ended()
        try:
            work.wait()
        except RuntimeError as error:
            watch.raise_cause_of(error)
        watch.waiting_for = self.pending = None
        watch.beats += 1


def _has_ended(work: Any) -> bool:
    try:
        work.wait(_SLICE)
    except RuntimeError:  # it has failed, or only the slice is over
        return bool(work.is_completed())
    return True


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8)
