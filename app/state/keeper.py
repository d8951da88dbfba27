"""Save what has changed in some objects since they were made, and restore it in fresh ones."""

import contextlib
import weakref
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from ..errors import RequestError, describe
from .graph import GLOBAL, NAMED, NEW, Graph, Node, View, anchors_of
from .rebuild import Rebuild, is_same
from .renewal import is_number
from .users_code import Ownership, package_of

Saved = dict[str, Any]  # plain values and arrays, as a checkpoint holds them

# A fresh array of up to this size is copied, since the first reset of a resume may write to it.
_MOST_COPIED = 2**20
_AS_MADE = {"as made": True}  # stands for a value of a dict that has not changed
_NOTES = ("removed", "first")  # what a change says beyond a node's own fields
_FILE_FACTS = {"getsize", "getmtime", "st_size", "st_mtime"}


class Neighbours:
    """The objects of the keepers in one process, so that what they share is shared again.

    What one keeper had from the start is an anchor for the others. What training has made is saved
    by each that holds it, since a resume may put them into different processes.
    """

    def __init__(self) -> None:
        self.objects: dict[str, object] = {}  # by name
        self.originals: dict[int, str] = {}  # the names, by id
        self.made: dict[int, str] = {}
        self._of: dict[str, list[str]] = {}  # the names that each keeper has added

    def add(self, keeper: str, objects: Mapping[str, object]) -> None:
        """Note the objects that a keeper saves, by their keys."""
        for key, thing in objects.items():
            if not key.startswith((NAMED, GLOBAL)):
                name = f"{keeper}/{key}"
                self.objects[name] = thing
                (self.made if key.startswith(NEW) else self.originals).setdefault(id(thing), name)
                self._of.setdefault(keeper, []).append(name)

    def drop(self, keeper: str) -> None:
        """Forget one keeper's objects."""
        for name in self._of.pop(keeper, ()):
            key = id(self.objects.pop(name, None))
            for names in (self.originals, self.made):
                if names.get(key) == name:
                    del names[key]

    def clear(self) -> None:
        """Forget them all."""
        for keeper in list(self._of):
            self.drop(keeper)


class Keeper:
    """Saves and restores all that some objects can reach. Make it as soon as they have been made.

    A resume makes them by the same code, so what is still as it was made is left out.
    """

    def __init__(
        self, name: str, view: Callable[[], View], neighbours: Neighbours | None = None
    ) -> None:
        self._name, self._view, self._neighbours = name, view, neighbours
        first = view()
        classes = (base for root in first.roots.values() for base in type(root).__mro__)
        self._ownership = Ownership({package_of(each.__module__) for each in classes})
        self._failure: Exception | None = None
        try:
            made = Graph(first, self._ownership)
        except Exception as error:  # they are anyone's objects, and may raise anything
            made, self._failure = Graph(View({}), self._ownership), error
        self._made = {key: _kept(node, _MOST_COPIED) for key, node in made.nodes.items()}
        self._originals = {key: _reference(made, key) for key in made.nodes}
        self._remade: set[tuple[str, int | None]] = set()

    def originals(self) -> dict[str, object]:
        """Return the objects that were there at the start and still exist, by key."""
        found = {key: reference() for key, reference in self._originals.items()}
        return {key: thing for key, thing in found.items() if thing is not None}

    def started(self) -> None:
        """Note the native objects that starting has made, since a resume makes those too."""
        with contextlib.suppress(Exception):  # `save` will say why
            natives = (node for node in self._walk().nodes.values() if node.kind == "native")
            self._remade = {(node.label, node.checksum) for node in natives}

    def save(self) -> Saved:
        """Copy the state. It never raises, so that no object can cost a run its checkpoint.

        `unsaved` names what has changed and is not in the copy, and `unknown` what may have.
        """
        saved = nothing_saved()
        try:
            saved |= self._changes(self._walk())
        except Exception as error:
            saved["unsaved"] = [f"the attributes of {self._name} ({describe(error)})"]
        saved["state_dicts"], problems = state_dicts(self._view())
        saved["unsaved"] += problems
        return saved

    def restore(self, saved: Saved) -> None:
        """Put back what `save` copied, as far as that can be done."""
        view = self._view()
        if resizing := saved.get("resizing"):
            saved = resizing.applied_to(saved, self._made, state_dicts(view)[0])
        if renewal := saved.get("renewal"):
            saved = renewal.applied_to(saved, self._made, view)
        assign(view, saved)
        if self._failure or not saved["checksums"]:
            return
        now = self._walk()
        others = self._neighbours or Neighbours()
        anchors = ChainMap(anchors_of(view), others.objects)
        shared = saved["shared"].items()
        known = {key: others.objects[name] for key, name in shared if name in others.objects}
        known |= self.originals() | dict(view.roots)
        taken = ChainMap(
            dict.fromkeys(map(id, view.anchors.values()), ""), others.originals, others.made
        )
        rebuild = Rebuild(partial(self._node, saved=saved), known, anchors, taken, self._ownership)
        named = [key for key in (*self._made, *saved["nodes"]) if now.is_top(key)]
        rebuild.gather([*view.roots, *named])
        keys = {id(thing): key for key, thing in now.objects.items()}
        before = {
            key: now.nodes[at]
            for key, thing in rebuild.objects.items()
            if (at := key if key.startswith(GLOBAL) else keys.get(id(thing))) in now.nodes
        }
        comparable = {key: _comparable(node, now, rebuild) for key, node in before.items()}
        rebuild.fill(comparable, saved.get("spared", ()))
        for root, attributes in saved.get("carried", {}).items():
            for name, value in attributes.items():
                with contextlib.suppress(Exception):  # it may have a part that cannot be made
                    setattr(view.roots[root], name, rebuild.decode(value))
        if self._neighbours:
            self._neighbours.add(self._name, rebuild.objects)

    def _walk(self) -> Graph:
        if self._failure:
            raise self._failure
        origins = {id(thing): key for key, thing in self.originals().items()}
        names = None
        if self._neighbours:
            self._neighbours.drop(self._name)
            names = self._neighbours.originals
        return Graph(self._view(), self._ownership, origins, names)

    def _changes(self, graph: Graph) -> Saved:
        nodes, changed, unsaved, unknown = {}, set(), set(), set()
        for key, node in graph.nodes.items():
            made = self._made.get(key)
            if node.checksum is None:
                unknown.add(node.label)
            if (change := _change(node, made)) is None:
                continue
            nodes[key] = change
            if graph.is_top(key):
                changed |= {f"{node.label}.{name}" for name in change["attributes"]}
                continue
            changed.add(node.label)
            cannot_be_made = node.kind == "native" or (node.kind == "class" and made is None)
            if cannot_be_made and (node.label, node.checksum) not in self._remade:
                unsaved.add(node.label)
        shared = {}
        if self._neighbours:
            made_ids = ((key, id(graph.objects[key])) for key in nodes if key.startswith(NEW))
            names = self._neighbours.made
            shared = {key: names[at] for key, at in made_ids if at in names}
            self._neighbours.add(self._name, graph.objects)
        outside = set(map(package_of, graph.outside))
        if "write" in graph.used_names and graph.used_names & _FILE_FACTS:
            outside.add("the files that it writes")
        outside |= graph.unseen
        return {
            "nodes": nodes,
            "shared": shared,
            "checksums": graph.checksums(),
            "changed": sorted(changed),
            "unsaved": sorted(unsaved - unknown - _in_state_dicts(self._view())),
            "unknown": sorted(unknown),
            "outside": sorted(outside),
            "draws": graph.draws,
        }

    def _node(self, key: str, saved: Saved) -> Node | None:
        """Join what a checkpoint says of an object with what it held when it was made here."""
        made, change = self._made.get(key), saved["nodes"].get(key)
        if change is None:
            return made
        node = Node(**{name: part for name, part in change.items() if name not in _NOTES})
        if made is None:
            return node
        kept = {k: v for k, v in made.attributes.items() if k not in change["removed"]}
        node.attributes = kept | node.attributes
        if node.kind == "dict":
            values = _by_key(made)
            pairs = ((k, values.get(k, v) if v == _AS_MADE else v) for k, v in node.items)
            node.items = [(k, v) for k, v in pairs if v != _AS_MADE]
        if node.data is None:
            node.data, node.checksum = made.data, made.checksum
        return node


def nothing_saved() -> Saved:
    """Return what `save` would for no objects."""
    labels: Saved = {"changed": [], "unsaved": [], "unknown": [], "outside": []}
    return {"nodes": {}, "shared": {}, "state_dicts": {}, "checksums": {}, "draws": False, **labels}


def differing(saved: Saved, now: Saved) -> list[str]:
    """Name what is not as it was in a checkpoint, from a `save` that was made after `restore`."""
    before, after = saved["checksums"], now["checksums"]
    labels = before | after if before else ()
    return [label for label in labels if before.get(label, 0) != after.get(label, 0)]


def state_dicts(view: View) -> tuple[Saved, list[str]]:
    """Copy the `state_dict()` of each root that has one, and say which could not be copied."""
    copies, problems = {}, []
    for name, root in view.roots.items():
        if not callable(getattr(type(root), "state_dict", None)):  # a wrapper may forward names
            continue
        try:
            if not hasattr(type(root), "load_state_dict"):
                raise TypeError("there is no load_state_dict(state) to go with it")
            copies[name] = copy_value(root.state_dict())  # type: ignore[attr-defined]
        except Exception as error:
            problems.append(f"{type(root).__name__}.state_dict() ({describe(error)})")
    return copies, problems


def _in_state_dicts(view: View) -> set[str]:
    """Label the attributes that a `state_dict` reads. A resume checks that they came back."""
    labels: set[str] = set()
    for kind in map(type, view.roots.values()):
        if code := getattr(getattr(kind, "state_dict", None), "__code__", None):
            labels.update(f"{kind.__name__}.{name}" for name in code.co_names)
    return labels


def assign(view: View, saved: Saved) -> None:
    """Set the attributes that `saved` lists by their dotted names, and load its `state_dicts`."""
    for name, root in view.roots.items():
        for dotted, copy in saved.get("assigned", {}).get(name, {}).items():
            path, _, last = dotted.rpartition(".")
            setattr(attrgetter(path)(root) if path else root, last, value_of(copy))
        if (copy := saved["state_dicts"].get(name)) is None:
            continue
        try:
            root.load_state_dict(value_of(copy))  # type: ignore[attr-defined]
        except Exception as error:
            raise RequestError(
                f"{type(root).__name__}.load_state_dict cannot take the checkpoint's state "
                f"({describe(error)}). Make it take what its state_dict() returned then."
            ) from None


def copy_value(value: object) -> Saved:
    """Copy a value whole, into a checkpoint's form, or raise `TypeError`."""
    graph = Graph(View({"": [value]}), Ownership(), follows_code=False)
    for node in graph.nodes.values():
        if node.kind in ("native", "class"):
            raise TypeError(f"it holds a {node.form or 'local class'}, which is not plain data")
    return {key: vars(_kept(node)) for key, node in graph.nodes.items()}


def value_of(copy: Any) -> Any:
    """Undo `copy_value`, into fresh objects. A number or a text stands for itself."""
    if not isinstance(copy, dict):
        return copy
    holder: list[object] = []
    anchors = anchors_of(View({}))
    rebuild = Rebuild(lambda key: Node(**copy[key]), {"": holder}, anchors, (), Ownership())
    rebuild.gather([""])
    rebuild.fill({})
    if not holder:
        raise ValueError("a class or a function in it can no longer be found")
    return holder[0]


def _change(node: Node, made: Node | None) -> Saved | None:
    """Return a node as a checkpoint holds it, without what is as it was made; None if all is."""
    if made is None:
        return vars(_kept(node)) if node.kind != "global" or node.attributes else None
    earlier = made.attributes
    attributes = {
        name: value
        for name, value in node.attributes.items()
        if name not in earlier or not is_same(value, earlier[name])
    }
    removed = [name for name in earlier if name not in node.attributes]
    same_data = (node.form, node.checksum) == (made.form, made.checksum)
    if same_data and not attributes and not removed and is_same(node.items, made.items):
        return None
    items = node.items
    if node.kind == "dict":
        values = _by_key(made)
        items = [(k, _AS_MADE if _is_in(values, k, v) else v) for k, v in node.items]
    data = None if same_data else node.data
    first = {name: earlier[name] for name in attributes if is_number(earlier.get(name))}
    change = vars(_kept(replace(node, attributes=attributes, items=items, data=data)))
    return change | {"removed": removed, "first": first}


def _by_key(node: Node) -> dict[Any, Any]:
    return {key: value for key, value in node.items if type(key) in (str, int)}


def _is_in(values: Mapping[Any, Any], key: object, value: object) -> bool:
    return type(key) in (str, int) and key in values and is_same(values[key], value)


def _kept(node: Node, most: float = float("inf")) -> Node:
    """Detach a node from its object's memory. More than `most` bytes are dropped instead."""
    if not isinstance(node.data, np.ndarray):
        return node
    return replace(node, data=node.data.copy() if node.data.nbytes <= most else None)


def _reference(graph: Graph, key: str) -> Callable[[], object]:
    """A native object is not kept alive, since it may hold a port or a simulator."""
    thing = graph.objects[key]
    if graph.nodes[key].kind == "native":
        with contextlib.suppress(TypeError):
            return weakref.ref(thing)
    return lambda: thing


def _comparable(node: Node, now: Graph, rebuild: Rebuild) -> Node:
    """Make a live node's links compare as equal only where they lead to the restored object."""

    def checked(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(checked, value))
        if isinstance(value, dict) and "call" in value:
            return {"call": checked(value["call"])}
        if isinstance(value, dict) and "node" in value:
            key = value["node"]
            return value if rebuild.objects.get(key) is now.objects[key] else {"other": key}
        return value

    attributes = {name: checked(value) for name, value in node.attributes.items()}
    return replace(node, attributes=attributes, items=list(map(checked, node.items)))


def names_of(labels: Iterable[str]) -> str:
    """List a few labels for people."""
    distinct = list(dict.fromkeys(labels))
    more = f" and {len(distinct) - 5} more" if len(distinct) > 5 else ""
    return f"{', '.join(distinct[:5])}{more}"
