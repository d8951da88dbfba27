"""Explain a failure by what the plan and the state of the GPUs show."""

import contextlib
import os
import re

import psutil

from . import nvml
from .device_plan import Plan
from .gpu import MASK, MIB, Gpu
from .inventory import Inventory
from .leases import lease_key, read_holders

_EGL_ID = "MUJOCO_EGL_DEVICE_ID"


def diagnose(plan: Plan, inventory: Inventory, failure: str) -> str:
    """Return advice for a failure's message, or nothing if its cause is not recognised."""
    text = failure.lower()
    if plan.allocation.gpus and any(
        words in text for words in ("out of memory", "resource_exhausted")
    ):
        lines = "\n".join(map(_tenants, plan.allocation.gpus))
        return f"A GPU ran out of memory.\n{lines}\nUse a free GPU, or smaller batches or networks."
    if "must call wandb.init()" in text:
        return (
            "A W&B run exists only in the learner's process, and only with tracker=wandb; workers "
            "have none. Put an env's numbers in its info and name them in env.info_keys, or log "
            "from a callback."
        )
    if re.search(r"(?s)(robosuite|\begl\b|mujoco_egl).*assertionerror", text) and (
        clash := _egl_clash(plan)
    ):
        return clash
    exclusive = list(filter(inventory.is_exclusive, plan.allocation.gpus))
    if exclusive and any(word in text for word in ("cuda", "context", "unavailable")):
        return (
            f"{exclusive[0]} is in exclusive mode, so a second process cannot open a context on "
            "it. Keep the run in one process with vecenv=dummy, put a role on the CPU with "
            "device.envs=cpu or device.learner=cpu, or choose another GPU."
        )
    return ""


def _egl_clash(plan: Plan) -> str:
    for process in plan.processes:
        number, mask = process.variables.get(_EGL_ID), process.variables.get(MASK)
        if number and mask and number not in mask:
            return (
                f"The {process.name} has {_EGL_ID}={number} and {MASK}={mask}. Both name "
                f"{process.gpu}, but robosuite 1.4 insists that the first occur in the text of the "
                "second. In your env's module, hide it during that import:\n"
                f"    egl = os.environ.pop({_EGL_ID!r})\n"
                "    import robosuite\n"
                f"    os.environ[{_EGL_ID!r}] = egl"
            )
    return ""


def _tenants(gpu: Gpu) -> str:
    ours = {os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))}
    others = [
        _process(context)
        for context in nvml.read_contexts()
        if context.gpu == gpu and context.pid not in ours
    ]
    holders = read_holders().get(lease_key(gpu), [])
    others += [f"a lease of {holder}" for holder in holders if holder.pid != os.getpid()]
    return f"Also on {gpu}: {'; '.join(others) or 'nothing that NVML can name'}."


def _process(context: nvml.Context) -> str:
    who = f"pid {context.pid}"
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(context.pid)
        who += f" ({process.username()}, {process.name()})"
    return who if context.memory is None else f"{who} with {context.memory // MIB:,} MiB"
