"""A thread in each rank, which sees to it that no rank waits for ever.

The ranks tell each other why they end, through the store. A rank that has waited long calls the
roll: each answers with how long it has stood still and where, and the first of those judges.
"""

import faulthandler
import json
import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from .. import terminal
from ..errors import describe
from ..process.child import STACK_SIGNAL
from ..process.parent import PATIENCE
from .meeting import MOST_PATIENCES, Meeting
from .peers import Ending, Peers

if TYPE_CHECKING:
    from torch.distributed import Store

log = logging.getLogger(__name__)

TOPIC = "watch"
STOP = "stop"  # a key that holds a signal, which some other process of the run has been sent
_ENDING = "ending"
_TICK_SECONDS = 0.1
_ANSWER_SECONDS = 2.0
_HEED_SECONDS = 5.0  # for the main thread to notice an ending, before the process is ended
_FRAMES = 12


def announce(store: "Store", ending: Ending) -> None:
    """Tell every rank to end, unless another cause has been given."""
    store.compare_set(_ENDING, "", json.dumps(asdict(ending)))


def announced(store: "Store") -> Ending | None:
    """Return why the ranks are to end, if they are."""
    return Ending(**json.loads(store.get(_ENDING))) if store.check([_ENDING]) else None


@dataclass(frozen=True)
class _Answer:
    waiting_for: str | None
    still_seconds: float
    stack: str


class Watch:
    """The main thread adds to `beats` as it gets on, and sets `waiting_for` in a collective."""

    def __init__(
        self,
        meeting: Meeting,
        rank: int,
        count: int,
        who: str,
        peers: Peers,
        on_stuck: Callable[[BaseException], None],
    ) -> None:
        """`on_stuck` gets the error that a stuck main thread does not raise, before the exit."""
        self.beats = 0
        self.waiting_for: str | None = None
        self.ending: Ending | None = None
        self._meeting, self._store = meeting, meeting.open(TOPIC)
        self._rank, self._count, self._who = rank, count, who
        self._peers, self._on_stuck = peers, on_stuck
        self._main = threading.get_ident()
        self._seen_beats = 0
        self._moved_at = self._called_at = time.monotonic()
        self._calls = 0
        self._strikes: Counter[int] = Counter()  # the roll calls in a row that each has failed
        self._breakage: str | None = None  # the error of a collective
        self._has_passed_stop = False
        self._is_heeded = False
        self._over = threading.Event()
        self._store.set(f"who {rank}", who)
        if rank == 0:  # the others have it from their start
            faulthandler.register(STACK_SIGNAL, 2)
        self._thread = threading.Thread(target=self._watch, name="berth-ranks", daemon=True)
        self._thread.start()

    def check(self) -> None:
        """Count a beat, and raise if the ranks are to end."""
        self.beats += 1
        self.raise_if_ended()

    def raise_if_ended(self) -> None:
        """Raise if the ranks are to end."""
        if self.ending:
            self._is_heeded = True
            raise self.ending.as_error() from None

    def wait_until(self, condition: Callable[[], bool], what: str) -> None:
        """Wait for what depends on the other ranks, for as long as none has failed."""
        self.waiting_for = what
        while not condition():
            self.raise_if_ended()
            time.sleep(0.005)
        self.waiting_for = None
        self.beats += 1

    def raise_cause_of(self, error: Exception) -> None:
        """After a collective has failed, find out which rank is to blame, and raise that."""
        self._breakage = describe(error)
        self.wait_until(bool, "the cause of a failure")

    def close(self, ending: Ending | None) -> None:
        """Stop watching, and tell the others of an ending that has begun here."""
        self._over.set()
        self._thread.join()
        if ending and not self.ending:
            try:
                announce(self._store, ending)
            except RuntimeError:
                log.debug("The other ranks could not be told", exc_info=True)

    def _watch(self) -> None:
        while self.ending is None and not self._over.wait(_TICK_SECONDS):
            try:
                self._look()
                self.ending = announced(self._store)
            except RuntimeError as error:
                self.ending = Ending(
                    f"The ranks' store at {self._meeting} has gone, and with it rank 0 or its "
                    f"launcher ({describe(error).splitlines()[0]})."
                )
        if self.ending and not self._over.wait(_HEED_SECONDS) and not self._is_heeded:
            try:
                self._on_stuck(self.ending.as_error())
            finally:
                os._exit(1)

    def _look(self) -> None:
        store = self._store
        if failure := self._peers.failure():
            announce(store, failure)
            return
        launch = self._meeting.launch
        if launch and self._rank == 0 and not self._has_passed_stop and store.check([STOP]):
            self._has_passed_stop = True
            os.kill(os.getpid(), int(store.get(STOP)))
        now = time.monotonic()
        if self.beats != self._seen_beats:
            self._seen_beats, self._moved_at = self.beats, now
        has_waited = now - max(self._moved_at, self._called_at) > PATIENCE
        is_due = self._breakage or (self.waiting_for and has_waited)
        call = f"call {self._calls}"
        if is_due:
            store.set(call, self._breakage or "")
        if is_due or store.check([call]):
            self._attend(call)

    def _attend(self, call: str) -> None:
        store = self._store
        self._calls += 1
        self._called_at = time.monotonic()
        stack = "".join(traceback.format_stack(sys._current_frames()[self._main], _FRAMES))
        own = _Answer(self.waiting_for, self._called_at - self._moved_at, stack.rstrip())
        keys = [f"{call} {rank}" for rank in range(self._count)]
        store.set(keys[self._rank], json.dumps(asdict(own)))
        while not store.check(keys) and time.monotonic() < self._called_at + _ANSWER_SECONDS:
            if failure := self._peers.failure():
                announce(store, failure)
            if self._over.wait(_TICK_SECONDS) or announced(store):
                return
        answered = (rank for rank, key in enumerate(keys) if store.check([key]))
        answers = {rank: _Answer(**json.loads(store.get(keys[rank]))) for rank in answered}
        if min(answers) == self._rank:
            self._judge(answers, store.get(call).decode())

    def _judge(self, answers: dict[int, _Answer], breakage: str) -> None:
        silent = [rank for rank in range(self._count) if rank not in answers]
        if breakage:
            lost = "\n".join(f"{self._name(rank)} has died, or is cut off." for rank in silent)
            announce(self._store, Ending(lost or f"The ranks lost their connection: {breakage}"))
            return
        still = {rank: each for rank, each in answers.items() if each.still_seconds > PATIENCE / 2}
        stuck = [*silent, *(rank for rank, each in still.items() if not each.waiting_for)]
        if len(still) == self._count and not stuck:
            stuck = list(still)
            if len({each.waiting_for for each in still.values()}) > 1:
                places = "\n".join(self._where(rank, answers) for rank in stuck)
                cause = "The ranks are out of step. A callback must make the same changes on each."
                announce(self._store, Ending(f"{cause}\n{places}"))
                return
        self._strikes = Counter({rank: self._strikes[rank] + 1 for rank in stuck})
        limit = f"{MOST_PATIENCES * PATIENCE:g} s"
        for rank, strikes in self._strikes.items():
            if strikes == 1:
                self._warn(f"{self._where(rank, answers)}\nThe run ends if that lasts {limit}.")
            elif strikes >= MOST_PATIENCES:
                remedy = f"It was given up after {limit}, which is ten times BERTH_PATIENCE."
                self._give_up(rank, f"{self._where(rank, answers)}\n{remedy}", rank in silent)

    def _give_up(self, rank: int, message: str, is_silent: bool) -> None:
        announce(self._store, Ending(message))
        if rank == 0 and is_silent:  # so it will not say so itself
            terminal.err.print(terminal.printable(f"error: {message}"))
            self._signal_rank_0(signal.SIGKILL)

    def _where(self, rank: int, answers: dict[int, _Answer]) -> str:
        stack = answers[rank].stack if rank in answers else self._peers.stack(rank)
        if stack is None and rank == 0:
            self._signal_rank_0(STACK_SIGNAL)  # which has it print its stack
        place = f"It is at:\n{stack}" if stack else "It does not answer."
        return f"{self._name(rank)} keeps the other ranks waiting. {place}"

    def _signal_rank_0(self, number: int) -> None:
        if self._meeting.launch is None:  # it has started this one
            os.kill(os.getppid(), number)

    def _name(self, rank: int) -> str:
        key = f"who {rank}"
        return self._store.get(key).decode() if self._store.check([key]) else f"Rank {rank}"

    def _warn(self, message: str) -> None:
        if self._rank == 0:
            log.warning("%s", message)
        else:  # its warnings usually go through rank 0
            terminal.err.print(terminal.printable(f"warning: {message}"))
