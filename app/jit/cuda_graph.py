"""Capture a tensor function as a CUDA graph."""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from .tracing import gc_disabled

T = TypeVar("T")

_WARM_UPS = 2
_POOLED_STREAMS = 32  # torch hands them out in turn

_families: weakref.WeakValueDictionary[int, "GraphFamily"] = weakref.WeakValueDictionary()


class GraphFamily:
    """The graphs that were captured on one stream. They are destroyed only together.

    Destroying a graph frees its stream's cuBLAS workspace, which the others still point to. So
    each replay keeps its whole family alive, and no two live families have the same stream.
    """

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream
        self._graphs: list[torch.cuda.CUDAGraph] = []

    @classmethod
    def take(cls) -> "GraphFamily":
        """Return a new family, or a live one if torch's pool of streams has no other stream."""
        for _ in range(_POOLED_STREAMS):
            stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
            if stream.cuda_stream not in _families:
                break
        return _families.setdefault(stream.cuda_stream, cls(stream))

    def capture(self, call: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Capture `call`. Return a function that replays it, and the result that this rewrites."""
        main = torch.cuda.current_stream()
        self._stream.wait_stream(main)
        number = len(self._graphs)
        try:
            # Collecting an older graph would spoil the capture.
            with torch.cuda.stream(self._stream), gc_disabled():
                # Libraries and the compiler set themselves up in their first calls, which cannot
                # be captured.
                for _ in range(_WARM_UPS):
                    call()
                try:
                    with self._capturing():
                        result = call()
                except Exception:
                    self._release_generator()
                    raise
        finally:
            main.wait_stream(self._stream)

        def replay() -> None:
            self._graphs[number].replay()

        return replay, result

    def _capturing(self) -> torch.cuda.graph:
        graph = torch.cuda.CUDAGraph()
        self._graphs.append(graph)
        # Other threads, such as a simulator's, may go on using the card.
        return torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local")

    def _release_generator(self) -> None:
        """Run an empty capture: after a failed one, torch's RNG is unusable until another ends."""
        with warnings.catch_warnings(), contextlib.suppress(RuntimeError):
            warnings.simplefilter("ignore")  # that the graph is empty
            with self._capturing():
                pass


@contextlib.contextmanager
def fresh_leaves(networks: Sequence[nn.Module]) -> Iterator[Mapping[int, Tensor]]:
    """Give the networks new parameters on the same memory. Yields them by the old ones' ids.

    While any tensor that was computed from a parameter lives, as gSDE's noise does, autograd ties
    that parameter to the stream that it was used on, and a capture on another stream fails.
    """
    places = [
        (module._parameters, name, parameter)
        for network in networks
        for module in network.modules()
        for name, parameter in module._parameters.items()
        if parameter is not None
    ]
    fresh = {id(p): nn.Parameter(p.data, p.requires_grad) for *_, p in places}
    try:
        for owner, name, parameter in places:
            owner[name] = fresh[id(parameter)]
        yield fresh
    finally:
        for owner, name, parameter in places:
            owner[name] = parameter
