"""Make live objects hold what their nodes say, in place wherever the object still exists."""

import array
import importlib
import logging
import sys
import types
from collections import defaultdict, deque
from collections.abc import Callable, Container, Mapping
from typing import Any

import numpy as np

from .aliases import make_alias
from .code import find, find_code, signature
from .graph import GLOBAL, NAMED, Node
from .kinds import attributes_of, items_of, kind_of, native_base, set_generator_state
from .users_code import Ownership

log = logging.getLogger(__name__)

_NOTHING: Any = object()


class _Missing(Exception):
    """A value can be neither found nor made in this process."""


class Rebuild:
    """Finds or makes an object for each node that some starting keys reach, and fills it.

    What cannot be had is left as it is. A comparison of checksums afterwards shows what that was.
    """

    def __init__(
        self,
        node_at: Callable[[str], Node | None],
        known: Mapping[str, object],
        anchors: Mapping[str, object],
        taken: Container[int],
        ownership: Ownership,
    ) -> None:
        """`known` are the objects that already stand for their keys.

        `taken` are the ids of others' objects, which must not be filled.
        """
        self.objects: dict[str, Any] = {}
        self._node_at, self._known, self._anchors = node_at, known, anchors
        self._ownership = ownership
        self._claimed = set(map(id, known.values()))
        self._taken = taken
        self._nodes: dict[str, Node] = {}
        self._made: set[str] = set()
        self._missing: set[str] = set()
        self._holders: dict[str, list[str]] = defaultdict(list)
        self._queue: deque[str] = deque()

    def gather(self, keys: list[str]) -> None:
        """Give an object to every node that these reach."""
        for key in keys:
            self._object(key)
        while self._queue:
            self._gather_parts(self._queue.popleft())
        # A new object is of no use without all its parts.
        missing = list(self._missing)
        for key in missing:
            broken = self._made.intersection(self._holders[key]) - self._missing
            self._missing |= broken
            missing += broken
        for key in self._missing:
            self.objects.pop(key, None)

    def fill(self, before: Mapping[str, Node], spared: Container[str] = ()) -> None:
        """Fill all objects but the `spared`. Only what differs from `before` is touched."""
        # Parts come before their holders, and objects before the sets and dicts that hash them.
        order = [key for key in reversed(self.objects) if key not in spared]
        order.sort(key=lambda key: self._nodes[key].kind in ("set", "dict"))
        for key in order:
            try:
                self._fill(key, None if key in self._made else before.get(key))
            except Exception:  # an object of the user's may refuse in any way
                log.debug("%s is not restored", self._nodes[key].label, exc_info=True)

    def decode(self, value: Any, live: Any = _NOTHING) -> Any:
        """Return the object that a value stands for. `live` is what is in its place now."""
        if isinstance(value, tuple):
            parts = zip(value, _parts(live, len(value)), strict=True)
            return tuple(self.decode(*pair) for pair in parts)
        if not isinstance(value, dict):
            return value
        [(form, content)] = value.items()
        if form == "node" and content in self.objects:
            return self.objects[content]
        if form == "anchor" and content in self._anchors:
            return self._anchors[content]
        if form == "inert" and type(live).__qualname__ == content:
            return live
        if form == "code":
            return _found(content)
        if form != "call":
            raise _Missing
        function, arguments, state = self.decode(content)
        made = function(*arguments)
        if state is not None:
            made.__setstate__(state)
        return made

    def _object(self, key: str, live: Any = _NOTHING) -> Any:
        if key in self.objects or key in self._missing:
            return self.objects.get(key, _NOTHING)
        try:
            if (node := self._node_at(key)) is None:
                raise _Missing
            self.objects[key] = self._find_or_make(key, node, live)
        except Exception:
            self._missing.add(key)
            return _NOTHING
        self._nodes[key] = node
        self._claimed.add(id(self.objects[key]))
        self._queue.append(key)
        return self.objects[key]

    def _find_or_make(self, key: str, node: Node, live: Any) -> Any:
        if key in self._known:
            return self._known[key]
        if key.startswith(NAMED):
            return _found(key.removeprefix(NAMED))
        if key.startswith(GLOBAL):
            return importlib.import_module(key.removeprefix(GLOBAL).partition(":")[0])
        kind = self._type_of(node)
        is_free = id(live) not in self._claimed and id(live) not in self._taken
        if live is not _NOTHING and is_free and self._fits(node, kind, live):
            return live
        self._made.add(key)
        if node.kind == "function":
            module = importlib.import_module(node.form[0])
            cells = tuple(self._object(cell["node"]) for cell in node.items)
            code = find_code(module, node.form[1])
            return types.FunctionType(code, vars(module), closure=cells)
        if node.kind == "alias":
            return make_alias(self._object(node.items[0]["node"]), node.form)
        if node.kind == "view":
            shape, dtype, offset, strides = node.form
            base = self._object(node.items[0]["node"])
            return np.ndarray(shape, _dtype(dtype), base, offset, strides)
        return _empty(node, kind)

    def _type_of(self, node: Node) -> Any:
        if node.type and "node" in node.type:
            self._object(node.type["node"])
        return self.decode(node.type)

    def _fits(self, node: Node, kind: type | None, live: Any) -> bool:
        """Say whether the object that is in a new node's place can stand for that node."""
        if kind_of(live, self._ownership) != node.kind:
            return False
        if node.kind == "native":
            return bool(type(live).__qualname__ == node.form)
        if node.kind == "function":
            return bool(signature(live.__code__) == node.form[1])
        if node.kind == "array":  # only one that looks into a library's memory
            return live.base is not None and live.shape == node.form[0] and live.flags.writeable
        if node.kind == "tensor":  # any other may share its memory
            return type(live) is kind and type(live).__name__ == "Parameter"
        if node.kind in ("view", "deque", "objects", "generator"):
            return False
        return kind in (None, type(live))

    def _gather_parts(self, key: str) -> None:
        node, thing = self._nodes[key], self.objects[key]
        made = key in self._made
        attributes = {} if made else _live_attributes(thing, node)
        for name, value in node.attributes.items():
            self._gather(key, value, attributes.get(name, _NOTHING))
        live_items = [_NOTHING] * len(node.items) if made else _live_items(thing, node)
        for value, live in zip(node.items, live_items, strict=True):
            self._gather(key, value, live)

    def _gather(self, holder: str, value: Any, live: Any) -> None:
        if isinstance(value, tuple):
            for pair in zip(value, _parts(live, len(value)), strict=True):
                self._gather(holder, *pair)
        elif isinstance(value, dict) and "node" in value:
            self._holders[value["node"]].append(holder)
            self._object(value["node"], live)
        elif isinstance(value, dict) and "call" in value:
            self._gather(holder, value["call"], _NOTHING)
        elif isinstance(value, dict) and holder in self._made:
            try:
                self.decode(value)
            except _Missing:
                self._missing.add(holder)

    def _fill(self, key: str, before: Node | None) -> None:
        node, thing = self._nodes[key], self.objects[key]
        if node.kind in ("native", "alias"):
            return
        differs = before is None or (before.form, before.checksum) != (node.form, node.checksum)
        if node.data is not None and differs:
            _fill_data(thing, node)
        live = _live_attributes(thing, node)
        for name in (before.attributes if before else live).keys() - node.attributes.keys():
            _remove_attribute(thing, name, node.kind)
        for name, value in node.attributes.items():
            if before is None or not is_same(value, before.attributes.get(name, _NOTHING)):
                try:
                    part = self.decode(value, live.get(name, _NOTHING))
                except _Missing:
                    continue
                _set_attribute(thing, name, part, node.kind)
        if before is None or not is_same(node.items, before.items):
            pairs = zip(node.items, _live_items(thing, node), strict=True)
            _fill_items(thing, node.kind, [self.decode(*pair) for pair in pairs])


def is_same(a: Any, b: Any) -> bool:
    """Compare two encoded values. 1 is not 1.0 here."""
    if isinstance(a, dict) and isinstance(b, dict):  # a link that was stored is a plain dict
        return a.keys() == b.keys() and all(is_same(a[form], b[form]) for form in a)
    if type(a) is not type(b):
        return False
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(is_same, a, b))
    return a is b or bool(a == b) or bool(a != a and b != b)


def _found(name: str) -> Any:
    try:
        return find(name)
    except (ImportError, AttributeError):
        raise _Missing from None


def _parts(live: Any, count: int) -> Any:
    return live if type(live) is tuple and len(live) == count else [_NOTHING] * count


def _live_attributes(thing: Any, node: Node) -> dict[str, Any]:
    if node.kind == "global":
        return {name: vars(thing)[name] for name in node.attributes if name in vars(thing)}
    return {} if node.kind == "native" else attributes_of(thing, node.kind)


def _live_items(thing: Any, node: Node) -> list[Any]:
    """Return what is now in the place of each of a node's items."""
    live = items_of(thing, node.kind)
    if node.kind == "dict":
        by_key = {pair[0]: pair for pair in live if isinstance(pair[0], str | int)}
        keys = (key if isinstance(key, str | int) else None for key, _ in node.items)
        return [by_key.get(key, _NOTHING) for key in keys]  # type: ignore[arg-type]
    return (live + [_NOTHING] * len(node.items))[: len(node.items)]


def _dtype(description: Any) -> Any:
    return np.lib.format.descr_to_dtype(description)


def _empty(node: Node, kind: Any) -> Any:
    """Make an object of the node's class and form, without running its constructor."""
    if node.kind in ("native", "class"):
        raise _Missing
    if node.kind == "cell":
        return types.CellType()
    if node.kind == "array":
        shape, dtype, fortran = node.form
        return np.empty(shape, _dtype(dtype), "F" if fortran else "C")
    if node.kind == "objects":
        return np.empty(node.form, object)
    if node.kind == "tensor":
        tensor = _tensor(node)
        return tensor if kind is type(tensor) else tensor._make_subclass(kind, tensor)
    if node.kind == "generator":
        if isinstance(node.data, dict):
            return kind(getattr(np.random, node.data["bit_generator"])())
        return kind(node.form)
    if issubclass(kind, array.array):
        return array.array.__new__(kind, node.form)
    base: Any = native_base(kind)
    thing = base.__new__(kind)
    if node.kind == "deque":
        deque.__init__(thing, (), node.form)
    return thing


def _tensor(node: Node) -> Any:
    torch = importlib.import_module("torch")
    shape, dtype, on_gpu = node.form
    flat = torch.empty(len(node.data), dtype=torch.uint8, device="cpu")
    flat.numpy()[:] = node.data
    device = "cuda" if on_gpu and torch.cuda.is_available() else "cpu"
    return flat.view(getattr(torch, dtype)).reshape(shape).to(device, copy=True)


def _fill_data(thing: Any, node: Node) -> None:
    if node.kind == "array":
        thing[...] = node.data.view(_dtype(node.form[1])).reshape(node.form[0])
    elif node.kind == "tensor":
        tensor = _tensor(node)
        if (thing.shape, thing.dtype) == (tensor.shape, tensor.dtype):
            thing.data.copy_(tensor)
        else:
            thing.data = tensor.to(thing.device)
    elif node.kind == "buffer":
        content = node.data.tobytes()
        thing[:] = array.array(node.form, content) if node.form else content
    else:
        set_generator_state(thing, node.data)


def _fill_items(thing: Any, kind: str, items: list[Any]) -> None:
    """Through the built-in class, since a subclass's methods may do more than store."""
    base: Any = native_base(type(thing))  # type: ignore[arg-type]
    if kind == "objects":
        for index, item in zip(np.ndindex(thing.shape), items, strict=True):
            thing[index] = item
    elif kind == "dict":
        base.clear(thing)
        for key, item in items:
            base.__setitem__(thing, key, item)
    elif kind in ("list", "deque", "set"):
        base.clear(thing)
        (base.update if kind == "set" else base.extend)(thing, items)


def _set_attribute(thing: Any, name: str, value: object, kind: str) -> None:
    if kind == "tensor" and name == "grad" and value is not None:
        thing.grad = sys.modules["torch"].as_tensor(value, device=thing.device)
    elif kind in ("class", "global", "cell", "function", "tensor"):
        setattr(thing, name, value)
    elif isinstance(getattr(type(thing), name, None), types.MemberDescriptorType):
        object.__setattr__(thing, name, value)
    else:
        vars(thing)[name] = value


def _remove_attribute(thing: Any, name: str, kind: str) -> None:
    if kind in ("class", "global", "cell", "function"):
        delattr(thing, name)
    elif name in getattr(thing, "__dict__", ()):
        del vars(thing)[name]
    elif kind != "tensor":
        object.__delattr__(thing, name)
