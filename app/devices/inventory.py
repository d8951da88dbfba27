"""Everything about the node that a plan depends on, read once and without starting CUDA."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..errors import BerthError, RequestError
from ..process.parent import call_in_child, inherited_environ
from . import cuda, host, nvml
from .egl import EglDevice
from .gpu import MASK, UNUSABLE, Gpu, apply_mask, bare, has_integers, matching
from .leases import Holder, Holders, lease_key, read_holders

# Past this share of its memory, a card is taken to be another program's.
BUSY = 0.5


class DriverLost(BerthError):
    pass


@dataclass(frozen=True)
class Grant:
    """A launcher's word on which GPU `auto` and `cuda` mean for its job. It holds the leases."""

    gpu: Gpu | None
    jobs: int = 1  # how many share the node's cores and memory


@dataclass(frozen=True)
class Inventory:
    gpus: tuple[Gpu, ...]  # the node's cards and slices, allowed or not
    allowed: Mapping[int, Gpu]  # what cuda:N means here
    cores: int
    memory: int
    torch_cuda: bool
    environ: Mapping[str, str] = field(default_factory=dict, repr=False)  # as the user set it
    affinity: tuple[int, ...] = ()
    trouble: str | None = None  # why the GPUs could not be listed
    egl: Mapping[str, EglDevice] = field(default_factory=dict)  # by UUID, for the cards in use
    holders: Holders = field(default_factory=dict)
    grant: Grant | None = None
    scheduled: bool = False  # it stands for a node that a scheduler has yet to choose
    software_gl: str | None = None  # the MUJOCO_GL that renders without a GPU
    mujoco_counts_cuda_ids: bool = False
    mps: bool = False  # NVIDIA's Multi-Process Service holds the contexts, for all its clients

    def pieces(self, gpu: Gpu) -> list[Gpu]:
        """What a process can run on there: a sliced card's slices, else the GPU itself."""
        return [piece for piece in self.gpus if piece.parent == gpu.uuid] or [gpu]

    @property
    def usable(self) -> list[Gpu]:
        pieces = (piece for gpu in self.allowed.values() for piece in self.pieces(gpu))
        return [piece for piece in dict.fromkeys(pieces) if piece.mode not in UNUSABLE]

    def is_exclusive(self, gpu: Gpu) -> bool:
        """Whether only one process at a time can compute on it."""
        return gpu.mode == "exclusive" and not self.mps

    def holders_of(self, gpu: Gpu) -> list[Holder]:
        return self.holders.get(lease_key(gpu), [])

    def label(self, gpu: Gpu) -> str:
        """What the user would type for it."""
        for number, allowed in self.allowed.items():
            if allowed.uuid == gpu.uuid:
                return f"cuda:{number}"
        return gpu.uuid


def take_inventory() -> Inventory:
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
        mujoco_counts_cuda_ids=host.mujoco_counts_cuda_ids(),
        mps=host.runs_mps(environ),
    )


def refreshed(inventory: Inventory) -> Inventory:
    """With the memory in use now, provided that every usable GPU is still there."""
    try:
        now = {gpu.uuid: gpu for gpu in nvml.read_gpus()}
    except nvml.NoDriver as error:
        raise DriverLost(f"The NVIDIA driver no longer answers ({error}).") from None
    if lost := [gpu for gpu in inventory.usable if gpu.uuid not in now]:
        raise DriverLost(f"The NVIDIA driver no longer lists {lost[0]}.")
    allowed = {number: now.get(gpu.uuid, gpu) for number, gpu in inventory.allowed.items()}
    return replace(inventory, gpus=tuple(now.values()), allowed=allowed)


def _allowed(gpus: Sequence[Gpu], environ: Mapping[str, str]) -> dict[int, Gpu]:
    cards = [gpu for gpu in gpus if gpu.parent is None]
    if MASK not in environ:
        return {card.index: card for card in cards}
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
    """The GPU that `cuda:N` or a UUID names; for a sliced card, its slices."""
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


def is_filled(gpu: Gpu, inventory: Inventory) -> bool:
    return any(now == gpu and now.filled > BUSY for now in inventory.gpus)


def is_free(gpu: Gpu, inventory: Inventory) -> bool:
    return not inventory.holders_of(gpu) and not is_filled(gpu, inventory)


def emptiest_gpu(inventory: Inventory) -> Gpu | None:
    """A free card if there is one, else one with room, else any. Of equals, the largest."""

    def load(gpu: Gpu) -> tuple[int, ...]:
        # In tenths, so that a few MiB of noise do not change the choice.
        tenths = int(gpu.filled * 10)
        return gpu.filled > BUSY, len(inventory.holders_of(gpu)), tenths, -gpu.total_memory

    return min(inventory.usable, key=load, default=None)


def who_has(gpus: Sequence[Gpu], inventory: Inventory) -> str:
    lines = []
    for gpu in gpus:
        state = "free"
        if holders := inventory.holders_of(gpu):
            state = f"held by {', '.join(map(str, holders))}"
        elif is_filled(gpu, inventory):
            state = "largely filled by another program (see nvidia-smi)"
        lines.append(f"  {gpu}: {state}")
    return "\n".join(lines)


def no_gpu(key: str, device: str, inventory: Inventory) -> RequestError:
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
            f"{key}={device} asks for a GPU, but {why_no_gpu(inventory)}. "
            f"{remedy}, or train on the CPU with device=cpu."
        )
    mask = inventory.environ.get(MASK)
    within = "" if mask is None else f" Under {MASK}={mask}, cuda:N is that list's Nth entry."
    choices = "".join(f"\n  {inventory.label(gpu)}  {gpu}" for gpu in inventory.usable)
    return RequestError(
        f"{key}={device}: this process is allowed no such GPU.{within} Choose from:{choices}"
    )


def why_no_gpu(inventory: Inventory) -> str:
    if inventory.trouble:
        return inventory.trouble
    if not inventory.gpus:
        return "the driver lists no GPU"
    if not inventory.allowed:
        return f"{MASK}='{inventory.environ.get(MASK)}' allows no GPU"
    modes = {piece.mode for gpu in inventory.allowed.values() for piece in inventory.pieces(gpu)}
    return f"every allowed GPU is {' or '.join(UNUSABLE[mode] for mode in sorted(modes))}"
