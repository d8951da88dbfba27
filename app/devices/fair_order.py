"""Who gets a freed GPU, and who gives one up. Every waiter works this out from the same files."""

from collections import Counter, deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from .leases import Holder, Holders, has_room


@dataclass(frozen=True)
class Waiter:
    """A run, or those jobs of a sweep that need the same GPUs, as its file describes it."""

    name: str  # of its file
    uid: int
    user: str = ""
    pid: int = 0
    host: str = ""
    folder: str = ""  # of its next job
    jobs: int = 1
    named: tuple[str, ...] = ()  # the GPUs that each job needs all of, by `lease_key`
    pool: tuple[str, ...] = ()  # those that it needs `count` of
    count: int = 1
    sharers: int = 1
    preemptible: bool = False
    since: float = 0.0
    served: float = 0.0  # when one of its jobs last got a GPU
    suspended: bool = False
    gathering: bool = False  # whether it has had its turn for one GPU, and waits for the rest

    @property
    def needs_several(self) -> bool:
        """Whether each job needs more than one GPU."""
        return len(self.named) > 1 or bool(self.pool and (self.named or self.count > 1))


def promised(
    me: Waiter, others: Sequence[Waiter], holders: Holders, filled: Collection[str]
) -> set[str]:
    """Return the GPUs that `me` must leave to those ahead of it.

    `filled` are the GPUs whose memory is largely in use.
    """
    order = _ranked([me, *others], _everyone(holders))
    cards: set[str] = set()
    for waiter in order[: order.index(me)]:
        if me.preemptible and not waiter.preemptible:  # or it would have to give way at once
            cards |= _could_take(waiter, _ordinary(holders), ())
            if waiter.needs_several:  # its GPUs need not stand idle while it gathers them
                continue
        cards |= _could_take(waiter, holders, filled) or _kept_for(waiter, holders, filled)
    return cards


def has_turn(me: Waiter, holders: Holders, filled: Collection[str], taken: Collection[str]) -> bool:
    """Say whether one of the GPUs that `me` gathers has room, and is `taken` by nobody ahead."""
    kept = _kept_for(me, holders, filled).difference(taken)
    return any(has_room(holders.get(key, []), me.sharers) for key in kept)


def giving_way(waiters: Sequence[Waiter], holders: Holders, unusable: Collection[str]) -> set[str]:
    """Return the preemptible leases that must end: just enough for the ordinary jobs that wait.

    `unusable` are the GPUs that a waiter will not choose even if they have no lease.
    """
    now = {key: list(held) for key, held in holders.items()}
    leaving: list[Holder] = []
    for waiter in _ranked([w for w in waiters if not w.preemptible], _everyone(holders)):
        pool = tuple(key for key in waiter.pool if key in holders or key not in unusable)
        for _ in range(waiter.jobs if pool or not waiter.pool else 0):
            if not (cards := _could_take(replace(waiter, pool=pool), _ordinary(now), ())):
                break
            costs = {key: _must_leave(now.get(key, []), waiter.sharers) for key in sorted(cards)}
            # The job that started last has waited for its card the least.
            chosen = sorted(
                (key for key in costs if key in pool),
                key=lambda key: (len(costs[key]), [-holder.since for holder in costs[key]]),
            )
            for key in {*waiter.named, *chosen[: waiter.count]}:
                leaving += costs[key]
                staying = [holder for holder in now.get(key, []) if holder not in costs[key]]
                now[key] = [*staying, _as_holder(waiter)]
    return {holder.lease for holder in leaving}


def serving_order(waiters: Sequence[Waiter], holders: Holders) -> list[Waiter]:
    """List the waiters as they will be served, if jobs end in the order in which they started."""
    leases = ((key, holder) for key, held in holders.items() for holder in held)
    running = deque(sorted(leases, key=lambda lease: (not lease[1].preemptible, lease[1].since)))
    left = {waiter.name: waiter for waiter in waiters}
    order: dict[str, Waiter] = {}
    clock = max((max(waiter.since, waiter.served) for waiter in waiters), default=0)
    while running and len(order) < len(waiters):
        key, _ = running.popleft()
        wanting = [w for w in left.values() if w.jobs and key in (*w.named, *w.pool)]
        for waiter in _ranked(wanting, [holder for _, holder in running])[:1]:
            order.setdefault(waiter.name, waiter)
            left[waiter.name] = replace(waiter, jobs=waiter.jobs - 1, served=(clock := clock + 1))
            running.append((key, _as_holder(waiter)))
    rest = [waiter for waiter in waiters if waiter.name not in order]
    return [*order.values(), *_ranked(rest, _everyone(holders))]


def _ranked(waiters: Sequence[Waiter], holders: Iterable[Holder]) -> list[Waiter]:
    """Ordinary jobs first; then the user who holds the fewest GPUs; then first come, first served.

    A sweep that has just been served goes behind other users' waiters, but not its own user's. A
    job that is gathering keeps its turn, or those that need one GPU could pass it for ever.
    """
    held: Counter[tuple[int, bool]] = Counter()
    for holder in holders:  # what a user would give up does not count against its ordinary jobs
        for preemptible in {True, holder.preemptible}:
            held[holder.uid, preemptible] += 2**20 // holder.sharers
    turns: dict[tuple[int, bool], float] = {}
    ranks = {}
    for waiter in sorted(waiters, key=lambda waiter: (waiter.since, waiter.name)):
        user = waiter.uid, waiter.preemptible
        turns[user] = max(turns.get(user, 0), waiter.since, waiter.served)
        place = (0, waiter.since) if waiter.gathering else (1 + held[user], turns[user])
        ranks[waiter] = waiter.preemptible, place
    return sorted(ranks, key=ranks.__getitem__)


def _could_take(waiter: Waiter, holders: Holders, filled: Collection[str]) -> set[str]:
    """The GPUs that the waiter's next job could start on now."""
    wanted = (*waiter.named, *waiter.pool)
    roomy = {key for key in wanted if has_room(holders.get(key, []), waiter.sharers)}
    choices = {
        key for key in waiter.pool if key in roomy and (holders.get(key) or key not in filled)
    }
    if not roomy.issuperset(waiter.named) or (waiter.pool and len(choices) < waiter.count):
        return set()
    return {*waiter.named, *choices}


def _kept_for(waiter: Waiter, holders: Holders, filled: Collection[str]) -> set[str]:
    """The GPUs that are left to empty for a job that cannot start yet.

    Jobs that need fewer, or less of one, would otherwise keep taking each as it has room.
    """

    def load(key: str) -> tuple[float, str]:
        return sum(1 / holder.sharers for holder in holders.get(key, [])), key

    usable = sorted((key for key in waiter.pool if holders.get(key) or key not in filled), key=load)
    if waiter.pool and len(usable) < waiter.count:  # other programs have the rest, perhaps for good
        return set()
    return {*waiter.named, *usable[: waiter.count]}


def _must_leave(held: Sequence[Holder], sharers: int) -> list[Holder]:
    staying, leaving = sorted(held, key=lambda h: (h.preemptible, h.since, h.lease)), []
    while not has_room(staying, sharers):
        leaving.append(staying.pop())
    return leaving


def _as_holder(waiter: Waiter) -> Holder:
    who = waiter.user, waiter.pid, waiter.host, waiter.folder
    return Holder(*who, waiter.sharers, waiter.uid, preemptible=waiter.preemptible)


def _ordinary(holders: Holders) -> Holders:
    return {key: [h for h in held if not h.preemptible] for key, held in holders.items()}


def _everyone(holders: Holders) -> list[Holder]:
    return [holder for held in holders.values() for holder in held]
