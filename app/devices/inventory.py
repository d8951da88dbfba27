"""What a node has and who is using it, read without starting CUDA."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..errors import BerthError, RequestError
from ..process.launch import Launch, current_launch
from ..process.parent import call_in_child, inherited_environ
from . import cuda, host, nvml
from .gpu import MASK, UNUSABLE, Gpu, apply_mask, bare, has_integers, matching
from .leases import PLACED_VARIABLE, Holder, Holders, lease_key, read_holders

# Past this share of its memory, a card is taken to be another program's.
BUSY = 0.5


class DriverLost(BerthError):
    """The NVIDIA driver, or one of its GPUs, has gone since the inventory was taken."""


@dataclass(frozen=True)
class Inventory:
    """Everything about a node that a plan depends on."""

    gpus: tuple[Gpu, ...]  # the node's cards and slices, allowed or not
    allowed: Mapping[int, Gpu]  # what cuda:N means here
    cores: int
    memory: int
    torch_cuda: bool
    environ: Mapping[str, str] = field(default_factory=dict, repr=False)  # as the user set it
    affinity: tuple[int, ...] = ()
    trouble: str | None = None  # why the GPUs could not be listed
    holders: Holders = field(default_factory=dict)
    scheduled: bool = False  # a stand-in for a node that a scheduler has yet to choose
    mps: bool = False  # NVIDIA's Multi-Process Service holds the contexts, for all its clients
    launch: Launch | None = None  # if this process was started as one rank, and plans only that

    def pieces(self, gpu: Gpu) -> list[Gpu]:
        """Return a MIG card's slices, or else the GPU itself."""
        return [piece for piece in self.gpus if piece.parent == gpu.uuid] or [gpu]

    @property
    def usable(self) -> list[Gpu]:
        """The GPUs and slices that this process is allowed, and can run on."""
        pieces = (piece for gpu in self.allowed.values() for piece in self.pieces(gpu))
        return [piece for piece in dict.fromkeys(pieces) if piece.mode not in UNUSABLE]

    def is_exclusive(self, gpu: Gpu) -> bool:
        """Say whether only one process at a time can compute on a GPU."""
        return gpu.mode == "exclusive" and not self.mps

    def filled(self, gpu: Gpu) -> float:
        """Return the share of a GPU's memory that was in use when this inventory was taken."""
        return next((now.filled for now in self.gpus if now == gpu), 0.0)

    def holders_of(self, gpu: Gpu) -> list[Holder]:
        """List the runs that hold a lease on a GPU."""
        return self.holders.get(lease_key(gpu), [])

    def label(self, gpu: Gpu) -> str:
        """Return what the user would type for a GPU, such as `cuda:3`."""
        for number, allowed in self.allowed.items():
            if allowed.uuid == gpu.uuid:
                return f"cuda:{number}"
        return gpu.uuid

    def is_filled(self, gpu: Gpu) -> bool:
        """Say whether so much of a GPU's memory is in use that it counts as taken."""
        return self.filled(gpu) > BUSY

    def is_free(self, gpu: Gpu) -> bool:
        """Say whether a GPU has no lease on it and is not filled."""
        return not self.holders_of(gpu) and not self.is_filled(gpu)

    def who_has(self, gpus: Sequence[Gpu]) -> str:
        """Describe who is using each GPU, one to a line."""
        lines = []
        for gpu in gpus:
            state = "free"
            if holders := self.holders_of(gpu):
                state = f"held by {', '.join(map(str, holders))}"
            elif self.is_filled(gpu):
                state = "largely filled by another program (see nvidia-smi)"
            lines.append(f"  {gpu}: {state}")
        return "\n".join(lines)

    def why_no_gpu(self) -> str:
        """Explain why no GPU is usable."""
        if self.trouble:
            return self.trouble
        if not self.gpus:
            return "the driver lists no GPU"
        if not self.allowed:
            return f"{MASK}='{self.environ.get(MASK)}' allows no GPU"
        modes = {piece.mode for gpu in self.allowed.values() for piece in self.pieces(gpu)}
        return f"every allowed GPU is {' or '.join(UNUSABLE[mode] for mode in sorted(modes))}"

    def refreshed(self) -> "Inventory":
        """Read the GPUs' memory use again. Raises `DriverLost` if a usable GPU has gone."""
        try:
            now = {gpu.uuid: gpu for gpu in nvml.read_gpus()}
        except nvml.NoDriver as error:
            raise DriverLost(f"The NVIDIA driver no longer answers ({error}).") from None
        if lost := [gpu for gpu in self.usable if gpu.uuid not in now]:
            raise DriverLost(f"The NVIDIA driver no longer lists {lost[0]}.")
        allowed = {number: now.get(gpu.uuid, gpu) for number, gpu in self.allowed.items()}
        return replace(self, gpus=tuple(now.values()), allowed=allowed)


def take_inventory() -> Inventory:
    """Read this node's GPUs, leases, cores and memory."""
    environ = inherited_environ()
    gpus: tuple[Gpu, ...] = ()
    allowed: dict[int, Gpu] = {}
    trouble = None
    try:
        gpus = nvml.read_gpus()
        allowed = _allowed(gpus, environ)
    except nvml.NoDriver as error:
        trouble = f"no NVIDIA driver answers ({error})"
    return Inventory(
        gpus=gpus,
        allowed=allowed,
        cores=host.usable_cores(),
        memory=host.usable_memory(),
        torch_cuda=bool(host.torch_cuda_version()),
        environ=environ,
        affinity=host.affinity(),
        trouble=trouble,
        holders=read_holders() if gpus else {},
        mps=host.runs_mps(environ),
        launch=current_launch(),
    )


def _allowed(gpus: Sequence[Gpu], environ: Mapping[str, str]) -> dict[int, Gpu]:
    cards = [gpu for gpu in gpus if gpu.parent is None]
    if MASK not in environ:
        return {card.index: card for card in cards}
    name, _, uuid = environ.get(PLACED_VARIABLE, "").partition(" ")
    if environ[MASK] == uuid and (number := name.removeprefix("cuda:")).isdecimal():
        # In the child of a script that has placed itself, the GPU keeps its name too.
        return {n: gpu for gpu in apply_mask(uuid, gpus, cards) for n in (int(number), 0)}
    by_bus = environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or "SLURM_JOB_ID" in environ
    alike = len({card.name for card in cards}) <= 1
    if has_integers(environ[MASK]) and not by_bus and not alike:
        cards = _in_cuda_order(gpus)
    return dict(enumerate(apply_mask(environ[MASK], gpus, cards)))


def _in_cuda_order(gpus: Sequence[Gpu]) -> list[Gpu]:
    """CUDA counts the fastest cards first, and only it knows which those are."""
    by_uuid = {bare(gpu.uuid): gpu for gpu in gpus}
    order = call_in_child(cuda.enumerate_cards, variables={MASK: None})
    if not order or not set(order) <= set(by_uuid):
        raise nvml.NoDriver(
            f"libcuda would not say what the numbers in {MASK} mean; write it with UUIDs, "
            "or set CUDA_DEVICE_ORDER=PCI_BUS_ID"
        )
    return [by_uuid[uuid] for uuid in order]


def named_gpus(key: str, device: str, inventory: Inventory) -> list[Gpu]:
    """Find the GPU that `cuda:N` or a UUID names; for a MIG card, its slices."""
    if device.startswith("cuda:"):
        number = int(device.removeprefix("cuda:"))
        found = [inventory.allowed[number]] if number in inventory.allowed else []
    else:
        allowed = list(dict.fromkeys([*inventory.allowed.values(), *inventory.usable]))
        found = matching(device, allowed) or matching(device[:4] + device[4:].lower(), allowed)
    if len(found) > 1:
        raise RequestError(f"{key}={device} fits {len(found)} GPUs. Give more of the UUID.")
    if not found:
        raise no_gpu(key, device, inventory)
    gpu = found[0]
    if gpu.mode in UNUSABLE:
        raise RequestError(
            f"{key}={device}: {gpu} is {UNUSABLE[gpu.mode]}, so nothing can run on it. "
            "Choose another GPU."
        )
    return inventory.pieces(gpu)


def no_gpu(key: str, device: str, inventory: Inventory) -> RequestError:
    """Make the error for a GPU that cannot be had, with the remedy that fits this node."""
    if inventory.scheduled:
        remedy = "The scheduler chooses each job's GPU, so ask for it as device=cuda."
        if not inventory.usable:
            remedy = "The launcher has no GPU to reserve. Give it one, or set device=cpu."
        return RequestError(f"{key}={device}: {remedy}")
    if not inventory.usable:
        remedy = "Check nvidia-smi (a container needs --gpus all)"
        if inventory.gpus and not inventory.trouble and not inventory.allowed:
            remedy = f"Correct or unset {MASK} (under a scheduler, ask it for a GPU)"
        return RequestError(
            f"{key}={device} asks for a GPU, but {inventory.why_no_gpu()}. "
            f"{remedy}, or train on the CPU with device=cpu."
        )
    mask = inventory.environ.get(MASK)
    within = "" if mask is None else f" Under {MASK}={mask}, cuda:N is that list's Nth entry."
    choices = "".join(f"\n  {inventory.label(gpu)}  {gpu}" for gpu in inventory.usable)
    return RequestError(
        f"{key}={device}: this process is allowed no such GPU.{within} Choose from:{choices}"
    )
