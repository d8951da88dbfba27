"""Place a user's own script, or its workers, as the planner places a run's processes."""

import logging
import os
import sys
import uuid
from dataclasses import dataclass, field
from pathlib import Path

from ..config.fields import parse_device
from ..errors import RequestError
from ..process.parent import restore_variables, set_planned_variables
from . import cuda
from .allocation import Request, allocate, request_one_device, take_leases
from .gpu import Gpu, bare, matching
from .inventory import Inventory, take_inventory
from .leases import PLACED_VARIABLE, as_holder
from .planner import THREADS, WAIT_POLICY, variables_for
from .rendering import Rendering, find_rendering

log = logging.getLogger(__name__)

_current: "Placement | None" = None
_leasing: list["Placement"] = []  # of this process and of its workers
os.register_at_fork(after_in_child=_leasing.clear)


@dataclass(frozen=True)
class Placement:
    """A device, and the variables that hold a process to it."""

    spec: str  # as it was asked for
    gpu: Gpu | None
    label: str  # the GPU as `cuda:N`, before it was renumbered
    variables: dict[str, str]
    leases: list[int] = field(default_factory=list)

    def answers_to(self, spec: str) -> bool:
        """Say whether a parsed device means this one. In the process, a GPU is also `cuda:0`."""
        if self.gpu is None:
            return spec == "cpu"
        return spec in ("cuda", "cuda:0", self.label, self.spec) or bool(matching(spec, [self.gpu]))

    def release(self) -> None:
        """End its leases."""
        while self.leases:
            os.close(self.leases.pop())


def use_device(spec: object, *, share: bool = False) -> str:
    """Make this process and its children see one device alone, and lease it until the process ends.

    `spec` is what `device=` takes: "cpu", "cuda:3", a UUID, "cuda" for any GPU, or "auto" for a GPU
    if the node has one. It waits for a card that another job has leased, unless `share` is set.

    Call this before anything starts CUDA. It returns torch's name for the device, "cuda:0" or
    "cpu".
    """
    global _current
    spec = _parsed(spec)
    if _current is None or spec not in (_current.spec, _current.label):
        if _current and not _current.gpu and "torch" in sys.modules:
            # A start that found no GPU fixes the mask too, and the driver will not say so.
            raise RequestError(
                f"use_device({spec!r}) comes too late: torch has been loaded on the CPU. Call "
                "use_device once, and in a notebook restart the kernel."
            )
        placement = _leased(spec, take_inventory(), share)
        seen, wanted = cuda.current_cards(), [bare(placement.gpu.uuid)] if placement.gpu else []
        if seen is not None and list(seen) != wanted:
            placement.release()
            raise RequestError(
                f"use_device({spec!r}) comes too late: CUDA has started in this process, and its "
                "GPUs are now fixed. Even torch.cuda.is_available() starts it. Call use_device "
                "first, and in a notebook restart the kernel."
            )
        if _current is not None:
            _current.release()
            restore_variables([*_current.variables, PLACED_VARIABLE])
        _current, gpu = placement, placement.gpu
        mark = {PLACED_VARIABLE: f"{placement.label} {gpu.uuid}"} if gpu else {}
        set_planned_variables(placement.variables | mark)
    return "cuda:0" if _current.gpu else "cpu"


def current() -> Placement | None:
    """Return where `use_device` has placed this process, if it has."""
    return _current


def place_workers(spec: object, inventory: Inventory, share: bool) -> Placement:
    """Choose the device of a script's workers. With None they follow the script."""
    spec = None if spec is None else _parsed(spec)
    if _current and (spec is None or (_current.gpu and spec in ("auto", "cuda", _current.label))):
        return Placement(_current.spec, _current.gpu, _current.label, _current.variables)
    if spec is not None:
        return _leased(spec, inventory, share)
    if (gpu := _torchs_gpu(inventory)) is None:
        return Placement("", None, "", {})
    return Placement("cuda", gpu, inventory.label(gpu), _variables(gpu, inventory))


def _parsed(spec: object) -> str:
    try:
        return parse_device(spec)
    except ValueError as expected:
        raise RequestError(f"device={spec}: expected {expected}.") from None


def _leased(spec: str, inventory: Inventory, share: bool) -> Placement:
    request = request_one_device("device", spec, inventory, share)
    if own := _own_lease(request, inventory):
        gpu = own.gpu
        leases = list(map(os.dup, own.leases))
    else:
        folder = Path.cwd()
        allocation, leases = take_leases(request, inventory, folder, logging.WARNING, "share=True")
        gpu = next(iter(allocation.gpus), None)
        if gpu and gpu in allocation.shared:
            log.warning("This process shares %s.", allocation.shared[gpu])
    label = inventory.label(gpu) if gpu else "cpu"
    placement = Placement(spec, gpu, label, _variables(gpu, inventory) | as_holder(leases), leases)
    _leasing[:] = [each for each in (*_leasing, placement) if each.leases]
    return placement


def _own_lease(request: Request, inventory: Inventory) -> Placement | None:
    """Find a lease of this script's that will do, since a script must not wait for itself."""
    needs = request.needs
    takes_any = needs.any_gpu and allocate(request, inventory).waiting
    held = (each for each in _leasing if each.leases)
    return next((each for each in held if takes_any or each.gpu in needs.named), None)


def _variables(gpu: Gpu | None, inventory: Inventory) -> dict[str, str]:
    """A script's threads are its own affair."""
    rendering = find_rendering(inventory, [gpu]) if inventory.gpus else Rendering()
    environ = inventory.environ
    variables = variables_for(gpu, 1, environ, rendering.variables(gpu, environ, ""))
    return {name: value for name, value in variables.items() if name not in (*THREADS, WAIT_POLICY)}


def _torchs_gpu(inventory: Inventory) -> Gpu | None:
    """Return torch's current GPU, if torch has started CUDA."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized() or not (cards := cuda.current_cards()):
        return None
    digits = list(cards)[index := torch.cuda.current_device()]
    known = (gpu for gpu in inventory.gpus if bare(gpu.uuid) == digits)
    return next(known, None) or Gpu(f"GPU-{uuid.UUID(digits)}", index, "unknown to NVML")
