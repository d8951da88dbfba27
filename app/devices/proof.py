"""Hold what each process sees, and what NVML lists, against the plan."""

import contextlib
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from app.devices import nvml
from app.devices.gpu import Gpu, bare
from app.devices.mask import MASK
from app.devices.nvml import Context
from app.devices.observe import Sighting
from app.devices.plan import Plan, ProcessPlan

_HOST_PID_NAMESPACE = "pid:[4026531836]"  # a constant of the Linux kernel


@dataclass
class Verdict:
    observed: dict[str, dict[str, Any]] = field(default_factory=dict)  # by process name
    violations: list[str] = field(default_factory=list)  # confirmed: these stop the run
    doubts: list[str] = field(default_factory=list)


def verify(plan: Plan, sightings: Mapping[str, Sighting], gpus: Sequence[Gpu]) -> Verdict:
    contexts = nvml.read_contexts() if gpus else []
    ours = {sighting.pid for sighting in sightings.values()}
    trusted = pids_are_the_hosts()
    verdict = Verdict()
    for process in plan.processes:
        if sighting := sightings.get(process.name):
            family = _family(sighting.pid, ours) if contexts else set()
            listed = [context for context in contexts if context.pid in family]
            judge(process, sighting, listed, trusted, gpus, verdict)
    return verdict


def judge(
    process: ProcessPlan,
    sighting: Sighting,
    listed: Sequence[Context],
    trusted: bool,
    gpus: Sequence[Gpu],
    verdict: Verdict,
) -> None:
    """Add one process to `verdict`. `listed` is what NVML has under its PID and its children's."""
    own_word = sighting.cuda or {}
    sees = [gpu for gpu in gpus if bare(gpu.uuid) in own_word]
    graphics = {context.gpu.uuid for context in listed if context.graphics}
    compute = {context.gpu.uuid for context in listed if not context.graphics}
    confirmed = {gpu.uuid for gpu in sees if own_word[bare(gpu.uuid)] or gpu.uuid in compute}
    if trusted:
        confirmed |= compute - graphics  # drivers list some renderers as both

    who = f"The {process.name} (pid {sighting.pid})"
    planned = str(process.gpu or "no GPU")
    for gpu in gpus:
        if process.gpu and gpu.uuid in (process.gpu.uuid, process.gpu.parent):
            continue
        if gpu.uuid in confirmed:
            verdict.violations.append(
                f"{who} opened a CUDA context on {gpu}, but its plan gives it {planned}. Look for "
                f'code that sets {MASK}; an env should use plain "cuda".'
            )
        elif gpu.uuid in graphics:
            verdict.doubts.append(
                f"{who} seems to render on {gpu}, but its plan gives it {planned}. Check "
                "MUJOCO_EGL_DEVICE_ID, or render in software with MUJOCO_GL=osmesa."
            )
        elif gpu.uuid in compute:
            verdict.doubts.append(
                f"{who} may have a context on {gpu}: NVML lists its PID there, but inside a "
                "container that may be another process. Docker's --pid=host would settle it."
            )
        elif gpu in sees:
            verdict.doubts.append(f"{who} can see {gpu}, but its plan gives it {planned}.")
    if sighting.mask != process.variables[MASK]:
        verdict.doubts.append(
            f"{who} changed its {MASK} from {process.variables[MASK]!r} to {sighting.mask!r}."
        )
    verdict.observed[process.name] = {
        "pid": sighting.pid,
        "mask": sighting.mask,
        "cuda_started": sighting.cuda is not None,
        "cuda_sees": [gpu.uuid for gpu in sees],
        "contexts": sorted(confirmed),
        "graphics": sorted(graphics),
        "nvml_pids_trusted": trusted,
        "torch_imported": sighting.torch_imported,
        "threads": sighting.threads,
    }


def pids_are_the_hosts() -> bool:
    """Whether NVML's PIDs are this process's kind. In a container or WSL2 they may not be."""
    try:
        wsl = "microsoft" in Path("/proc/version").read_text().lower()
        return os.readlink("/proc/self/ns/pid") == _HOST_PID_NAMESPACE and not wsl
    except OSError:
        return False


def _family(pid: int, planned: Collection[int]) -> set[int]:
    """`pid` and its descendants, without the branches that have a plan of their own."""
    family = {pid}
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(pid).children():
            if child.pid not in planned:
                family |= _family(child.pid, planned)
    return family
