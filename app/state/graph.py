"""Walk from some objects to all that they can reach, and describe each as plain data.

Each mutable object becomes a `Node` with a key. The key follows from the way to the object, so the
same code gives the same keys in any process. What a node holds is written as:

    a number, a text, None, or a tuple of these forms    itself
    {"node": key}                                        another mutable object
    {"anchor": name}                                     an object that something else saves
    {"code": name}                                       a library's module, class or function
    {"call": (function, arguments, state)}               any other immutable value
    {"inert": class}                                     a log or a lock, which is left as it is
"""

import hashlib
import random
import sys
import types
import zlib
from collections import Counter, deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .aliases import alias_form, aliases
from .code import name_of, names_in, nested_code, signature
from .kinds import (
    SCALARS,
    as_call,
    attributes_of,
    bytes_of,
    generator_state,
    is_inert,
    items_of,
    kind_of,
    native_checksum,
)
from .unseen import cache_has_state, files_read
from .users_code import Ownership

NAMED, GLOBAL = "named ", "global "  # how the keys start of what is found again by its name
NEW = "+"  # and of what was not there at the first walk
_SETTING_UP = ("__init__", "__post_init__")
_BY_COMPUTED_NAME = {"getattr", "setattr", "globals", "vars"}
_NOT_IN_TRAINING = ("__del__", "__repr__", "close", "render")
_CACHES = ("low_repr", "high_repr")  # a Box fills them in when it is printed or unpickled
_DRAWS = ("random", "rand", "randn", "randint", "randperm", "rand_like", "randn_like", "normal")


class Link(dict[str, str]):
    """The form of a value that stands for another object. Checksums do not tell links apart."""

    def __repr__(self) -> str:
        return "None" if "inert" in self else "link"


@dataclass(frozen=True)
class View:
    """Where a walk starts, and what it leaves to others."""

    roots: Mapping[str, object]  # by a name that is the same in every process
    anchors: Mapping[str, object] = field(default_factory=dict)  # never looked into
    skipped: Mapping[int, Collection[str]] = field(default_factory=dict)  # attributes, by id
    hollow: Collection[int] = ()  # ids of tensors whose numbers are saved by other means


@dataclass
class Node:
    """One object's own contents."""

    kind: str
    label: str  # for people: the attribute by which it was first reached
    type: Any = None
    attributes: dict[str, Any] = field(default_factory=dict)
    items: list[Any] = field(default_factory=list)
    form: Any = None  # what else makes one: a shape, a limit, a function's code
    data: Any = None  # an array's bytes, or a generator's state
    checksum: int | None = 0  # of `data`, or of a native object; None if that cannot be had


class Graph:
    """The objects that a view's roots reach, as they are now."""

    def __init__(
        self,
        view: View,
        ownership: Ownership,
        origins: Mapping[int, str] | None = None,
        neighbours: Mapping[int, str] | None = None,
        *,
        follows_code: bool = True,
    ) -> None:
        """`origins` are the keys that objects had in a first walk, which they keep.

        `neighbours` are anchors too, unless they have an origin.
        """
        self.nodes: dict[str, Node] = {}
        self.objects: dict[str, Any] = {}
        self.outside: set[str] = set()  # modules in use that may keep state of their own
        self.unseen: set[str] = set()  # the files and caches in which that code has kept state
        self.used_names: set[str] = set()  # the attributes and globals that the user's code names
        self.draws = False  # whether that code draws from the global generators
        self._view, self._ownership, self._follows_code = view, ownership, follows_code
        self._origins, self._neighbours = origins, neighbours or {}
        self._anchors = {id(thing): name for name, thing in anchors_of(view).items()}
        self._keys: dict[int, str] = {}
        self._read_code: set[types.CodeType] = set()
        self._queue: deque[str] = deque()
        self._made_once = {base for root in view.roots.values() for base in type(root).__mro__}
        for name, root in view.roots.items():
            kind = kind_of(root, ownership)
            self._add(name, root, "object" if kind == "native" else kind, type(root).__name__)
        while self._queue:
            self._read(self._queue.popleft())
        if origins is not None:
            self._link_aliases()

    def is_top(self, key: str) -> bool:
        """Say whether a node is found by its name, so that each attribute has its own label."""
        return key in self._view.roots or key.startswith((NAMED, GLOBAL))

    def checksums(self) -> dict[str, int]:
        """Return a checksum of all that is under each label."""
        sums: Counter[str] = Counter({self.nodes[name].label: 0 for name in self._view.roots})
        for key, node in self.nodes.items():
            if self.is_top(key):
                for name, value in node.attributes.items():
                    sums[f"{node.label}.{name}"] += _crc(value)
                continue
            if node.kind == "view" and not node.form[2]:  # as unpickling makes of a whole array
                continue
            items = sorted(map(repr, node.items)) if node.kind in ("set", "dict") else node.items
            form = None if node.kind == "tensor" else node.form  # it may move to another device
            attributes = sorted(pair for pair in node.attributes.items() if pair[1] is not None)
            sums[node.label] += _crc((attributes, items, form, node.checksum))
        return dict(sums)

    def _link_aliases(self) -> None:
        """Describe as such what training has made as a window on another object's memory."""
        kinds = ("array", "tensor")
        memory = {key: self.objects[key] for key, node in self.nodes.items() if node.kind in kinds}
        new = {
            key: key.startswith(NEW) and type(thing).__name__ in ("ndarray", "Tensor")
            for key, thing in memory.items()
        }
        for key, owner, offset in aliases(memory, new) if any(new.values()) else ():
            form, label = alias_form(memory[key], offset), self.nodes[key].label
            self.nodes[key] = Node("alias", label, items=[Link(node=owner)], form=form)

    def _add(self, key: str, thing: object, kind: str, label: str) -> None:
        self.nodes[key], self.objects[key] = Node(kind, label), thing
        if kind != "global":
            self._keys[id(thing)] = key
        self._queue.append(key)

    def _read(self, key: str) -> None:
        node, thing = self.nodes[key], self.objects[key]
        if node.kind == "native":
            node.form, node.checksum = type(thing).__qualname__, native_checksum(thing)
            return
        known = self._origins is None or id(thing) in self._origins or self.is_top(key)
        hollow = known and id(thing) in self._view.hollow
        skipped = {*self._view.skipped.get(id(thing), ())} if known else set()
        if node.kind == "global":
            name = key.rpartition(":")[2]
            attributes = {name: vars(thing)[name]} if name in vars(thing) else {}
        else:
            attributes = attributes_of(thing, node.kind)
        for name, value in attributes.items():
            if name not in skipped and name not in _CACHES and not (hollow and name == "grad"):
                label = f"{node.label}.{name}" if self.is_top(key) else node.label
                node.attributes[name] = self._encode(value, f"{key}.{name}", label)
        node.items = items_of(thing, node.kind)
        if not SCALARS.issuperset(map(type, node.items)):
            places = enumerate(node.items)
            node.items = [self._encode(item, f"{key}[{n}]", node.label) for n, item in places]
        if node.kind == "class":
            self._follow_class(thing, key)
        elif node.kind == "function":
            node.form = thing.__globals__.get("__name__"), signature(thing.__code__)
            self._follow_function(thing)
        elif node.kind not in ("cell", "global"):
            node.type = self._encode(type(thing), f"{key} class", node.label)
            _read_contents(node, thing, hollow)

    def _encode(self, value: Any, way: str, label: str) -> Any:
        kind = type(value)
        if kind in SCALARS:
            return value
        if kind is tuple:
            if SCALARS.issuperset(map(type, value)):
                return value
            return tuple(self._encode(part, f"{way}[{n}]", label) for n, part in enumerate(value))
        if id(value) in self._keys:
            return Link(node=self._keys[id(value)])
        if isinstance(value, np.generic) and value.dtype.kind in "biufU":
            return value
        origin = (self._origins or {}).get(id(value))
        anchor = self._anchors.get(id(value)) or (not origin and self._neighbours.get(id(value)))
        if anchor:
            return Link(anchor=anchor)
        if is_inert(value):
            return Link(inert=kind.__qualname__)
        if call := as_call(value):
            return {"call": self._encode(call, way, label)}
        is_code = callable(value) or isinstance(value, types.ModuleType)
        if is_code and (name := _safely(name_of, value)):
            if isinstance(value, types.ModuleType) and not way.startswith(GLOBAL):
                self._add_whole(value)  # it is used under some other name
            return self._encode_code(value, name)
        key = origin or self._new_key(way)
        self._add(key, value, kind_of(value, self._ownership), label)
        return Link(node=key)

    def _encode_code(self, value: Any, name: str) -> Any:
        module = name.partition(":")[0]
        if self._ownership.is_outside(module):
            self.outside.add(module)
        if self._follows_code and self._ownership.owns(module):
            if isinstance(value, type | types.FunctionType):
                self._add(NAMED + name, value, kind_of(value, self._ownership), value.__name__)
                return Link(node=NAMED + name)
            if wrapped := getattr(value, "__wrapped__", None) or getattr(value, "py_func", None):
                self._follow_function(wrapped)
                if cache_has_state(value):
                    self.unseen.add(f"the cache of {value.__name__}")
        return {"code": name}

    def _new_key(self, way: str) -> str:
        """The keys of a first walk differ from all later ones, so that no two objects share one."""
        digest = hashlib.blake2s(way.encode(errors="replace"), digest_size=8).hexdigest()
        return digest if self._origins is None else NEW + digest

    def _follow_class(self, kind: type, key: str) -> None:
        for number, base in enumerate(kind.__bases__):
            self._encode(base, f"{key} base {number}", kind.__name__)
        for name, member in vars(kind).items():
            parts = [getattr(member, part, None) for part in ("__func__", "fget", "fset", "func")]
            for function in (member, *parts) if hasattr(type(member), "__get__") else ():
                is_setup = name in _SETTING_UP and kind in self._made_once
                if not is_setup and name not in _NOT_IN_TRAINING:
                    self._follow_function(function)

    def _follow_function(self, function: Any) -> None:
        """Add the globals that a function of the user's names, and note what else it can reach."""
        if wrapped := getattr(function, "__wrapped__", None):
            self._follow_function(wrapped)
        if not (self._follows_code and isinstance(function, types.FunctionType)):
            return
        scope, code = function.__globals__, function.__code__
        if code in self._read_code or not self._ownership.owns(scope.get("__name__")):
            return
        if code.co_filename.startswith("<"):  # such as a dataclass's own methods
            return
        self._read_code.add(code)
        names = names_in(code)
        self.used_names.update(names.attributes, names.globals)
        self.unseen.update(files_read[each] for each in nested_code(code) if each in files_read)
        computes_names = not _BY_COMPUTED_NAME.isdisjoint(names.globals)
        for first, second in names.chains:
            home = getattr(scope.get(first), "__name__", None)
            in_library = home in ("numpy", "torch") and second in _DRAWS
            self.draws |= in_library or home in ("random", "numpy.random")
        modules = [sys.modules[name] for name in names.imports if name in sys.modules]
        modules += [v for v in map(scope.get, names.globals) if isinstance(v, types.ModuleType)]
        if (own := sys.modules.get(scope["__name__"])) and vars(own) is scope:
            self._add_globals(own, names.globals)
            if "globals" in names.globals:
                self._add_whole(own)
        for module in modules:
            if self._ownership.is_outside(module.__name__):
                self.outside.add(module.__name__)
            elif self._ownership.owns(module.__name__):
                self._add_globals(module, names.attributes)
                if computes_names:
                    self._add_whole(module)
                inner = [vars(module).get(name) for name in names.attributes]
                new = (m for m in inner if isinstance(m, types.ModuleType) and m not in modules)
                modules.extend(new)
        # A default that is a list or a dict is one way to keep state between calls.
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        closes = set(code.co_freevars) - {"__class__"}
        if closes or vars(function) or not SCALARS.issuperset(map(type, defaults)):
            self._encode(function, f"{scope['__name__']} {signature(code)}", function.__qualname__)

    def _add_whole(self, module: types.ModuleType) -> None:
        """Add all the data and the code that a module of the user's defines."""
        if self._follows_code and self._ownership.owns(module.__name__):
            named = vars(module).items()
            values = ((k, v) for k, v in named if not isinstance(v, types.ModuleType))
            own = (k for k, v in values if not callable(v) or _home(v) == module.__name__)
            self._add_globals(module, list(own))

    def _add_globals(self, module: types.ModuleType, names: Collection[str]) -> None:
        for name in names:
            key = f"{GLOBAL}{module.__name__}:{name}"
            if key not in self.nodes and not name.startswith("__"):
                self._add(key, module, "global", module.__name__)


def anchors_of(view: View) -> dict[str, object]:
    """Return a view's anchors, with the global generators, which a checkpoint holds by itself."""
    return {
        "Python's generator": random.random.__self__,  # type: ignore[attr-defined]
        "NumPy's generator": np.random.random.__self__,  # type: ignore[attr-defined]
        **view.anchors,
    }


def _read_contents(node: Node, thing: Any, hollow: bool) -> None:
    if node.kind == "deque":
        node.form = thing.maxlen
    elif node.kind == "objects":
        node.form = thing.shape
    elif node.kind == "view":
        offset = thing.ctypes.data - thing.base.ctypes.data
        node.form = thing.shape, _dtype_of(thing), offset, thing.strides
    elif node.kind in ("generator", "random"):
        node.form = getattr(getattr(thing, "device", None), "type", None)
        node.data = generator_state(thing)
        node.checksum = native_checksum(node.data)
    elif node.kind in ("array", "tensor", "buffer") and not hollow:
        node.form = _form_of(thing, node.kind)
        node.data = bytes_of(thing, node.kind)
        node.checksum = zlib.crc32(node.data.data)


def _form_of(thing: Any, kind: str) -> Any:
    if kind == "array":
        return thing.shape, _dtype_of(thing), np.isfortran(thing)
    if kind == "tensor":
        return tuple(thing.shape), str(thing.dtype).removeprefix("torch."), thing.is_cuda
    return getattr(thing, "typecode", None)


def _dtype_of(array: np.ndarray) -> Any:
    return np.lib.format.dtype_to_descr(array.dtype)


def _home(code: object) -> object:
    return getattr(code, "__module__", None)


def _safely(function: Any, value: object) -> Any:
    try:
        return function(value)
    except Exception:  # it reads attributes of anyone's object, which may raise anything
        return None


def _crc(value: object) -> int:
    return zlib.crc32(repr(value).encode(errors="replace"))
