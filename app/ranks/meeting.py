"""Where ranks find each other: one of torch's stores. It imports torch only to open that."""

import functools
import socket
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING

import psutil

from ..errors import BerthError, describe
from ..process.launch import Launch
from ..process.parent import PATIENCE

if TYPE_CHECKING:
    from torch.distributed import Store

LOOPBACK = "127.0.0.1"
# A rank is given up after standing still for this many times `PATIENCE`.
MOST_PATIENCES = 10


@dataclass(frozen=True)
class Meeting:
    """A private file for the ranks of one machine, or else a launcher's store."""

    file: str | None = None
    launch: Launch | None = None
    round: int = 0  # which tells the ranks that start now from any before them

    @property
    def is_on_one_machine(self) -> bool:
        """Whether no rank need be reached over the network."""
        return self.launch is None or self.launch.local_count == self.launch.count

    def open(self, topic: str) -> "Store":
        """Connect, for keys of one topic. Each thread needs a connection of its own."""
        import torch.distributed as dist

        store: Store
        if self.launch is None:
            assert self.file is not None
            store = dist.FileStore(self.file)
        else:
            store = _connect(self.launch, serves=False)
        attempt = self.launch.attempt if self.launch else ""
        return dist.PrefixStore(f"berth/{attempt}/{self.round}/{topic}", store)

    def __str__(self) -> str:
        return f"{self.launch.host}:{self.launch.port}" if self.launch else str(self.file)


@functools.cache
def serve(launch: Launch) -> object:
    """Keep the store in this process from now on, unless the launcher does. Rank 0 calls it."""
    return None if launch.has_store else _connect(launch, serves=True)


def _connect(launch: Launch, *, serves: bool) -> "Store":
    import torch.distributed as dist

    limit = timedelta(seconds=max(MOST_PATIENCES * PATIENCE, 60))
    try:
        return dist.TCPStore(launch.host, launch.port, None, serves, limit, wait_for_workers=False)
    except RuntimeError as error:
        raise BerthError(
            f"The ranks cannot meet at {launch.host}:{launch.port} ({describe(error)}). Check that "
            "the machines reach each other, and that the port is free."
        ) from None


def address_towards(host: str) -> str:
    """Return the address from which this machine reaches a host. Nothing is sent."""
    family, *_, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


def is_loopback(address: str) -> bool:
    """Say whether only this machine reaches an address."""
    return address.startswith("127.") or address == "::1"


def interface_with(address: str) -> str:
    """Name the network interface that has an address."""
    wanted = LOOPBACK if is_loopback(address) else address
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address.partition("%")[0] == wanted for each in addresses):
            return str(name)
    raise BerthError(f"No network interface has {wanted}. Name one in GLOO_SOCKET_IFNAME.")
