"""Keep a checkpoint from undoing the new values that objects have been made with, as in a fork."""

import inspect
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .code import Names, names_in
from .graph import GLOBAL, NAMED, Node, View
from .users_code import is_library, methods_of, package_of

Saved = dict[str, Any]

_SHARED = (NAMED, GLOBAL)  # the data of classes and of modules


@dataclass(frozen=True)
class Renewal:
    """What of a `Keeper`'s saved state is left out.

    In any object, a number that now starts from another value keeps that value. An object that has
    been given other arguments gets back only its other numbers, such as counts and levels, and
    what others have given it. Whatever it has built itself may come from the old arguments.
    """

    given_others: Collection[str] = ()  # the roots that have other arguments
    all_but: Collection[str] | None = None  # or every root, but those of these classes
    replaced: Collection[str] = ()  # the roots that are other objects altogether
    attributes: Collection[str] = ()  # of the model, which new values have set
    caches: Mapping[str, Collection[str]] = field(default_factory=dict)  # by root: to be made anew

    def applied_to(self, saved: Saved, made: Mapping[str, Node], view: View) -> Saved:
        """Return what is to be restored. `made` has the objects as they have now been made.

        The objects in its `spared` are to be left alone, but for the attributes in its `carried`.
        """
        renewed = {*self.given_others, *self.replaced, *self._all_others(view)}
        spared = renewed.union(_parts_of(renewed, made, view))
        if self.all_but is not None:
            spared.update(key for key in (*made, *saved["nodes"]) if key.startswith(_SHARED))
        nodes = {
            key: self._without_old_values(key, change, made.get(key))
            for key, change in saved["nodes"].items()
            if key not in spared
        }
        assigned = {
            root: {name: v for name, v in values.items() if name not in self.attributes}
            for root, values in saved.get("assigned", {}).items()
            if root not in renewed
        }
        carried = {}
        for root in renewed.difference(self.replaced).intersection(saved["nodes"], made):
            change = saved["nodes"][root]
            carried[root] = _carried(change, made[root], type(view.roots[root]))
            nodes[root] = change | {"attributes": carried[root], "removed": []}
        state_dicts = {root: v for root, v in saved["state_dicts"].items() if root not in renewed}
        kept = {"nodes": nodes, "assigned": assigned, "state_dicts": state_dicts}
        return saved | kept | {"spared": spared, "carried": carried}

    def _all_others(self, view: View) -> Iterator[str]:
        if self.all_but is None:
            return
        for name, root in view.roots.items():
            kind = type(root)
            if kind.__name__ not in self.all_but and package_of(kind.__module__) != "berth":
                yield name

    def _without_old_values(self, key: str, change: Saved, made: Node | None) -> Saved:
        if made is None:
            return change
        first = change.get("first", {}).items()
        old = {name for name, value in first if value != made.attributes.get(name)}
        old.update(self.attributes if key == "the model" else (), self.caches.get(key, ()))
        return change | {
            "attributes": {k: v for k, v in change["attributes"].items() if k not in old}
        }


def _carried(change: Saved, made: Node, kind: type) -> Saved:
    """Choose the attributes that an object with other arguments gets back."""
    inherited = (base for base in kind.__mro__ if is_library(base.__module__))
    methods = own_code_from(kind, {name for base in inherited for name in vars(base)})
    built = {name for names in methods for name in names.stored}
    first, carried = change.get("first", {}), {}
    for name, value in change["attributes"].items():
        starts_alike = name in first and first[name] == made.attributes.get(name)
        # A flag may say that something has been built, which now it has not.
        is_count = starts_alike and is_number(value) and not isinstance(value, bool | np.bool_)
        is_given = name not in built and (starts_alike or made.attributes.get(name) is None)
        if is_count or (is_given and not is_library(kind.__module__)):
            carried[name] = value
    return carried


def own_code_from(kind: type, starts: Collection[str]) -> list[Names]:
    """List the names in the user's methods that these lead to, but for the constructor."""
    bases = (base for base in kind.__mro__ if not is_library(base.__module__))
    methods = [each for base in bases for each in methods_of(base) if each.__name__ != "__init__"]
    wanted, found = set(starts), []
    while reached := [each for each in methods if each.__name__ in wanted]:
        methods = [each for each in methods if each not in reached]
        found += [names_in(inspect.unwrap(each).__code__) for each in reached]
        wanted.update(name for names in found for name in names.attributes)
    return found


def is_number(value: object) -> bool:
    """Say whether a node's value is a plain number or a flag."""
    return isinstance(value, int | float | np.number | np.bool_)


def _parts_of(roots: Collection[str], made: Mapping[str, Node], view: View) -> Iterator[str]:
    """Yield the keys of the objects that those roots were made with."""
    seen = set(view.roots)
    waiting = [root for root in roots if root in made]
    while waiting:
        node = made[waiting.pop()]
        for key in links_in((*node.attributes.values(), *node.items)):
            if key in made and key not in seen and not key.startswith(_SHARED):
                seen.add(key)
                waiting.append(key)
                yield key


def links_in(value: object) -> Iterator[str]:
    """Yield the keys of the nodes that an encoded value holds."""
    if isinstance(value, tuple):
        for part in value:
            yield from links_in(part)
    elif isinstance(value, dict) and "node" in value:
        yield value["node"]
    elif isinstance(value, dict):
        yield from links_in(value.get("call"))
