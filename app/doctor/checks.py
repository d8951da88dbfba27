"""What `doctor` can find out about a node without training on it."""

import importlib
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import psutil

from ..devices import cuda, host, nvml
from ..devices.gpu import GIB, MASK, bare
from ..devices.inventory import Inventory
from ..devices.leases import LeaseError, lease_folder, taking_turn
from ..devices.rendering import find_egl_device, software_renderer
from ..process.parent import call_in_child
from ..tracking.wandb import has_key


@dataclass(frozen=True)
class Finding:
    """The result of one of `doctor`'s checks."""

    subject: str
    found: str
    verdict: str = "ok"  # "warning": some uses will suffer; "problem": placement or training will
    remedy: str | None = None


def describe_gpus(inventory: Inventory) -> list[dict[str, Any]]:
    """Describe each GPU as nvidia-smi, CUDA and EGL number it."""
    unmasked = {MASK: None}
    order = call_in_child(cuda.enumerate_cards, variables=unmasked) if inventory.gpus else None
    described = []
    for gpu in inventory.gpus:
        allowed = gpu in inventory.usable
        own = {MASK: gpu.uuid}
        egl = call_in_child(find_egl_device, gpu.uuid, variables=own) if allowed else None
        described.append(
            {
                "device": inventory.label(gpu) if allowed else None,
                "nvidia_smi": gpu.index,
                "cuda": order.index(bare(gpu.uuid)) if order and bare(gpu.uuid) in order else None,
                "egl": egl.index if egl else None,
                "name": gpu.name,
                "memory": f"{gpu.used_memory / GIB:.1f} of {gpu.total_memory / GIB:.0f} GiB used",
                "mode": gpu.mode,
                "uuid": gpu.uuid,
            }
        )
    return described


def examine(inventory: Inventory, described: list[dict[str, Any]]) -> Iterator[Finding]:
    """Check the driver, torch, the mask, rendering, leases and W&B."""
    yield from _driver_and_torch(inventory)
    yield _mask(inventory)
    cores, memory = os.cpu_count(), psutil.virtual_memory().total
    limits = (
        f"{inventory.cores} of {cores} cores, {inventory.memory / GIB:.1f} of {memory / GIB:.1f}"
    )
    yield Finding("limits", f"{limits} GiB (affinity and cgroups)")
    yield from _rendering(inventory, described)
    if inventory.gpus:
        yield _leases()
    yield _wandb()


def _driver_and_torch(inventory: Inventory) -> Iterator[Finding]:
    built, driver = host.torch_cuda_version(), nvml.read_driver()
    torch = f"built for CUDA {built}" if built else "built without CUDA"
    if driver is None:
        remedy = "For a GPU, check nvidia-smi; a container needs --gpus all. The CPU needs nothing."
        yield Finding("driver", inventory.why_no_gpu(), "warning", remedy)
        yield Finding("torch", torch)
        return
    version, supported = driver
    yield Finding("driver", f"{version}, for CUDA up to {supported or '(it does not say)'}")
    if not built:
        remedy = "Install a CUDA build of torch. Until then, only envs can use a GPU."
        yield Finding("torch", torch, "problem", remedy)
    elif supported and int(built.split(".")[0]) > int(supported.split(".")[0]):
        remedy = f"Upgrade the driver, or install a torch built for CUDA {supported} or earlier."
        yield Finding("torch", f"{torch}, which this driver is too old for", "problem", remedy)
    elif dropped := _without_kernels(inventory):
        remedy = "Install a torch that is built for that card, or leave it out of the mask."
        yield Finding("torch", f"{torch}, with no kernels for {dropped}", "problem", remedy)
    else:
        yield Finding("torch", f"{torch}, which fits the driver")


def _without_kernels(inventory: Inventory) -> str:
    """The allowed cards that this torch's wheel has dropped, or does not know yet."""
    if not inventory.usable:
        return ""
    built = call_in_child(_torch_architectures, variables={MASK: inventory.usable[0].uuid})
    return ", ".join(
        f"{inventory.label(gpu)} ({gpu.name}, sm_{gpu.capability[0]}{gpu.capability[1]})"
        for gpu in inventory.usable
        if built and gpu.capability and not has_kernels(built, gpu.capability)
    )


def _torch_architectures() -> list[str]:
    """Only for throwaway processes: it starts CUDA."""
    return list(importlib.import_module("torch").cuda.get_arch_list())


def has_kernels(architectures: list[str], capability: tuple[int, int]) -> bool:
    """Say whether a torch that was built for these architectures can run on a GPU."""
    for name in architectures:
        if match := re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", name):
            kind, built, suffix = match[1], (int(match[2]), int(match[3])), match[4]
            in_reach = built[0] == capability[0] or (kind == "compute" and not suffix)
            if built == capability or (built < capability and in_reach and suffix != "a"):
                return True
    return False


def _mask(inventory: Inventory) -> Finding:
    mask = inventory.environ.get(MASK)
    if mask is None:
        return Finding("mask", f"{MASK} is unset, so cuda:N is nvidia-smi's GPU N")
    meanings = [f"cuda:{number} is GPU {gpu.index}" for number, gpu in inventory.allowed.items()]
    found = f"{MASK}='{mask}', so {', '.join(meanings) or 'no GPU is allowed'}"
    if inventory.gpus and (inventory.trouble or len(meanings) < len(mask.rstrip(",").split(","))):
        remedy = f"List existing GPUs once each, all by number or all by UUID, or unset {MASK}."
        return Finding(
            "mask",
            f"{found}{f' ({inventory.trouble})' * bool(inventory.trouble)}",
            "warning",
            remedy,
        )
    return Finding("mask", found)


def _rendering(inventory: Inventory, described: list[dict[str, Any]]) -> Iterator[Finding]:
    if blind := [card["device"] for card in described if card["device"] and card["egl"] is None]:
        remedy = (
            "Install libegl1 and NVIDIA's EGL vendor file; in a container, add graphics to "
            "NVIDIA_DRIVER_CAPABILITIES. MIG slices cannot render."
        )
        yield Finding("EGL", f"does not list {', '.join(blind)}", "warning", remedy)
    if name := software_renderer(inventory):
        yield Finding("software rendering", name)
    else:
        remedy = "To film MuJoCo without a GPU, install OSMesa: apt install libosmesa6"
        yield Finding("software rendering", "none", "warning", remedy)


def _leases() -> Finding:
    try:
        with taking_turn():
            return Finding("leases", str(lease_folder()))
    except LeaseError as error:
        return Finding("leases", str(lease_folder()), "problem", str(error))


def _wandb() -> Finding:
    """It asks no server, and never shows the key."""
    if call_in_child(has_key, variables={MASK: ""}):
        return Finding("W&B", "has an API key")
    remedy = f"For tracker=wandb to log online, run: {sys.executable} -m wandb login"
    return Finding("W&B", "has no API key", "warning", remedy)
