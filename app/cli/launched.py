"""Under torchrun, rank 0 carries out the command, and the other ranks do as it says."""

from collections.abc import Callable
from pathlib import Path

from ..config.schema import Config
from ..devices.allocation import Allocation, lease_gpus, request_devices
from ..devices.inventory import Inventory, take_inventory
from ..process.launch import Launch
from ..ranks.orders import dismiss
from ..training.team import serve_rank_0


def run_as_rank(launch: Launch, command: Callable[[], None], run: Callable[..., int]) -> int:
    """Do this rank's part, and return the exit code. `run` calls a function and shows its error."""
    if launch.rank == 0:
        code = run(command, resumable=True)
        dismiss(launch, code)
        return code
    codes: list[int] = []
    return run(lambda: codes.append(serve_rank_0(launch, _lease)), resumable=True) or codes[0]


def _lease(config: Config, folder: Path) -> tuple[Inventory, Allocation]:
    inventory = take_inventory()
    return inventory, lease_gpus(request_devices(config, inventory), inventory, folder)
