"""A tensor function, ready to be called with arrays on one of the back ends."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from app.algorithms.backends.lowering import lower
from app.algorithms.backends.memory import share_memory
from app.algorithms.backends.tape import record

F = TypeVar("F", bound=Callable[..., Any])
# An array or a tensor, or a dict of them. Results stay on the device until `to_host`.
Value = Any


@dataclass(frozen=True)
class Backend:
    name: str = "eager"  # or "tape", "compile"
    cuda_graphs: bool = False

    def compiled(self, function: F) -> F:
        """For functions with no side effects, whose gradient torch then compiles too."""
        if self.name != "compile":
            return function
        # torch's own random numbers, so that a compiled run draws what an eager one would.
        return torch.compile(function, dynamic=False, options={"fallback_random": True})  # type: ignore[return-value]


class Program:
    """`function` takes tensors and dicts of them, and returns one tensor.

    Of what outlives a call, it changes nothing but the tensors that `written` lists.
    """

    def __init__(
        self,
        function: Callable[..., Tensor],
        backend: Backend,
        device: torch.device,
        written: Callable[[], list[Tensor]],
    ) -> None:
        self._function, self._device, self._written = function, device, written
        self._kind = _Tape if backend.name == "tape" else _Graph if backend.cuda_graphs else None
        self._recordings: dict[int, _Tape | _Graph] = {}

    def __call__(self, *inputs: Value) -> Value:
        if self._kind is None:
            return self._function(*(_tensors(value, self._device) for value in inputs))
        flat = _flatten(inputs)
        size = len(flat[0]) if flat else 0  # only the batch's size differs from call to call
        if size not in self._recordings:
            fixed = [_tensors(value, self._device) for value in inputs]
            with self._leaving_no_trace():
                self._recordings[size] = self._kind(lambda: self._function(*fixed), _flatten(fixed))
        return self._recordings[size].replay(flat)

    def forget(self) -> None:
        """Record again, because a Python value that the function reads has changed."""
        self._recordings.clear()

    @contextlib.contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        """Recording runs the function. A run's results must not depend on when that happens."""
        before = [(tensor.data, tensor.detach().clone()) for tensor in self._written()]
        with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
            yield
        for tensor, value in before:
            tensor.copy_(value)


class _Tape:
    def __init__(self, call: Callable[[], Tensor], slots: Sequence[Tensor]) -> None:
        operations, result = record(call)
        self._steps = [
            step for operation in share_memory(operations, result) for step in lower(operation)
        ]
        self._slots = [slot.numpy() for slot in slots]
        self._result = result.numpy()

    def replay(self, inputs: Sequence[Value]) -> Value:
        for slot, value in zip(self._slots, inputs, strict=True):
            slot[...] = value.numpy() if type(value) is Tensor else value
        for step in self._steps:
            step()
        return self._result.copy()


class _Graph:
    def __init__(self, call: Callable[[], Tensor], slots: Sequence[Tensor]) -> None:
        self._slots = slots
        # Libraries and the compiler set themselves up in the first calls, which cannot be captured.
        side = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                call()
        torch.cuda.current_stream().wait_stream(side)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self._result = call()

    def replay(self, inputs: Sequence[Value]) -> Value:
        for slot, value in zip(self._slots, inputs, strict=True):
            slot.copy_(torch.as_tensor(value))
        self._graph.replay()
        return self._result.clone()


def _flatten(inputs: Sequence[Value]) -> Sequence[Value]:
    if not inputs or not isinstance(inputs[0], dict):  # the observations come first
        return inputs
    return [x for v in inputs for x in ([v[k] for k in sorted(v)] if isinstance(v, dict) else [v])]


def to_host(value: Value) -> NDArray[Any]:
    array: NDArray[Any] = value if type(value) is np.ndarray else value.cpu().numpy()
    return array


def rows_to_host(values: Sequence[Value]) -> NDArray[Any]:
    """Several results as one array, in one transfer."""
    return np.array(values) if type(values[0]) is np.ndarray else to_host(torch.stack(list(values)))


def _tensors(value: Value, device: torch.device) -> Any:
    if isinstance(value, dict):
        return {key: _tensors(part, device) for key, part in value.items()}
    # Always a copy in torch's own memory: a product's last bits can depend on how it is aligned.
    tensor = torch.as_tensor(value).detach()
    return tensor.to(device, copy=True, memory_format=torch.contiguous_format)
