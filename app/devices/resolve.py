"""Read from the node what a config's plan needs."""

from dataclasses import replace

from app.config.schema import Config
from app.config.suites import cpu_suite
from app.devices import host, process
from app.devices.egl import find_egl_device
from app.devices.inventory import Inventory
from app.devices.mask import MASK
from app.devices.planner import make_plan


def with_rendering(config: Config, inventory: Inventory) -> Inventory:
    """`inventory`, knowing how the job's cards render. Asking costs a process for each card."""
    suite = cpu_suite(config.env)
    if not inventory.gpus or (suite and suite.extra != "mujoco"):
        return inventory
    cards = {p.gpu for p in make_plan(config, inventory).processes if p.envs}
    egl = {}
    for gpu in filter(None, cards):
        if found := process.ask(find_egl_device, gpu.uuid, variables={MASK: gpu.uuid}):
            egl[gpu.uuid] = found
    # With MUJOCO_GL=osmesa and no such library, mujoco would fail to import.
    osmesa = len(egl) < len(cards) and bool(
        process.ask(host.has_library, "libOSMesa.so.8", variables={MASK: ""})
    )
    return replace(inventory, egl=egl, osmesa=osmesa)
