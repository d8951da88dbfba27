"""Find the arrays and tensors that look into another's memory, and make them do so again."""

import contextlib
import importlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np


class _Span(NamedTuple):
    device: str
    start: int
    length: int
    whole: bool  # whether its elements fill that memory, in order


def aliases(objects: Mapping[str, Any], new: Mapping[str, bool]) -> Iterator[tuple[str, str, int]]:
    """Yield the key of each `new` object that lies in another, that one's key, and where."""
    spans = {}
    for key, thing in objects.items():
        with contextlib.suppress(RuntimeError):  # a tensor with no memory of its own
            if (span := _span(thing)).length:
                spans[key] = span

    def order(key: str) -> tuple[str, int, int, bool]:
        return spans[key].device, spans[key].start, -spans[key].length, new[key]

    owner, around = "", _Span("", 0, 0, False)
    for key in sorted(spans, key=order):
        span = spans[key]
        if (
            span.device == around.device
            and span.start + span.length <= around.start + around.length
        ):
            if new[key]:
                yield key, owner, span.start - around.start
        elif span.whole:
            owner, around = key, span


def alias_form(thing: Any, offset: int) -> tuple[Any, ...]:
    """Describe how an array or a tensor lies in its owner's memory."""
    if isinstance(thing, np.ndarray):
        return "array", thing.shape, thing.dtype.str, offset, thing.strides
    dtype = str(thing.dtype).removeprefix("torch.")
    return "tensor", tuple(thing.shape), dtype, offset, thing.stride()


def make_alias(owner: Any, form: tuple[Any, ...]) -> Any:
    """Undo `alias_form`."""
    kind, shape, dtype, offset, strides = form
    if kind == "array":
        memory = owner if isinstance(owner, np.ndarray) else owner.detach().numpy()
        return np.ndarray(shape, dtype, memory, offset, strides)
    torch = importlib.import_module("torch")
    whole = torch.from_numpy(owner) if isinstance(owner, np.ndarray) else owner.detach()
    start = whole.storage_offset() * whole.element_size() + offset
    alias = torch.empty(0, dtype=getattr(torch, dtype), device=whole.device)
    return alias.set_(whole.untyped_storage(), start // alias.element_size(), shape, strides)


def _span(thing: Any) -> _Span:
    if isinstance(thing, np.ndarray):
        device, start, size, strides = "cpu", thing.ctypes.data, thing.itemsize, thing.strides
        whole = thing.flags.c_contiguous
    else:
        device, start, size = str(thing.device), thing.data_ptr(), thing.element_size()
        strides = tuple(stride * size for stride in thing.stride())
        whole = thing.is_contiguous()
    if 0 in thing.shape or min(strides, default=0) < 0:
        return _Span(device, start, 0, whole)
    last = sum((count - 1) * stride for count, stride in zip(thing.shape, strides, strict=True))
    return _Span(device, start, last + size, whole)
