from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from berth.devices.fair_order import Waiter, giving_way, has_turn, promised, serving_order
from berth.devices.leases import Holder, has_room

ANN, BOB, CY = 1, 2, 3
CARDS = ("a", "b", "c")


def waiter(uid, since, **more):
    return Waiter(f"{uid}@{since}", uid, since=since, **{"pool": CARDS} | more)


def held(**cards):
    """Each card's holders, as (uid, since), and then `preemptible` and `sharers`."""

    def holder(key, uid, since, preemptible=False, sharers=1):
        return Holder("", 0, "", "", sharers, uid, f"{key}{since}", since, preemptible)

    return {key: [holder(key, *each) for each in all_] for key, all_ in cards.items()}


def takers(card, waiters, holders, filled=()):
    def may(me):
        others = [other for other in waiters if other is not me]
        room = all(has_room(holders.get(key, []), me.sharers) for key in (card, *me.named))
        wanted = card in me.named or (card in me.pool and card not in filled)
        return wanted and room and card not in promised(me, others, holders, filled)

    return [me.name for me in waiters if may(me)]


@pytest.mark.parametrize(
    ("waiters", "holders", "taker"),
    [
        ([waiter(BOB, 2), waiter(ANN, 1)], {}, "1@1"),
        ([waiter(ANN, 1, jobs=500), waiter(BOB, 2)], held(b=[(ANN, 0)]), "2@2"),
        # On one card, nobody holds any once it is freed.
        ([waiter(ANN, 1, jobs=500, served=3), waiter(BOB, 2)], {}, "2@2"),
        ([waiter(ANN, 1, jobs=500, served=3), waiter(ANN, 2)], {}, "1@1"),
        ([waiter(ANN, 1, served=4), waiter(ANN, 2), waiter(BOB, 3)], {}, "2@3"),
        ([waiter(ANN, 1, named=("b",), pool=()), waiter(BOB, 2)], held(b=[(CY, 0)]), "2@2"),
        ([waiter(ANN, 1, preemptible=True), waiter(BOB, 2)], held(b=[(BOB, 0)]), "2@2"),
        ([waiter(ANN, 1), waiter(BOB, 2)], held(b=[(ANN, 0, True)]), "1@1"),
    ],
)
def test_who_gets_a_freed_card(waiters, holders, taker):
    assert takers("a", waiters, holders) == [taker]


@pytest.mark.parametrize("need", [{"named": ("a", "b"), "pool": ()}, {"count": 2}])
def test_a_freed_card_is_kept_for_a_job_that_gathers_several(need):
    wide, holders = waiter(ANN, 1, **need), held(b=[(CY, 0)], c=[(CY, 0.5)])
    assert takers("a", [wide, waiter(BOB, 2)], holders)[-1:] != ["2@2"]
    assert "2@2" in takers("a", [wide, waiter(BOB, 2, preemptible=True)], holders)


def test_no_card_is_kept_for_a_job_that_other_programs_leave_too_few():
    waiters = [waiter(ANN, 1, count=3), waiter(BOB, 2)]
    assert "2@2" in takers("a", waiters, {}, filled={"c"})


@given(st.randoms(), st.integers(2, 3), st.booleans())
def test_a_job_that_needs_several_is_never_starved(chance, count, holds_another):
    """Other users' jobs of one card each keep coming, and end in any order."""
    holders = held(**{key: [(BOB, 0)] for key in CARDS}, d=[(ANN, 0)] * holds_another)
    wide = waiter(ANN, 1, count=count)
    sweep = waiter(BOB, 0, jobs=1000)
    if holds_another:  # as a job of one card would, it waits while its user holds more
        holders["e"] = holders["a"]
    for clock in range(2, 2 + len(CARDS) + count):
        del holders[chance.choice([key for key in CARDS if key in holders])]
        taken = promised(wide, [sweep], holders, ())
        if len(set(CARDS) - set(holders) - taken) >= count:
            return
        wide = replace(wide, gathering=wide.gathering or has_turn(wide, holders, (), taken))
        holders.pop("e", None)
        for key in set(CARDS) - set(holders) - promised(sweep, [wide], holders, ()):
            holders |= held(**{key: [(BOB, clock)]})
            sweep = replace(sweep, served=clock)
    pytest.fail("It never got its cards.")


def test_a_filled_card_is_not_kept_for_one_who_would_not_take_it():
    waiters = [waiter(ANN, 1), waiter(BOB, 2, named=("a",), pool=())]
    assert takers("a", waiters, {}, filled={"a"}) == ["2@2"]


def test_a_sweep_that_shares_cards_lets_one_empty_for_a_colleague():
    half, waiters = (ANN, 0, False, 2), [waiter(ANN, 1, sharers=2), waiter(BOB, 2)]
    holders = held(a=[half], b=[half], c=[half, half])
    assert [takers(card, waiters, holders) for card in "ab"] == [[], ["1@1"]]


@pytest.mark.parametrize(
    ("waiters", "leaving"),
    [
        ([], set()),
        ([waiter(BOB, 9)], {"b2"}),
        ([waiter(BOB, 9, jobs=5)], {"a1", "b2"}),
        ([waiter(BOB, 9, count=2)], {"a1", "b2"}),
        ([waiter(BOB, 9, count=3)], set()),
        ([waiter(BOB, 8), waiter(CY, 9)], {"a1", "b2"}),
        ([waiter(BOB, 9, named=("a",), pool=())], {"a1"}),
        ([waiter(BOB, 9, named=("a", "c"), pool=())], set()),
        ([waiter(BOB, 9, pool=(*CARDS, "free"))], set()),
        ([waiter(BOB, 9, pool=(*CARDS, "filled"))], {"b2"}),
        ([waiter(BOB, 9, preemptible=True)], set()),
        ([waiter(BOB, 9, jobs=2, sharers=2)], {"b2"}),
    ],
)
def test_who_gives_way(waiters, leaving):
    holders = held(a=[(ANN, 1, True)], b=[(ANN, 2, True)], c=[(CY, 3)])
    assert giving_way(waiters, holders, {"filled"}) == leaving


def test_the_order_that_is_shown_counts_what_each_will_hold():
    holders = held(a=[(CY, 0)], b=[(CY, 0.5)])
    first, second, colleague = waiter(ANN, 1), waiter(ANN, 2), waiter(BOB, 3)
    assert serving_order([second, colleague, first], holders) == [first, colleague, second]


@st.composite
def nodes(draw):
    users, flags = st.sampled_from([ANN, BOB, CY]), st.booleans()
    cards = st.lists(st.sampled_from(CARDS), unique=True, max_size=3).map(tuple)
    holders = held(**{k: [(draw(users), n, draw(flags))] for n, k in enumerate(draw(cards))})
    waiters = [
        waiter(draw(users), 10 + n, served=draw(st.integers(0, 20)), preemptible=draw(flags))
        for n in range(draw(st.integers(1, 5)))
    ]
    needs = [{draw(st.sampled_from(["named", "pool"])): draw(cards) or ("a",)} for _ in waiters]
    return [replace(w, **{"pool": ()} | n) for w, n in zip(waiters, needs, strict=True)], holders


@given(nodes())
def test_a_free_card_that_an_ordinary_job_could_use_is_taken_by_exactly_one(node):
    waiters, holders = node

    def choices(me, barred=()):
        free = set(CARDS) - set(holders) - set(barred)
        return free & {*me.pool, *me.named} if free >= set(me.named) else set()

    allowed = [
        choices(me, promised(me, [w for w in waiters if w is not me], holders, ()))
        for me in waiters
    ]
    assert sum(map(len, allowed)) == len(set().union(*allowed))
    is_kept = any(me.needs_several for me in waiters)
    assert any(allowed) or is_kept or not any(choices(me) for me in waiters if not me.preemptible)
    assert sorted(w.name for w in serving_order(waiters, holders)) == sorted(
        w.name for w in waiters
    )
