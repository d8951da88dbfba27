"""The environment variables that hold a process to its device."""

from .gpu import MASK, Gpu
from .inventory import Inventory

THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def variables_for(
    gpu: Gpu | None, threads: int, inventory: Inventory, env_id: str | None = None
) -> dict[str, str]:
    """The mask, and defaults for the rest: a value that the user has set is kept.

    `env_id` is the env that the process holds, if it holds one.
    """
    defaults = dict.fromkeys(THREADS, str(users_threads(inventory) or threads))
    if gpu is None:
        defaults["JAX_PLATFORMS"] = "cpu"
    else:
        defaults["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or JAX takes 75% of the card
    if env_id is not None:
        defaults |= _rendering(gpu, inventory, env_id)
    kept = {name: inventory.environ.get(name, value) for name, value in defaults.items()}
    return {MASK: gpu.uuid if gpu else "", **kept}


def users_threads(inventory: Inventory) -> int | None:
    value = inventory.environ.get(THREADS[0], "")
    return int(value) or None if value.isdecimal() else None


def _rendering(gpu: Gpu | None, inventory: Inventory, env_id: str) -> dict[str, str]:
    egl = inventory.egl.get(gpu.uuid) if gpu else None
    settings = {}
    if not inventory.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}:
        settings["SDL_VIDEODRIVER"] = "dummy"  # or pygame complains as it looks for a screen
    if egl is not None:
        # dm_control and older mujocos count EGL's devices; newer ones count CUDA's when they can.
        by_cuda = inventory.mujoco_counts_cuda_ids and "dm_control" not in env_id
        number = egl.cuda_id if by_cuda and egl.cuda_id is not None else egl.index
        settings |= {"MUJOCO_EGL_DEVICE_ID": str(number), "EGL_DEVICE_ID": str(egl.index)}
    # An empty mask does not keep EGL off the cards; only software rendering does.
    backend = "egl" if egl else inventory.software_gl
    # mujoco refuses to import if the two variables disagree.
    if backend and inventory.environ.get("PYOPENGL_PLATFORM", backend) == backend:
        settings["MUJOCO_GL"] = backend
    return settings
