"""What training changes in an object comes back in a fresh one, and what cannot is named."""

import array
import copy
import dataclasses
import datetime
import enum
import functools
import importlib
import io
import itertools
import random
import socket
import threading
import types
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from berth.state.graph import View
from berth.state.keeper import Keeper, copy_value, differing, value_of
from berth.stored.checkpoints import read_archive, write_archive

Point = namedtuple("Point", "x y")
TALLY = {"calls": 0}


class Mode(enum.Enum):
    EASY, HARD = 1, 2


@dataclasses.dataclass(frozen=True, slots=True)
class Cell:
    row: int


class Thing:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def archived(value):
    file = io.BytesIO()
    write_archive(file, value)
    return file


def keeper_of(thing):
    return Keeper("it", lambda: View({"it": thing}))


def resumed(make, train, disturb=lambda thing: None):
    """The trained object, a fresh one that has been restored from it, and what was saved."""
    trained = make()
    keeper = keeper_of(trained)
    train(trained)
    saved = read_archive(archived(keeper.save()))
    fresh = make()
    keeper = keeper_of(fresh)
    disturb(fresh)
    keeper.restore(saved)
    return trained, fresh, saved | {"differing": differing(saved, keeper.save())}


def gaps(saved):
    return saved["unsaved"] + saved["unknown"] + saved["outside"] + saved["differing"]


KEYS = st.none() | st.booleans() | st.integers() | st.text(max_size=3) | st.just("node")
KEYS |= st.sampled_from([Mode.HARD, Cell(2), Point(1, 2.5), np.int64(3)])
LEAVES = KEYS | st.floats() | st.binary(max_size=3) | st.frozensets(st.integers(0, 3))
LEAVES |= st.sampled_from(
    [
        *(np.float32(0.1), np.arange(6, dtype=np.int8).reshape(2, 3), np.array(True)),
        *(np.zeros((0, 2)), np.array(["a", "bc"]), np.array([None, [1]], object), 2j, range(3)),
        *(np.zeros(2, [("a", "f4"), ("b", "i2")]), np.datetime64("2020-01-02"), np.dtype("f2")),
        *(torch.tensor(3), torch.ones(2, dtype=torch.bfloat16) / 3, torch.zeros(0, 2)),
        *(torch.eye(3)[:, 1], torch.float16, torch.Size([2]), torch.device("cpu"), np.sin),
        *(Counter("aab"), defaultdict(list, a=[1]), bytearray(b"ab"), array.array("d", [0.5])),
        *(Fraction(1, 3), Path("a/b"), datetime.date(2020, 1, 2), types.SimpleNamespace(a=[1])),
    ]
).map(copy.deepcopy)
VALUES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(KEYS | st.tuples(KEYS), inner, max_size=3)
        | st.dictionaries(KEYS, inner, max_size=2).map(OrderedDict)
        | st.lists(inner, max_size=2).map(lambda items: deque(items, 5))
    ),
    max_leaves=8,
)
ATTRIBUTES = st.dictionaries(st.sampled_from("abc"), VALUES, max_size=3)


@given(VALUES)
def test_a_state_dicts_value_survives_the_archive(value):
    assert repr(value_of(read_archive(archived(copy_value(value))))) == repr(value)


def become(thing, attributes):
    """Change an object's attributes, in place where a container allows that."""
    for name in vars(thing).keys() - attributes.keys():
        delattr(thing, name)
    for name, value in copy.deepcopy(attributes).items():
        old = getattr(thing, name, None)
        if type(old) is type(value) is dict:
            old.clear()
            old.update(value)
        elif type(old) is type(value) is list:
            old[:] = value
        else:
            setattr(thing, name, value)


@given(ATTRIBUTES, ATTRIBUTES, ATTRIBUTES)
def test_any_attributes_come_back_whatever_the_start_has_done(made, changes, started):
    trained, fresh, saved = resumed(
        lambda: Thing(**copy.deepcopy(made)),
        lambda thing: vars(thing).update(copy.deepcopy(changes)),
        lambda thing: become(thing, started),
    )
    assert repr(sorted(vars(fresh).items())) == repr(sorted(vars(trained).items()))
    assert not gaps(saved)


def test_data_that_training_never_changed_is_left_out():
    def make():
        return Thing(data=np.arange(10**6), token="a secret", config={"key": "another", "n": 0})

    def train(thing):
        thing.window = thing.data[5:8]
        thing.config["n"] = 1

    _, fresh, saved = resumed(make, train)
    stored = archived(saved).getvalue()
    assert len(stored) < 5000
    assert b"a secret" not in stored and b"another" not in stored
    assert fresh.config == {"key": "another", "n": 1}
    assert fresh.window.base is fresh.data and fresh.window.tolist() == [5, 6, 7]


def test_objects_that_were_shared_are_shared_again():
    def make():
        levels = [Thing(wins=0) for _ in range(3)]
        return Thing(current=levels[0], levels=levels)

    def train(thing):
        thing.current = thing.levels[2]
        thing.current.wins = 5
        thing.first = thing.second = [thing]

    _, fresh, saved = resumed(make, train)
    assert [level.wins for level in fresh.levels] == [0, 0, 5]
    assert fresh.current is fresh.levels[2]
    assert fresh.first is fresh.second and fresh.first[0] is fresh
    assert not gaps(saved)


def test_a_chain_of_any_length():
    def train(thing):
        for number in range(3000):
            thing.next = thing = Thing(number=number)

    _, link, _ = resumed(Thing, train)
    while hasattr(link, "next"):
        link = link.next
    assert link.number == 2999


def test_generators_and_iterators_go_on_where_they_were():
    def make():
        return Thing(old=np.random.default_rng(0), levels=itertools.cycle([1, 2, 3]))

    def draw(thing):
        values = thing.old.random(), thing.new.random(), thing.legacy.rand(), thing.python.random()
        more = torch.rand(1, generator=thing.torch).item(), next(thing.levels), next(thing.count)
        return *values, *more, thing.bound()

    def train(thing):
        thing.new, thing.legacy = np.random.default_rng(1), np.random.RandomState(2)
        thing.python, thing.torch = random.Random(3), torch.Generator().manual_seed(4)
        thing.count, thing.bound = itertools.count(), thing.old.random
        draw(thing)

    trained, fresh, saved = resumed(make, train)
    assert [draw(fresh) for _ in range(4)] == [draw(trained) for _ in range(4)]
    assert not gaps(saved)


@pytest.mark.parametrize("made_at_first", [True, False])
def test_a_network_trains_on_with_its_optimiser_and_schedule(made_at_first):
    def build(thing):
        torch.manual_seed(0)
        thing.net = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
        thing.optimizer = torch.optim.Adam(thing.net.parameters(), 0.1)
        thing.schedule = torch.optim.lr_scheduler.LambdaLR(thing.optimizer, lambda n: 0.5**n)
        return thing

    def step(thing):
        if not hasattr(thing, "net"):
            build(thing)
        thing.net(torch.eye(2)).square().mean().backward()
        thing.optimizer.step()
        thing.schedule.step()
        return [tensor.tolist() for tensor in thing.net.state_dict().values()]

    trained, fresh, saved = resumed(lambda: build(Thing()) if made_at_first else Thing(), step)
    assert [step(fresh), step(fresh)] == [step(trained), step(trained)]
    assert not gaps(saved)


class Counting:
    made = 0

    def count(self, seen=[]):  # noqa: B006 (it is one way to keep state)
        Counting.made += 1
        TALLY["calls"] += 1
        seen.append(1)
        return Counting.made, TALLY["calls"], len(seen)


def test_the_data_of_classes_modules_and_defaults():
    def make():
        Counting.made = TALLY["calls"] = 0
        Counting.count.__defaults__[0].clear()
        return Counting()

    _, fresh, saved = resumed(make, Counting.count)
    assert fresh.count() == (2, 2, 2)
    assert not gaps(saved)


def test_closures_and_partials():
    def counter():
        count = 0

        def more(by):
            nonlocal count
            count += by
            return count

        return more

    def train(thing):
        thing.new = functools.partial(counter(), by=10)
        thing.old(1), thing.new()

    _, fresh, saved = resumed(lambda: Thing(old=counter()), train)
    assert (fresh.old(1), fresh.new()) == (2, 20)
    assert not gaps(saved)


def test_logs_and_locks_are_no_alarm(tmp_path):
    with (tmp_path / "log").open("w") as file:

        def train(thing):
            thing.parts["count"] = thing.log.write("a line")

        _, fresh, saved = resumed(lambda: Thing(log=file, parts={"lock": threading.Lock()}), train)
    assert fresh.parts["count"] == 6 and fresh.parts["lock"].acquire()
    assert not gaps(saved)


def test_what_cannot_be_saved_is_named_and_left_as_it_is():
    with socket.socket() as connection:

        def make():
            return Thing(link=connection, levels=(n for n in range(9)), text=io.StringIO(), n=0)

        def train(thing):
            thing.n = next(thing.levels) + thing.text.write("abc")

        _, fresh, saved = resumed(make, train)
    assert (saved["unknown"], saved["unsaved"]) == (["Thing.levels", "Thing.link"], ["Thing.text"])
    assert saved["differing"] == ["Thing.text"]
    assert (fresh.n, fresh.link) == (3, connection)


def test_data_that_is_made_differently_each_time_is_noticed():
    _, _, saved = resumed(lambda: Thing(maze=np.random.default_rng().random(3)), lambda _: None)
    assert (saved["differing"], saved["changed"]) == (["Thing.maze"], [])


class Calling:
    def step(self):
        return socket.gethostname()


def test_code_that_talks_to_other_programs_is_named():
    assert keeper_of(Calling()).save()["outside"] == ["socket"]


def test_a_state_dict_with_a_native_object_is_refused():
    with pytest.raises(TypeError, match="StringIO, which is not plain data"):
        copy_value({"text": io.StringIO()})


def test_arrays_and_tensors_share_their_memory_again():
    def train(thing):
        thing.weights = thing.net.state_dict()
        thing.numbers = (own := torch.zeros(4)).numpy()
        thing.own, thing.column = own, thing.net.weight.detach()[:, 1]

    _, fresh, saved = resumed(lambda: Thing(net=nn.Linear(2, 2).requires_grad_(False)), train)
    fresh.weights["weight"].fill_(3)
    fresh.numbers += 1
    assert (fresh.net.weight.sum(), fresh.column.tolist(), fresh.own.sum()) == (12, [3, 3], 4)
    assert not saved["unsaved"]


class Entity:
    def __init__(self):
        TALLY["calls"] += 1


@functools.cache
def visits():
    return Counter()


class Spawning:
    def step(self):
        return Entity(), visits()


def test_what_is_made_in_training_and_what_is_cached():
    _, _, saved = resumed(lambda: TALLY.update(calls=0) or Spawning(), Spawning.step)
    assert (TALLY["calls"], saved["outside"]) == (1, ["the cache of visits"])


def test_a_module_that_an_object_holds(tmp_path, monkeypatch):
    (tmp_path / "held_settings.py").write_text("level = 0")
    monkeypatch.syspath_prepend(tmp_path)

    def make():
        return Thing(settings=importlib.reload(importlib.import_module("held_settings")))

    _, fresh, _ = resumed(make, lambda thing: setattr(thing.settings, "level", 3))
    assert fresh.settings.level == 3


def test_an_object_that_cannot_be_walked_costs_only_its_own_state():
    nested = functools.reduce(lambda inner, _: ([], inner), range(5000), ())
    _, _, saved = resumed(lambda: Thing(nested=nested), lambda _: None)
    assert "the attributes of it (RecursionError" in saved["unsaved"][0]
