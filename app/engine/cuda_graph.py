"""Capture a tensor function as a CUDA graph."""

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn

_WARM_UPS = 2


def capture(call: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Capture `call`, and return a function that replays it and returns a copy of its result."""
    main, side = torch.cuda.current_stream(), _side_stream(torch.cuda.current_device())
    side.wait_stream(main)
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.stream(side), _gc_disabled():
            # Libraries and the compiler set themselves up in their first calls, which cannot be
            # captured.
            for _ in range(_WARM_UPS):
                call()
            try:
                with _capturing(graph, side):
                    result = call()
            except Exception:
                _release_generator(side)
                raise
    finally:
        main.wait_stream(side)

    def replay() -> Tensor:
        graph.replay()
        return result.clone()

    return replay


@contextlib.contextmanager
def fresh_leaves(network: nn.Module) -> Iterator[Mapping[int, Tensor]]:
    """Give the network new parameters on the same memory. Yields them by the old ones' ids.

    While any tensor that was computed from a parameter lives, as gSDE's noise does, autograd ties
    that parameter to the stream that it was used on, and a capture on another stream fails.
    """
    places = [
        (module._parameters, name, parameter)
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


@functools.cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """Return the one stream for all captures: cuBLAS takes memory for each stream that it uses."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def _capturing(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream) -> torch.cuda.graph:
    # Other threads, such as a simulator's, may go on using the card.
    return torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")


def _release_generator(stream: torch.cuda.Stream) -> None:
    """Run an empty capture: after a failed one, torch's RNG is unusable until another has ended."""
    with warnings.catch_warnings(), contextlib.suppress(RuntimeError):
        warnings.simplefilter("ignore")  # that the graph is empty
        with _capturing(torch.cuda.CUDAGraph(), stream):
            pass


@contextlib.contextmanager
def _gc_disabled() -> Iterator[None]:
    """Pause garbage collection, since destroying an older graph would spoil a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
