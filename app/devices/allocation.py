"""From a config to the GPUs that a job gets: first its request, then its allocation.

Neither needs an env or torch, so both come before any process starts.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..config.fields import listed_gpus, names_a_gpu
from ..config.schema import Config
from ..config.suites import cpu_suite
from ..errors import RequestError
from ..process.parent import keep_open, set_as_users
from .gpu import Gpu
from .inventory import BUSY, Inventory, named_gpus, no_gpu
from .learner_setup import SMALL, gains_from_gpu, policy_in_advance
from .leases import as_holder
from .waiters import Place, would_be_given_up

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
HOW_TO_SHARE = "device.share=true"


@dataclass(frozen=True)
class Needs:
    """What a job needs from a node."""

    named: tuple[Gpu, ...] = ()  # the GPUs that the user named
    any_gpu: bool = False  # whether it also needs one that is chosen for it
    cores: int = 1
    shares: bool = False  # whether it may take a GPU that another job has leased
    ranks: int = 1  # on this node. With `any_gpu`, one is chosen for each.

    @property
    def gpu(self) -> bool:
        """Whether it needs any GPU at all."""
        return self.any_gpu or bool(self.named)

    @property
    def to_choose(self) -> int:
        """How many GPUs are chosen for it."""
        return self.ranks * self.any_gpu

    @property
    def cards(self) -> int:
        """How many GPUs it trains on."""
        return self.to_choose or min(self.ranks, len(self.named))


@dataclass(frozen=True)
class RoleRequest:
    """The device that the learner, the envs or evaluation asks for."""

    asked: str  # as the user typed it
    why: str
    gpu: Gpu | None = None
    any_gpu: bool = False  # whether it takes the GPU that is chosen for the job


@dataclass(frozen=True)
class Request:
    """The devices that a job asks for."""

    learner: RoleRequest
    envs: RoleRequest
    eval: RoleRequest | None  # None: evaluation follows the other two
    needs: Needs
    insists: bool  # whether it waits for a GPU, rather than take the CPU, if all are filled


@dataclass(frozen=True)
class Allocation:
    """The part of a node that a job gets."""

    cores: int
    memory: int
    named: tuple[Gpu, ...] = ()
    chosen: tuple[Gpu, ...] = ()  # for each rank, what `auto` and `cuda` mean if it names no GPU
    jobs: int = 1  # how many jobs share the node's cores and memory
    in_sweep: bool = False
    waiting: bool = False  # its GPUs are not all free yet
    shared: Mapping[Gpu, str] = field(default_factory=dict)  # its GPUs that others use, and who

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        """Every GPU that the job may use."""
        return tuple(dict.fromkeys([*self.chosen, *self.named]))


def request_devices(config: Config, inventory: Inventory) -> Request:
    """Read what `device=` and its keys ask for, and refuse what this node cannot give.

    Its roles are those of this node's first rank, and its needs are those of all its ranks.
    """
    numbers = ranks_here(config, inventory)
    each = [request_of_rank(config, inventory, number) for number in numbers]
    needs = each[0].needs
    if config.device.ranks == 1:
        return each[0]
    wanted = ranks_sharing(config, inventory)
    if needs.any_gpu and wanted > len(inventory.usable) and not inventory.scheduled:
        raise RequestError(
            f"The run has {wanted} ranks here, each with a GPU of its own, and this process is "
            f"allowed {len(inventory.usable)}. Lower device.count, or set device=cpu."
        )
    _check_listed(config, inventory)
    named = dict.fromkeys(gpu for request in each for gpu in request.needs.named)
    cores = needs.cores * len(numbers)
    return replace(each[0], needs=replace(needs, named=tuple(named), cores=cores, ranks=len(each)))


def ranks_here(config: Config, inventory: Inventory) -> Sequence[int]:
    """List the ranks that this process plans: all, unless each was started by a launcher."""
    return [inventory.launch.rank] if inventory.launch else range(config.device.ranks)


def ranks_sharing(config: Config, inventory: Inventory) -> int:
    """Count the ranks that share this process's cores and GPUs. A scheduler gives each its own."""
    if launch := inventory.launch:
        return 1 if launch.scheduled else launch.local_count
    return config.device.ranks


def _check_listed(config: Config, inventory: Inventory) -> None:
    devices, launch = config.device, inventory.launch
    listed = [named_gpus("device", name, inventory)[0] for name in listed_gpus(devices.spec)]
    if listed and len(listed) not in (devices.ranks, launch and launch.local_count):
        raise RequestError(
            f"device={devices.spec} has {len(listed)} GPUs, for {devices.ranks} ranks. List one "
            "for each, or take any with device=cuda."
        )
    if len(set(listed)) < len(listed) and not devices.share:
        raise RequestError(
            f"device={devices.spec} names a GPU twice. To put two ranks on one card, add "
            f"{HOW_TO_SHARE}."
        )


def request_of_rank(config: Config, inventory: Inventory, number: int) -> Request:
    """Read what one rank asks for. Only rank 0 evaluates."""
    devices = config.device
    if listed := listed_gpus(devices.spec):
        devices = replace(devices, spec=listed[number % len(listed)])
    if number:
        devices = replace(devices, eval=None)
    typed = {"device": devices.spec, "device.learner": devices.learner}
    typed |= {"device.envs": devices.envs, "device.eval": devices.eval}
    named = {k: named_gpus(k, v, inventory)[0] for k, v in typed.items() if v and names_a_gpu(v)}
    # `cuda` and `auto` mean one GPU for the whole job: the one that it names, if it names one.
    own = named.get("device") or named.get("device.learner") or named.get("device.envs")

    def request(key: str, auto: tuple[bool, str], torch_remedy: str = "") -> RoleRequest:
        source, asked = key if typed[key] else "device", typed[key] or devices.spec
        wants, why = auto if asked == "auto" else (asked == "cuda", "")
        if wants and not inventory.usable:
            raise no_gpu(source, asked, inventory)
        gpu = own if wants else named.get(source)
        if (gpu or wants) and torch_remedy and not inventory.torch_cuda:
            who = "learner" if key == "device.learner" else "evaluated policy"
            raise RequestError(
                f"{source}={asked} puts the {who} on {gpu or 'a GPU'}, but this torch was built "
                f"without CUDA. Install a CUDA build of torch, or {torch_remedy}."
            )
        why = f"auto: {why}" if asked == "auto" else f"{source}={asked}"
        return RoleRequest(asked, why, gpu, wants and not own)

    remedy = "set device.learner=cpu to leave the GPU to the envs"
    learner = request("device.learner", _auto_learner(config, inventory), remedy)
    envs, evaluation = request("device.envs", _auto_envs(config, inventory)), None
    if config.eval.every and devices.eval not in (None, "auto"):
        remedy = "leave device.eval unset, or set device.eval=cpu"
        evaluation = request("device.eval", (False, ""), remedy)
    roles = [role for role in (learner, envs, evaluation) if role]
    needs = Needs(
        named=tuple(dict.fromkeys(role.gpu for role in roles if role.gpu)),
        any_gpu=any(role.any_gpu for role in roles),
        cores=max(devices.threads or 1, (config.vecenv.workers or 1) // devices.ranks),
        shares=devices.share,
    )
    insists = any(role.any_gpu and role.asked == "cuda" for role in roles)
    return Request(learner, envs, evaluation, needs, insists)


def request_one_device(key: str, spec: str, inventory: Inventory, share: bool) -> Request:
    """Read a request for one device that everything shares, as a script makes it."""
    if spec == "cuda" and not inventory.usable:
        raise no_gpu(key, spec, inventory)
    named = tuple(named_gpus(key, spec, inventory)[:1]) if names_a_gpu(spec) else ()
    any_gpu = spec in ("auto", "cuda") and bool(inventory.usable)
    role = RoleRequest(spec, f"{key}={spec}", next(iter(named), None), any_gpu)
    return Request(role, role, None, Needs(named, any_gpu, shares=share), insists=spec == "cuda")


def choose_gpus(candidates: Iterable[Gpu], inventory: Inventory, count: int) -> tuple[Gpu, ...]:
    """Pick the least used GPUs, and of equals the largest. With too few, it picks none."""

    def load(gpu: Gpu) -> tuple[int, ...]:
        filled = inventory.filled(gpu)
        # In tenths, so that a few MiB of noise do not change the choice.
        return filled > BUSY, len(inventory.holders_of(gpu)), int(filled * 10), -gpu.total_memory

    chosen = tuple(sorted(candidates, key=load)[:count])
    return chosen if len(chosen) == count else ()


def allocate(request: Request, inventory: Inventory, promised: Collection[Gpu] = ()) -> Allocation:
    """Choose a single run's GPUs as the node now stands, without leasing them.

    `promised` are those that go to someone ahead in the queue. Even a run that would share a GPU
    waits for one that is about to be free.
    """
    needs = request.needs
    leased = [gpu for gpu in inventory.usable if inventory.holders_of(gpu)]
    free = [gpu for gpu in inventory.usable if inventory.is_free(gpu)]
    withheld = would_be_given_up(inventory) | set(promised).difference(leased)
    if not needs.shares:
        withheld.update(leased)
    waiting = not withheld.isdisjoint(needs.named)
    chosen: tuple[Gpu, ...] = ()
    if count := needs.to_choose:
        chosen = choose_gpus([gpu for gpu in free if gpu not in withheld], inventory, count)
        if not chosen and not withheld:
            chosen = choose_gpus([*free, *leased], inventory, count)
        if not chosen and (withheld or request.insists or count > 1):
            waiting = True
            chosen = choose_gpus(inventory.usable, inventory, count)
    found = Allocation(inventory.cores, inventory.memory, needs.named, chosen)
    taken = [gpu for gpu in found.gpus if not waiting and not inventory.is_free(gpu)]
    shared = {gpu: inventory.who_has([gpu]).strip() for gpu in taken}
    return replace(found, waiting=waiting, shared=shared)


def lease_gpus(
    request: Request, inventory: Inventory, folder: Path, on_wait: Callable[[], None] | None = None
) -> Allocation:
    """Lease a single run's GPUs until this process and its children end."""
    allocation, leases = take_leases(request, inventory, folder, on_wait=on_wait)
    keep_open(leases)
    set_as_users(as_holder(leases))
    return allocation


def take_leases(
    request: Request,
    inventory: Inventory,
    folder: Path,
    level: int = logging.INFO,
    how_to_share: str = HOW_TO_SHARE,
    on_wait: Callable[[], None] | None = None,
) -> tuple[Allocation, list[int]]:
    """Lease GPUs, waiting in the node's queue if need be. Each lease lasts until it is closed.

    If it must wait, it says so at the log `level`, and calls `on_wait` once it has its place.
    """
    needs = request.needs
    said = None
    allocation = allocate(request, inventory)
    if not allocation.gpus:
        return allocation, []
    pool = inventory.usable if needs.any_gpu else ()
    with contextlib.closing(Place(needs.named, pool, count=needs.ranks)) as place:
        while True:
            with place.turn(inventory) as (inventory, promised):
                allocation = allocate(request, inventory, promised)
                if not allocation.gpus:
                    return allocation, []
                if not allocation.waiting:
                    if (leases := place.take(allocation.gpus, inventory, folder)) is not None:
                        return allocation, leases
                    continue
                place.wait(folder, named=_wanted_alone(needs, inventory))
            notice = waiting_notice([needs], inventory, inventory.usable, how_to_share)
            if notice != said:
                said = notice
                log.log(level, "%s", notice)
            if on_wait:
                on_wait()
                on_wait = None
            time.sleep(_POLL_SECONDS)
            inventory = inventory.refreshed()


def waiting_notice(
    needs: Sequence[Needs],
    inventory: Inventory,
    pool: Sequence[Gpu],
    how_to_share: str = HOW_TO_SHARE,
) -> str:
    """Say who has the GPUs of `pool` that jobs wait for, and how not to wait."""
    wanted = [gpu for gpu in pool if any(need.any_gpu or gpu in need.named for need in needs)]
    count = min(need.cards for need in needs)
    what = f"{count} free GPUs at once" if count > 1 else "a free GPU"
    notice = f"Waiting for {what}:\n{inventory.who_has(wanted)}"
    if any(map(inventory.holders_of, wanted)) and not all(need.shares for need in needs):
        notice += f"\nTo run on a card beside its holder, add {how_to_share}."
    return notice


def _wanted_alone(needs: Needs, inventory: Inventory) -> list[Gpu]:
    """A run that shares the GPUs that it names waits only for holders that give way."""
    if not needs.shares:
        return list(needs.named)
    ceded = would_be_given_up(inventory)
    return [gpu for gpu in needs.named if gpu in ceded or not inventory.holders_of(gpu)]


def _auto_learner(config: Config, inventory: Inventory) -> tuple[bool, str]:
    if not inventory.usable:
        return False, inventory.why_no_gpu()
    if gains_from_gpu(config, policy_in_advance(config)) is False:
        return False, SMALL
    if not inventory.torch_cuda:
        return False, "this torch was built without CUDA"
    return True, "these networks train faster on a GPU"


def _auto_envs(config: Config, inventory: Inventory) -> tuple[bool, str]:
    if (suite := cpu_suite(config.env)) and cpu_suite(config.eval_env):
        return False, f"{suite.name} envs run on the CPU"
    if not inventory.usable:
        return False, inventory.why_no_gpu()
    return True, "this env might use a GPU"
