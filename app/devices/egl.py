"""Find a card among EGL's devices, whose order is neither CUDA's nor nvidia-smi's."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_ssize_t, c_uint, c_void_p
from dataclasses import dataclass
from typing import Any

from .gpu import bare

_CUDA_DEVICE, _DEVICE_UUID, _DRIVER_NAME = 0x323A, 0x335C, 0x335E
_MAX_DEVICES = 64


@dataclass(frozen=True)
class EglDevice:
    index: int
    cuda_id: int | None  # as the driver reports it under the card's own mask


def find_egl_device(uuid: str) -> EglDevice | None:
    """Loads the graphics driver, so use a throwaway process that has the worker's mask."""
    egl = ctypes.CDLL("libEGL.so.1")
    egl.eglGetProcAddress.restype = c_void_p

    def function(name: str, result: Any, *arguments: Any) -> Any:
        address = egl.eglGetProcAddress(name.encode())
        return ctypes.CFUNCTYPE(result, *arguments)(address) if address else lambda *_: None

    get_devices = function("eglQueryDevicesEXT", c_uint, c_int, c_void_p, c_void_p)
    get_bytes = function(
        "eglQueryDeviceBinaryEXT", c_uint, c_void_p, c_int, c_int, c_void_p, c_void_p
    )
    get_text = function("eglQueryDeviceStringEXT", c_char_p, c_void_p, c_int)
    get_number = function("eglQueryDeviceAttribEXT", c_uint, c_void_p, c_int, c_void_p)

    devices, count = (c_void_p * _MAX_DEVICES)(), c_int()
    get_devices(_MAX_DEVICES, devices, byref(count))
    for index, device in enumerate(devices[: count.value]):
        found, cuda_id = ctypes.create_string_buffer(16), c_ssize_t()
        get_bytes(device, _DEVICE_UUID, 16, found, byref(c_int()))
        # Mesa may list the same card again.
        driver = get_text(device, _DRIVER_NAME) or b"nvidia"
        if found.raw.hex() == bare(uuid) and b"nvidia" in driver.lower():
            reported = get_number(device, _CUDA_DEVICE, byref(cuda_id))
            return EglDevice(index, cuda_id.value if reported else None)
    return None
