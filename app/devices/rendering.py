"""Find how envs can render: on a GPU through EGL, or else in software."""

import ctypes
from collections.abc import Collection, Mapping
from ctypes import byref, c_char_p, c_int, c_ssize_t, c_uint, c_void_p
from dataclasses import dataclass, field
from typing import Any

from ..config.schema import Config
from ..config.suites import cpu_suite, suite_of
from ..errors import RequestError
from ..process.parent import call_in_child
from . import host
from .gpu import MASK, Gpu, bare
from .inventory import Inventory

_CUDA_DEVICE, _DEVICE_UUID, _DRIVER_NAME = 0x323A, 0x335C, 0x335E
_MAX_DEVICES = 64


@dataclass(frozen=True)
class EglDevice:
    """A GPU's place among EGL's devices, whose order is neither CUDA's nor nvidia-smi's."""

    index: int
    cuda_id: int | None  # as the driver reports it under the card's own mask


@dataclass(frozen=True)
class Rendering:
    """How the GPUs of a job's envs render."""

    egl: Mapping[str, EglDevice] = field(default_factory=dict)  # by UUID
    software: str | None = None  # the MUJOCO_GL that renders without a GPU
    mujoco_counts_cuda_ids: bool = False

    def variables(self, gpu: Gpu | None, environ: Mapping[str, str], env_id: str) -> dict[str, str]:
        """Return the environment variables that make an env render on `gpu`, or on none."""
        egl = self.egl.get(gpu.uuid) if gpu else None
        settings = {}
        if not environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}:
            settings["SDL_VIDEODRIVER"] = "dummy"  # or pygame complains as it looks for a screen
        if egl is not None:
            # dm_control and older mujocos count EGL's devices; newer ones count CUDA's if they can.
            by_cuda = self.mujoco_counts_cuda_ids and "dm_control" not in env_id
            number = egl.cuda_id if by_cuda and egl.cuda_id is not None else egl.index
            settings |= {"MUJOCO_EGL_DEVICE_ID": str(number), "EGL_DEVICE_ID": str(egl.index)}
        # An empty mask does not keep EGL off the cards; only software rendering does.
        backend = "egl" if egl else self.software
        # mujoco refuses to import if the two variables disagree.
        if backend and environ.get("PYOPENGL_PLATFORM", backend) == backend:
            settings["MUJOCO_GL"] = backend
        return settings


def probe_rendering(
    config: Config, inventory: Inventory, gpus: Collection[Gpu | None]
) -> Rendering:
    """Ask the drivers how envs on `gpus` render. This starts a short process for each GPU."""
    suite = cpu_suite(config.env) and cpu_suite(config.eval_env)
    renders = config.env.kwargs.get("render_mode") == "rgb_array" and not suite
    if (not inventory.gpus and not renders) or (suite and suite.extra != "mujoco"):
        return Rendering()
    found, ours = find_rendering(inventory, gpus), suite_of(config.eval_env.id)
    stranded = len(found.egl) < len(gpus) and not found.software
    stranded &= "MUJOCO_GL" not in inventory.environ
    if stranded and config.eval.video and ours and ours.extra == "mujoco":
        raise RequestError(
            "MuJoCo has nothing to render on: EGL lists no GPU of the plan, and there is no "
            "software renderer. Install OSMesa (apt install libosmesa6), or see `berth doctor`."
        )
    return found


def find_rendering(inventory: Inventory, gpus: Collection[Gpu | None]) -> Rendering:
    """Ask the drivers how any env on `gpus` would render."""
    egl = {}
    for gpu in filter(None, gpus):
        if found := call_in_child(find_egl_device, gpu.uuid, variables={MASK: gpu.uuid}):
            egl[gpu.uuid] = found
    software = software_renderer(inventory) if len(egl) < len(gpus) else None
    return Rendering(egl, software, host.mujoco_counts_cuda_ids())


def software_renderer(inventory: Inventory) -> str | None:
    """Return the MUJOCO_GL that keeps off every GPU, if its library is installed."""
    libraries = {"osmesa": "libOSMesa.so.8"}
    if not inventory.gpus:  # or EGL would find them, whatever the mask
        libraries["egl"] = "libEGL_mesa.so.0"
    for name, library in libraries.items():
        if call_in_child(host.has_library, library, variables={MASK: ""}):
            return name
    return None


def find_egl_device(uuid: str) -> EglDevice | None:
    """Find a GPU among EGL's devices.

    This loads the graphics driver, so call it in a throwaway process that has the worker's mask.
    """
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
