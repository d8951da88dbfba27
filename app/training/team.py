"""Start the ranks other than 0, and be one. Each trains as rank 0 does, and writes nothing."""

import contextlib
import functools
import logging
import os
import pickle
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..config.schema import Config, Values
from ..devices.allocation import Allocation
from ..devices.device_plan import Plan
from ..devices.inventory import Inventory
from ..devices.leases import HELD_VARIABLE
from ..devices.planner import make_plan
from ..devices.rendering import probe_rendering
from ..envs.rank_files import RankFiles
from ..errors import BerthError, RequestError, Stopped, describe
from ..process.launch import Launch, changed_since_start
from ..process.parent import CLOSE_SECONDS, inherited_environ, set_as_users
from ..process.pickling import dumps
from ..process.signals import GracePeriod, StopRequest, handling
from ..ranks import orders
from ..ranks.meeting import Meeting
from ..ranks.peers import Ending, Peers
from ..ranks.watch import TOPIC, announce, announced
from ..snapshots.choice import CodeInUse
from ..stored.folder import RunRecord, UnwrittenFolder
from .context import Team
from .stages import Start
from .stretch import Stretch, diagnosing

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Order:
    """All that a rank needs, beside its plan, to train one stretch of a run."""

    folder: Path
    record: RunRecord
    code: CodeInUse
    start: Start
    pause_at: int | None
    stored: Values


@dataclass(frozen=True)
class _Parcel:
    """An order for another machine, with what a child of rank 0 would have inherited."""

    arguments: list[str]
    working_dir: str
    path: list[str]
    variables: dict[str, str]
    order: bytes  # which can be read only once the others are in force


@contextlib.contextmanager
def started_team(stretch: Stretch, starts: Sequence[Start], pause_at: int | None) -> Iterator[Team]:
    """Have the other ranks train from these starts. They have ended after the block."""
    folder, plan, launch = stretch.folder, stretch.plan, stretch.inventory.launch
    each = [
        Order(folder.path, folder.record, stretch.code, start, pause_at, stretch.stored)
        for start in starts
    ]
    peers = Peers()

    def on_stuck(error: BaseException) -> None:
        log.error("%s", describe(error))
        folder.abandon(describe(error))

    with contextlib.ExitStack() as stack:
        if launch:
            variables = changed_since_start(inherited_environ())
            variables.pop(HELD_VARIABLE, None)
            here = sys.argv[1:], os.getcwd(), sys.path, variables
            parcels = [_Parcel(*here, dumps(order)) for order in each]
            meeting = stack.enter_context(orders.given(launch, folder.path, parcels))
        else:
            private = stack.enter_context(tempfile.TemporaryDirectory(prefix="berth-ranks-"))
            meeting = Meeting(os.path.join(private, "store"))
        seconds = None
        try:
            for other in plan.others:
                order = each[other.rank.number - 1]
                _start(peers, meeting, order, stretch.inventory, other)
            with contextlib.closing(Team(meeting, peers, on_stuck)) as team:
                try:
                    yield team
                except Stopped:
                    seconds = _seconds_to_close(plan)
                    raise
                seconds = _seconds_to_close(plan)
        finally:
            peers.close(seconds)


def _seconds_to_close(plan: Plan) -> float:
    return CLOSE_SECONDS * max((len(each.envs) for each in plan.workers), default=1) + 10


def _start(peers: Peers, meeting: Meeting, order: Order, inventory: Inventory, plan: Plan) -> None:
    variables = {**plan.learner.variables, "WANDB_SERVICE": None}
    peers.start(plan.rank.number, variables, _follow, meeting, order, inventory, plan)


def _follow(meeting: Meeting, order: Order, inventory: Inventory, plan: Plan) -> None:
    """Train as one of the other ranks. It runs in that rank's own process."""
    files = RankFiles.of(order.start.config, plan.rank.number)
    files.keep_apart()
    folder = UnwrittenFolder(order.folder, order.record)
    stop = GracePeriod(lambda _: None, bool)  # which only rank 0's word sets off
    stretch = Stretch(inventory, plan, folder, order.code, stop, order.stored)
    with (
        contextlib.closing(Team(meeting, Peers(), lambda _: None)) as team,
        contextlib.suppress(Stopped),
        handling(functools.partial(_pass_on, os.getpid())),
        diagnosing(plan, inventory, files.explanation),
    ):
        stretch.train(order.start, order.pause_at, team)


def _pass_on(rank_pid: int, number: int) -> None:
    """Have a `kill` of one rank stop the run. A terminal's signals reach the parent anyway."""
    if number == signal.SIGTERM and os.getpid() == rank_pid:  # not in what an env has forked
        os.kill(os.getppid(), number)


def serve_rank_0(
    launch: Launch, take: Callable[[Config, Path], tuple[Inventory, Allocation]]
) -> int:
    """Carry out rank 0's orders until it has no more, and return its exit code.

    This process was started by torchrun or Slurm. The rank is a child of it, and so is born with
    its mask. `take` gets it its part of the machine, for a config and a run's folder.
    """
    stop = StopRequest()
    meeting = Meeting(launch=launch)
    place = None
    with handling(stop.receive):
        while isinstance(file := orders.wait_for_order(meeting), str):
            try:
                order = _unpacked(orders.read_order(file), launch)
                place = place or take(order.start.config, order.folder)
                plan = make_plan(order.start.config, *place, probe_rendering)
            except BerthError as error:
                announce(meeting.open(TOPIC), Ending.of(f"Rank {launch.rank}", error))
                raise
            _supervise(meeting, order, place[0], plan, stop)
            meeting = replace(meeting, round=meeting.round + 1)
    return file


def _unpacked(parcel: _Parcel, launch: Launch) -> Order:
    if parcel.arguments != sys.argv[1:] and not launch.scheduled:
        raise RequestError(
            f"Its command is not rank 0's ({' '.join(parcel.arguments)}). Give torchrun the same "
            "one on every machine."
        )
    os.chdir(parcel.working_dir)
    sys.path[:] = parcel.path
    set_as_users(parcel.variables)
    order: Order = pickle.loads(parcel.order)
    return order


def _supervise(
    meeting: Meeting, order: Order, inventory: Inventory, plan: Plan, stop: StopRequest
) -> None:
    """Run the rank until the ranks end, and tell the others if it dies."""
    store, peers = meeting.open(TOPIC), Peers()
    ending = None
    has_passed_stop = False
    try:
        _start(peers, meeting, order, inventory, plan)
        while (ending := announced(store)) is None:
            if failure := peers.failure():
                announce(store, failure)
            if stop.number and not has_passed_stop:
                has_passed_stop = True
                orders.pass_on_stop(meeting, stop.number)
            time.sleep(_POLL_SECONDS)
    except RuntimeError:  # the store has gone, which the wait for the next order will say
        log.debug("The store was lost", exc_info=True)
    finally:
        peers.close(_seconds_to_close(plan) if ending and not ending.message else None)
    if ending and ending.message:
        raise ending.as_error()
