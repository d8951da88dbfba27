"""Choose torch's threads by the size of a model's work, and keep idle ones from spinning.

Threads that share an operation wait for the slowest. On a busy node that one may have no core for
milliseconds, so only an operation that takes longer than that is worth sharing.
"""

import contextlib
import ctypes
import functools
import math
import os
import threading
from collections.abc import Iterator
from typing import Any

import torch
from gymnasium import spaces
from threadpoolctl import ThreadpoolController
from torch import nn

from ..devices.host import default_thread_counts, usable_cores

# Multiply-adds of a batch's largest product for each thread: about a millisecond of one core.
_WORK_PER_THREAD = 2**25
_MOST_THREADS = 8
_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
_WAITING = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT")


def useful_threads(model: Any, cores: int) -> int:
    """Return how many threads a model's updates can keep busy. It depends on sizes alone."""
    if model.device.type != "cpu":
        return 1
    pixels = _pixels(model.observation_space)
    networks = [each for each in vars(model).values() if isinstance(each, nn.Module)]
    largest = max((_largest_product(network, pixels) for network in networks), default=0)
    return max(1, min(cores, _MOST_THREADS, _batch_size(model) * largest // _WORK_PER_THREAD))


def _batch_size(model: Any) -> int:
    """An algorithm of the user's need have neither of these names."""
    batch_size = getattr(model, "batch_size", None)
    if isinstance(batch_size, int):
        return batch_size
    n_steps = getattr(model, "n_steps", None)
    return int(model.n_envs) * (n_steps if isinstance(n_steps, int) else 1)


def _pixels(space: spaces.Space[Any]) -> int:
    """Count the places in the largest image, of which the shortest axis is the channels."""
    if isinstance(space, spaces.Dict):
        return max(map(_pixels, space.values()), default=1)
    return math.prod(sorted(space.shape or ())[1:])


def _largest_product(network: nn.Module, pixels: int) -> int:
    """Estimate the multiply-adds of the largest layer for one sample, without running any code."""
    largest = 0
    for module in network.modules():
        if isinstance(module, nn.Conv2d | nn.MaxPool2d | nn.AvgPool2d):
            stride = module.stride
            pixels //= stride**2 if isinstance(stride, int) else math.prod(stride)
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            continue
        uses = max(pixels, 1) if isinstance(module, nn.Conv2d) else 1
        for weight in module.parameters(recurse=False):
            if not isinstance(weight, nn.UninitializedParameter):
                largest = max(largest, weight.numel() * uses)
    return largest


@contextlib.contextmanager
def fitting_threads(model: Any) -> Iterator[None]:
    """Within a script's `learn`, give torch the useful threads, unless the user has chosen any."""
    found = torch.get_num_threads()
    count = found
    is_default = found in default_thread_counts() and not any(map(os.environ.get, _COUNTS))
    if found > 1 and is_default:
        count = useful_threads(model, min(found, _cores()))
        torch.set_num_threads(count)
    would_spin = count > 1 and not any(map(os.environ.get, _WAITING))
    try:
        with _without_spinning() if would_spin else contextlib.nullcontext():
            yield
    finally:
        if torch.get_num_threads() == count != found:  # or else a callback has chosen a count
            torch.set_num_threads(found)


_cores = functools.cache(usable_cores)


@functools.cache
def _gnu_openmp() -> list[Any]:
    found = ThreadpoolController().select(prefix="libgomp").lib_controllers
    return [each.dynlib for each in found]


@contextlib.contextmanager
def _without_spinning() -> Iterator[None]:
    """Have GNU OpenMP's idle threads sleep at once, though it has long read OMP_WAIT_POLICY.

    It all but stops spinning while it has more threads than the process has cores. So a helper
    starts a team of that size, which sleeps until the helper ends.
    """
    started = threading.Event()
    ended = threading.Event()

    def hold_team() -> None:
        try:
            for library in _gnu_openmp():
                nothing = ctypes.cast(library.omp_get_thread_num, ctypes.c_void_p)
                library.GOMP_parallel(nothing, None, library.omp_get_num_procs(), 0)
        finally:
            started.set()
        ended.wait()

    helper = threading.Thread(target=hold_team, name="berth-openmp", daemon=True)
    helper.start()
    try:
        started.wait()
        yield
    finally:
        ended.set()
        helper.join()
