"""Ask libcuda, through ctypes, which GPUs this process sees and where it has a context."""

import ctypes
import os
import sys
from dataclasses import dataclass

from .gpu import MASK

_LIBRARY = "libcuda.so.1"


@dataclass(frozen=True)
class ProcessReport:
    """What a process says about its own use of GPUs, to be compared with its plan."""

    pid: int
    mask: str | None
    cuda: dict[str, bool] | None  # see `current_cards`
    torch_imported: bool
    threads: int | None  # torch's


def observe() -> ProcessReport:
    """Report this process's mask, CUDA contexts and threads, without starting CUDA or torch."""
    # CUDA reads C's environment, which native code can change behind `os.environ`.
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    mask = getenv(MASK.encode())
    torch = sys.modules.get("torch")
    return ProcessReport(
        pid=os.getpid(),
        mask=None if mask is None else os.fsdecode(mask),
        cuda=current_cards(),
        torch_imported=torch is not None,
        threads=torch.get_num_threads() if torch else None,
    )


def enumerate_cards() -> list[str]:
    """List the visible cards in CUDA's order, as hex UUIDs.

    This starts CUDA, so call it only in a throwaway process.
    """
    cuda = ctypes.CDLL(_LIBRARY)
    cuda.cuInit(0)
    return list(_devices(cuda) or {})


def open_context() -> None:
    """Open a CUDA context on the first card that this process can see."""
    cuda = ctypes.CDLL(_LIBRARY)
    if code := cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0):
        raise RuntimeError(f"CUDA could not open a context (its error {code}).")


def current_cards() -> dict[str, bool] | None:
    """Map each card that this process's CUDA sees to whether it has a context there.

    Returns None if CUDA has not been started. Asking does not start it.
    """
    try:
        cuda = ctypes.CDLL(_LIBRARY, mode=os.RTLD_NOLOAD)
    except OSError:
        return None
    devices = _devices(cuda)
    if devices is None:
        return None
    return {uuid: _has_context(cuda, device) for uuid, device in devices.items()}


def _devices(cuda: ctypes.CDLL) -> dict[str, ctypes.c_int] | None:
    count = ctypes.c_int()
    if cuda.cuDeviceGetCount(ctypes.byref(count)):
        return None
    # Only the second version tells a MIG slice from its card.
    get_uuid = getattr(cuda, "cuDeviceGetUuid_v2", None) or cuda.cuDeviceGetUuid
    devices = {}
    for ordinal in range(count.value):
        device, uuid = ctypes.c_int(), ctypes.create_string_buffer(16)
        if not cuda.cuDeviceGet(ctypes.byref(device), ordinal) and not get_uuid(uuid, device):
            devices[uuid.raw.hex()] = device
    return devices


def _has_context(cuda: ctypes.CDLL, device: ctypes.c_int) -> bool:
    flags, active = ctypes.c_uint(), ctypes.c_int()
    if get_state := getattr(cuda, "cuDevicePrimaryCtxGetState", None):
        get_state(device, ctypes.byref(flags), ctypes.byref(active))
    return bool(active.value)
