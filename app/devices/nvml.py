"""Ask NVML about the node's GPUs. NVML ignores CUDA_VISIBLE_DEVICES, and does not start CUDA."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import pynvml

from .gpu import Gpu

_MODES = {1: "exclusive", 2: "prohibited", 3: "exclusive"}


class NoDriver(Exception):
    """NVML is absent, or cannot reach the driver."""


@dataclass(frozen=True)
class Context:
    """A process's compute or graphics context on a GPU, as NVML lists it."""

    pid: int
    gpu: Gpu
    graphics: bool
    memory: int | None = None


def read_gpus() -> tuple[Gpu, ...]:
    """Return every card that can be reached, each followed by its MIG slices."""
    with _session():
        return tuple(gpu for gpu, _ in _devices())


def read_driver() -> tuple[str, str | None] | None:
    """Return the driver's version and the latest CUDA that it runs, or None with no driver."""
    with contextlib.suppress(NoDriver), _session():
        cuda = _ask(pynvml.nvmlSystemGetCudaDriverVersion)
        supported = f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None
        return str(_ask(pynvml.nvmlSystemGetDriverVersion)), supported
    return None


def read_contexts() -> list[Context]:
    """List the contexts on each card or slice. The list is empty if NVML cannot say."""
    found = []
    with contextlib.suppress(NoDriver), _session():
        devices = list(_devices())
        sliced = {gpu.parent for gpu, _ in devices}
        for gpu, handle in devices:
            if gpu.uuid in sliced:
                continue
            for query, graphics in (
                (pynvml.nvmlDeviceGetComputeRunningProcesses, False),
                (pynvml.nvmlDeviceGetMPSComputeRunningProcesses, False),
                (pynvml.nvmlDeviceGetGraphicsRunningProcesses, True),
            ):
                listed = _ask(query, handle) or []
                found += [Context(p.pid, gpu, graphics, p.usedGpuMemory) for p in listed]
    return found


@contextlib.contextmanager
def _session() -> Iterator[None]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise NoDriver(str(error)) from None
    try:
        yield
    finally:
        _ask(pynvml.nvmlShutdown)


def _ask(query: Callable[..., Any], *arguments: object) -> Any:
    """Run a query, or return None if it fails: old drivers, WSL2 and containers each lack some."""
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None


def _devices() -> Iterator[tuple[Gpu, object]]:
    for index in range(_ask(pynvml.nvmlDeviceGetCount) or 0):
        handle = _ask(pynvml.nvmlDeviceGetHandleByIndex, index)
        card = _describe(handle, index)
        if card is None:
            continue
        mig = (_ask(pynvml.nvmlDeviceGetMigMode, handle) or [0])[0]
        slices = list(_slices(card, handle)) if mig else []
        yield replace(card, mode="unsliced") if mig and not slices else card, handle
        yield from slices


def _slices(card: Gpu, card_handle: object) -> Iterator[tuple[Gpu, object]]:
    for position in range(_ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, card_handle) or 0):
        handle = _ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, card_handle, position)
        if piece := _describe(handle, card.index):
            instance = _ask(pynvml.nvmlDeviceGetGpuInstanceId, handle)
            compute = _ask(pynvml.nvmlDeviceGetComputeInstanceId, handle)
            alias = None if instance is None else f"MIG-{card.uuid}/{instance}/{compute}"
            yield replace(piece, parent=card.uuid, alias=alias, capability=card.capability), handle


def _describe(handle: object, index: int) -> Gpu | None:
    uuid = None if handle is None else _ask(pynvml.nvmlDeviceGetUUID, handle)
    if uuid is None:
        return None
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    return Gpu(
        uuid=uuid,
        index=index,
        name=_ask(pynvml.nvmlDeviceGetName, handle) or "GPU",
        total_memory=memory.total if memory else 0,
        used_memory=memory.used if memory else 0,
        mode=_MODES.get(_ask(pynvml.nvmlDeviceGetComputeMode, handle), "shared"),
        capability=_ask(pynvml.nvmlDeviceGetCudaComputeCapability, handle),
    )
