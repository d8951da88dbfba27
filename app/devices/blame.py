"""What the state of the GPUs adds to a failure's own message."""

import contextlib
import os

import psutil

from app.devices import nvml
from app.devices.gpu import MIB, Gpu
from app.devices.inventory import Inventory
from app.devices.leases import lease_key, read_holders
from app.devices.plan import Plan


def explain(plan: Plan, inventory: Inventory, failure: str) -> str:
    text = failure.lower()
    if plan.gpus and any(words in text for words in ("out of memory", "resource_exhausted")):
        lines = "\n".join(map(_tenants, plan.gpus))
        return f"A GPU ran out of memory.\n{lines}\nUse a free GPU, or smaller batches or networks."
    exclusive = list(filter(inventory.is_exclusive, plan.gpus))
    if exclusive and any(word in text for word in ("cuda", "context", "unavailable")):
        return (
            f"{exclusive[0]} is in exclusive mode, so a second process cannot open a context on "
            "it. Keep the run in one process with vecenv=dummy, put a role on the CPU with "
            "device.envs=cpu or device.learner=cpu, or choose another GPU."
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
