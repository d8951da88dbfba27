"""Read from the node what a config's plan needs."""

from dataclasses import replace

from ..config.schema import Config
from ..config.suites import cpu_suite, suite_of
from ..errors import RequestError
from ..process.parent import call_in_child
from . import host
from .egl import find_egl_device
from .gpu import MASK
from .inventory import Inventory
from .planner import make_plan


def with_rendering(config: Config, inventory: Inventory) -> Inventory:
    """`inventory`, knowing how the job's cards render. Asking costs a process for each card."""
    suite = cpu_suite(config.env)
    renders = bool(config.env.kwargs.get("render_mode") == "rgb_array" and not suite)
    if (not inventory.gpus and not renders) or (suite and suite.extra != "mujoco"):
        return inventory
    cards = {p.gpu for p in make_plan(config, inventory).processes if p.envs}
    egl = {}
    for gpu in filter(None, cards):
        if found := call_in_child(find_egl_device, gpu.uuid, variables={MASK: gpu.uuid}):
            egl[gpu.uuid] = found
    software = software_renderer(inventory) if len(egl) < len(cards) else None
    ours = suite_of(config.env.id)
    stranded = len(egl) < len(cards) and not software and "MUJOCO_GL" not in inventory.environ
    if stranded and config.eval.video and ours and ours.extra == "mujoco":
        raise RequestError(
            "MuJoCo has nothing to render on: EGL lists no GPU of the plan, and there is no "
            "software renderer. Install OSMesa (apt install libosmesa6), or see `berth doctor`."
        )
    return replace(inventory, egl=egl, software_gl=software)


def software_renderer(inventory: Inventory) -> str | None:
    """The MUJOCO_GL that keeps off every GPU. With no such library, mujoco would fail to import."""
    libraries = {"osmesa": "libOSMesa.so.8"}
    if not inventory.gpus:  # or EGL would find them, whatever the mask
        libraries["egl"] = "libEGL_mesa.so.0"
    for name, library in libraries.items():
        if call_in_child(host.has_library, library, variables={MASK: ""}):
            return name
    return None
