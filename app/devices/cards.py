"""From a device as the user typed it to a GPU of the inventory, and how taken each one is."""

from collections.abc import Sequence

from app.devices.gpu import UNUSABLE, Gpu
from app.devices.inventory import Inventory
from app.devices.mask import MASK, matching
from app.errors import RequestError

# Past this share of its memory, a card is taken to be another program's.
BUSY = 0.5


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


def emptiest_card(inventory: Inventory) -> Gpu | None:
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
