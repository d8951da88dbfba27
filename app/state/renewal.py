"""Keep a checkpoint from undoing the new values that objects have been made with, as in a fork."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .graph import GLOBAL, NAMED, Node, View
from .users_code import package_of

Saved = dict[str, Any]

_SHARED = (NAMED, GLOBAL)  # the data of classes and of modules


@dataclass(frozen=True)
class Renewal:
    """What of a `Keeper`'s saved state is left out.

    In any object, a number that now starts from another value keeps that value. An object that has
    been given other arguments gets back only its other numbers, such as counts and levels, since
    anything else that it has built may have been built from the old arguments.
    """

    given_others: Collection[str] = ()  # the roots that have other arguments
    all_but: Collection[str] | None = None  # or every root, but those of these classes
    replaced: Collection[str] = ()  # the roots that are other objects altogether
    attributes: Collection[str] = ()  # of the model, which new values have set
    numbers: Collection[tuple[float, float]] = ()  # the old and the new value of each changed one

    def applied_to(self, saved: Saved, made: Mapping[str, Node], view: View) -> Saved:
        """Return what is to be restored, with the keys of the objects to leave alone as `spared`.

        `made` has the objects as they have now been made.
        """
        renewed = {*self.given_others, *self.replaced, *self._all_others(view)}
        spared = renewed.union(_parts_of(renewed, made, view))
        if self.all_but is not None:
            spared.update(key for key in (*made, *saved["nodes"]) if key.startswith(_SHARED))
        nodes = {
            key: self._without_old_values(key, change, made.get(key), view)
            for key, change in saved["nodes"].items()
            if key not in spared
        }
        assigned = {
            root: {name: v for name, v in values.items() if name not in self.attributes}
            for root, values in saved.get("assigned", {}).items()
            if root not in renewed
        }
        for root in renewed.difference(self.replaced).intersection(saved["nodes"], made):
            assigned[root] = _counts_in(saved["nodes"][root], made[root])
        state_dicts = {root: v for root, v in saved["state_dicts"].items() if root not in renewed}
        kept = {"nodes": nodes, "assigned": assigned, "state_dicts": state_dicts}
        return saved | kept | {"spared": spared}

    def _all_others(self, view: View) -> Iterator[str]:
        if self.all_but is None:
            return
        for name, root in view.roots.items():
            kind = type(root)
            if kind.__name__ not in self.all_but and package_of(kind.__module__) != "berth":
                yield name

    def _without_old_values(self, key: str, change: Saved, made: Node | None, view: View) -> Saved:
        if made is None:
            return change
        first = change.get("first", {})
        live = getattr(view.roots.get(key), "__dict__", {})
        kept = {}
        for name, value in change["attributes"].items():
            starts_otherwise = name in first and first[name] != made.attributes.get(name)
            if not (starts_otherwise or (key == "the model" and name in self.attributes)):
                kept[name] = live[name] if self._has_followed(value, live.get(name)) else value
        return change | {"attributes": kept}

    def _has_followed(self, saved: Any, live: Any) -> bool:
        """Say whether a number is a copy or a multiple of a changed one, as callbacks keep."""
        if not (is_number(saved) and is_number(live)):
            return False
        for old, new in self.numbers:
            is_fraction = isinstance(saved, float | np.floating) and old * new * saved != 0
            if (saved, live) == (old, new) or (
                is_fraction and math.isclose(live * old, saved * new)
            ):
                return True
        return False


def _counts_in(change: Saved, made: Node) -> Saved:
    """Leave out flags, since one may say that something has been built, which now it has not."""
    first = change.get("first", {}).items()
    alike = (name for name, value in first if value == made.attributes.get(name))
    values = {name: change["attributes"][name] for name in alike}
    return {k: v for k, v in values.items() if is_number(v) and not isinstance(v, bool | np.bool_)}


def is_number(value: object) -> bool:
    """Say whether a node's value is a plain number or a flag."""
    return isinstance(value, int | float | np.number | np.bool_)


def _parts_of(roots: Collection[str], made: Mapping[str, Node], view: View) -> Iterator[str]:
    """Yield the keys of the objects that those roots were made with."""
    seen = set(view.roots)
    waiting = [root for root in roots if root in made]
    while waiting:
        node = made[waiting.pop()]
        for key in _links_in((*node.attributes.values(), *node.items)):
            if key in made and key not in seen and not key.startswith(_SHARED):
                seen.add(key)
                waiting.append(key)
                yield key


def _links_in(value: object) -> Iterator[str]:
    if isinstance(value, tuple):
        for part in value:
            yield from _links_in(part)
    elif isinstance(value, dict) and "node" in value:
        yield value["node"]
    elif isinstance(value, dict):
        yield from _links_in(value.get("call"))
