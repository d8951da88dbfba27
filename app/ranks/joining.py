"""Join a run's ranks into torch's process group, choose their collectives, and leave again."""

import contextlib
import ctypes
import os
import platform
from collections.abc import Callable, Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

from ..devices.device_plan import Choice, Plan
from ..errors import RequestError, Stopped, describe, last_line
from ..process.child import ChildError
from ..process.parent import PATIENCE, Child, ChildLost, inherited_environ, set_planned_variables
from .group import Ranks
from .meeting import (
    LOOPBACK,
    MOST_PATIENCES,
    Meeting,
    address_towards,
    interface_with,
    is_loopback,
)
from .peers import Ending, Peers
from .watch import Watch

_NEVER = timedelta(days=365)  # the `Watch` says when a rank has taken too long, and which
_TRIAL_SECONDS = min(30.0, max(PATIENCE, 10))
_GLOO, _NCCL = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"


@contextlib.contextmanager
def joined(
    meeting: Meeting, plan: Plan, peers: Peers, on_stuck: Callable[[BaseException], None]
) -> Iterator[Ranks]:
    """Yield once every rank has come. Whatever ends the block in one rank ends it in all."""
    rank, count = plan.rank.number, plan.rank.count
    host = f" on {platform.node()}" if meeting.launch else ""
    who = f"Rank {rank} (pid {os.getpid()}{host}, {plan.learner.gpu_label or 'cpu'})"
    watch = Watch(meeting, rank, count, who, peers, on_stuck)
    ending = None if rank else Ending()
    ranks = None
    try:
        store = meeting.open("group")
        _choose_interface(meeting, store, watch, rank, count)
        try:
            dist.init_process_group(
                "gloo", store=store, rank=rank, world_size=count, timeout=_NEVER
            )
        except RuntimeError as error:
            watch.raise_cause_of(error)
        ranks = Ranks(watch)
        with contextlib.suppress(*([Stopped] if rank else [])):
            yield ranks
        if rank:  # or it would hang up while rank 0 still reads what it has sent
            watch.wait_until(lambda: watch.ending is not None, "rank 0 to end")
    except BaseException as error:
        ending = Ending.of(who, error)
        if not watch.ending and ending.message and not ending.is_refusal and rank == 0:
            vars(error).setdefault("__notes__", []).append(f"That was in {who}.")
        raise
    finally:
        watch.close(ending)
        if ranks and ranks.pending:  # ending the group would wait for it
            ctypes.pythonapi.Py_IncRef(ctypes.py_object((ranks, dist.group.WORLD)))
        elif ranks and not (ranks.nccl and (watch.ending or ending or Ending()).message):
            dist.destroy_process_group()


def _choose_interface(
    meeting: Meeting, store: dist.Store, watch: Watch, rank: int, count: int
) -> None:
    """Wait for the others, and listen only where they are. On one machine that is the loopback."""
    launch = meeting.launch
    own = address_towards(launch.host) if launch and not meeting.is_on_one_machine else LOOPBACK
    keys = [f"address {number}" for number in range(count)]
    store.set(keys[rank], own)
    watch.wait_until(lambda: store.check(keys), "the ranks to start")
    outside = [each for key in keys if not is_loopback(each := store.get(key).decode())]
    if outside and is_loopback(own):  # a machine may know its own name by such an address
        own = address_towards(outside[0])
    if meeting.is_on_one_machine:
        set_planned_variables(dict.fromkeys((_GLOO, _NCCL), interface_with(own)))
    elif _GLOO not in inherited_environ():
        set_planned_variables({_GLOO: interface_with(own)})


def choose_collectives(
    ranks: Ranks, meeting: Meeting, plan: Plan, asked: str, on_gpu: bool
) -> Choice:
    """Have the ranks exchange gradients by NCCL if that is wanted and works, and else by gloo."""
    if asked == "gloo":
        return Choice("gloo", "as asked")
    gpu = plan.learner.gpu
    cards = ranks.share(gpu.uuid if gpu and on_gpu else None)
    reason = None
    if None in cards:
        reason = "the learners are on the CPU"
    elif len(set(cards)) < len(cards):
        reason = "NCCL takes no two ranks on one card"
    elif not all(ranks.share(dist.is_nccl_available())):
        reason = "this torch has no NCCL"
    elif problem := next(filter(None, ranks.share(_try_nccl(meeting, plan, ranks))), None):
        reason = f"NCCL failed its test ({problem}); on some cards it needs NCCL_P2P_DISABLE=1"
    if reason and asked == "nccl":
        raise RequestError(f"device.collectives=nccl cannot be used: {reason}. Leave it at auto.")
    if reason:
        return Choice("gloo", f"auto: {reason}")
    limit = timedelta(seconds=2 * MOST_PATIENCES * PATIENCE)
    ranks.nccl = dist.new_group(backend="nccl", timeout=limit)
    return Choice("nccl", "as asked" if asked == "nccl" else "auto: it passed its test")


def _try_nccl(meeting: Meeting, plan: Plan, ranks: Ranks) -> str | None:
    """Say what is wrong with it. A throwaway process tries, since a hang cannot be undone."""
    variables = {**plan.learner.variables, _NCCL: os.environ.get(_NCCL)}
    trial = Child("test of NCCL", variables, _add_up_by_nccl, meeting, ranks.number, ranks.count)
    try:
        for _ in range(int(_TRIAL_SECONDS * 10)):
            ranks.check()
            if trial.channel.ready(0.1):
                trial.result()
                return None
        return f"it did not answer in {_TRIAL_SECONDS:g} s"
    except (ChildError, ChildLost) as error:
        return last_line(describe(error))
    finally:
        trial.kill()


def _add_up_by_nccl(meeting: Meeting, rank: int, count: int) -> None:
    dist.init_process_group("nccl", store=meeting.open("trial"), rank=rank, world_size=count)
    numbers = torch.full((2**20,), rank + 1.0, device="cuda:0")
    dist.all_reduce(numbers)
    if not bool((numbers == count * (count + 1) / 2).all()):
        raise RuntimeError("its sum was wrong")
