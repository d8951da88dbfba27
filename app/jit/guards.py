"""Quick checks that Python would still do what it did when it was recorded.

They are derived from the functions that ran: whatever those can read by name is guarded, in their
globals, and in the objects and classes that the networks lead to.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter, getitem, is_
from types import FunctionType, MethodType, ModuleType

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..state.kinds import is_mutable_class
from ..state.users_code import package_of
from .patches import Namespace, dict_of, named_globals
from .tracing import Trace

Attribute = tuple[object, str]  # an object, and the name of one of its attributes

Container = dict[object, object] | list[object] | tuple[object, ...]

_CALLED_UNNAMED = {"__call__", "__getattr__", "__getitem__", "__iter__"}
_NOT_READ = {"__class__", "__dict__", "__doc__", "__name__"}
# Empty ones are checked only thoroughly, or once torch has numbered a new hook.
_RARELY_FILLED = re.compile("_buffers|_parameters|_.*_hooks.*")
_CACHES = ("__slotnames__", "__annotations__")  # which Python adds to a class when it is asked
_INERT = (bool, bytes, float, int, str, type(None), ModuleType, torch.device, torch.dtype)
_code_and_defaults = attrgetter("__code__", "__defaults__", "__kwdefaults__")


@dataclass(frozen=True)
class _Size:
    """A dict or a list, as it was. A new key in an object's or a class's dict may be harmless."""

    label: str
    keys: frozenset[str]
    names: Collection[str] | None  # the keys that matter; None for a container, where all do


class Guards:
    """What some recordings depend on. The checks loop in C, since they run at every step."""

    def __init__(self) -> None:
        self._names: set[str] = set()  # that the traced functions may read, from any object
        self._absent: defaultdict[int, set[str]] = defaultdict(set)  # by the id of a dict
        self._unguarded: set[tuple[int, str]] = set()  # by the id of an object's dict
        self._copied: dict[int, object] = {}  # the containers that are compared with a copy
        self._known: set[tuple[int, object]] = set()
        # For each entry: where it is, its value, and its label. Some must be the very object.
        self._values = _Entries()
        self._identities = _Entries()
        self._numbers = _Entries()
        self._rare_values = _Entries()
        self._latest_hook = RemovableHandle.next_id
        self._sized: list[Collection[object]] = []
        self._sizes: list[int] = []
        self._about_sizes: list[_Size] = []
        self._objects: list[object] = []
        self._classes: list[type] = []
        self._functions: list[FunctionType] = []
        self._codes: list[object] = []
        self._conditions: list[tuple[Callable[[], bool], str]] = []
        self._orders = _Entries()  # the keys of dicts, since equal dicts may differ in their order

    def broken(self, *, thoroughly: bool = False) -> str | None:
        """Say what has changed, or return None. `thoroughly` also checks what rarely does."""
        try:
            if [*map(len, self._sized)] != self._sizes and (change := self._resized()):
                return change
            if not (self._values.are_equal() and self._identities.are_same()):
                return self._values.first_change() or self._identities.first_replaced()
            if not self._numbers.are_same() and (change := self._numbers.first_unlike()):
                return change
            if not self._orders.are_in_order():
                return "some modules were put in another order"
            if [*map(type, self._objects)] != self._classes:
                return "an object's class was changed"
            if thoroughly or self._latest_hook != RemovableHandle.next_id:
                self._latest_hook = RemovableHandle.next_id
                if not self._rare_values.are_equal():
                    return self._rare_values.first_change()
                if [*map(_code_and_defaults, self._functions)] != self._codes:
                    return "a function's code or defaults were replaced"
            for holds, change in self._conditions:
                if not holds():
                    return change
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
            return self._values.first_change() or "a part of the model was replaced"
        return None

    def broken_value(self) -> str | None:
        """Do as `broken` does, and sooner, for guards that have only exact values to check."""
        try:
            is_same = self._identities.are_same() and self._numbers.are_same()
        except LookupError:
            is_same = False
        return None if is_same and not (self._conditions or self._sized) else self.broken()

    def require(self, holds: Callable[[], bool], change: str) -> None:
        """Add a condition. `change` says what has happened if it fails."""
        self._conditions.append((holds, change))

    def watch(self, namespace: Namespace, name: str, owner: str) -> None:
        """Guard a name in a dict: its value, or that it has none."""
        if name in namespace:
            if self._is_new(namespace, name):  # not what it holds: libraries add to their lists
                self._values.add(namespace, name, namespace[name], f"{owner}.{name}")
        else:
            self._absent[id(namespace)].add(name)
            self.watch_size(namespace, owner, self._absent[id(namespace)])

    def ignore(self, attributes: Iterable[Attribute]) -> None:
        """Let these come, go and change."""
        self._unguarded.update((id(vars(owner)), name) for owner, name in attributes)

    def watch_exactly(self, holder: object, key: object, label: str) -> None:
        """Guard an entry of a dict or a list. Only an equal number or text may take its place."""
        if self._is_new(holder, (key, "exactly")):
            value = getitem(holder, key)  # type: ignore[call-overload]
            entries = self._numbers if type(value) in (float, int, str) else self._identities
            entries.add(holder, key, value, label)

    def watch_class(self, thing: object) -> None:
        """Guard which class an object has."""
        if self._is_new(thing, "class"):
            self._objects.append(thing)
            self._classes.append(type(thing))

    def watch_code(self, function: FunctionType) -> None:
        """Guard a function's code and defaults."""
        if self._is_new(function, "code"):
            self._functions.append(function)
            self._codes.append(_code_and_defaults(function))

    def watch_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Guard the tensors' memory, shapes, dtypes and `requires_grad`."""
        new = [tensor for tensor in tensors if self._is_new(tensor, "tensor")]
        if new:
            self.require(same_memory(new), "a tensor's memory was replaced")
            self.require(_same_kind(new), "a tensor was frozen, thawed or reshaped")

    def follow(
        self, roots: Iterable[object], trace: Trace, unguarded: Iterable[Attribute] = ()
    ) -> None:
        """Guard all that the trace's functions can read, from their globals and from `roots`."""
        names = trace.names() | _CALLED_UNNAMED
        if trace.codes is not None:  # constructors count only where it is known which ones ran
            names.add("__init__")
        self._names |= names
        if self._is_new(torch, "modes"):
            self.require(same_value(_count_modes), "torch was put in another mode")
        self.ignore(unguarded)
        waiting = [
            root for root in roots if not isinstance(root, nn.Module) or root in trace.modules
        ]
        for code, namespace in trace.functions.items():
            if package_of(namespace["__name__"]) != "berth":
                waiting += self._watch_globals(namespace, set(code.co_names), trace)
        visited: dict[int, object] = {}
        while waiting:
            thing = waiting.pop()
            if not isinstance(thing, _INERT) and id(thing) not in visited:
                visited[id(thing)] = thing
                waiting += self._watch_object(thing, names, trace)
        self.watch_tensors(each for each in visited.values() if isinstance(each, Tensor))

    def _watch_globals(self, namespace: Namespace, names: set[str], trace: Trace) -> list[object]:
        """Guard the names in a module, and in the modules that those name. Return their values."""
        found = []
        for module, name, owner, _ in named_globals(namespace, names - _NOT_READ):
            if not trace.leaves_out(module[name]):
                self._watch_value(module, name, f"{owner}.{name}")
                found.append(module[name])
        return found

    def _watch_object(self, thing: object, names: set[str], trace: Trace) -> Iterable[object]:
        """Guard one object, and return those that it leads to."""
        if isinstance(thing, dict | list | tuple):
            return self._watch_container(thing, names, trace)
        if isinstance(thing, MethodType):
            return thing.__self__, thing.__func__
        if isinstance(thing, functools.partial):
            return thing.func, thing.args, thing.keywords
        if isinstance(thing, classmethod | staticmethod):
            return [thing.__func__]
        if isinstance(thing, FunctionType):
            if thing.__code__ in trace.functions:
                self.watch_code(thing)
            return ()
        if isinstance(thing, type):
            if not is_mutable_class(thing):
                return ()
            return [*thing.__bases__, *self._watch_attributes(thing, names, trace)]
        if isinstance(thing, Tensor):
            return [type(thing)]
        is_ours = package_of(type(thing).__module__) == "berth" and not isinstance(thing, nn.Module)
        if is_ours or not hasattr(thing, "__dict__"):
            return ()
        self.watch_class(thing)
        return [type(thing), *self._watch_attributes(thing, names, trace)]

    def _watch_attributes(self, owner: object, names: set[str], trace: Trace) -> list[object]:
        namespace = dict_of(owner)
        label = (owner if isinstance(owner, type) else type(owner)).__name__
        self.watch_size(namespace, label, self._names)
        found = []
        for name in names & namespace.keys() - _NOT_READ:
            if (id(namespace), name) not in self._unguarded and not trace.leaves_out(
                namespace[name]
            ):
                self._watch_value(namespace, name, f"{label}.{name}")
                found.append(namespace[name])
        return found

    def _watch_container(self, held: Container, names: set[str], trace: Trace) -> list[object]:
        entries = list(held.items() if isinstance(held, dict) else enumerate(held))
        if not isinstance(held, tuple) and id(held) not in self._copied:
            self.watch_size(held, "a list of parameters", None)
            for key, _ in entries:
                self._watch_value(held, key, f"the parameter {key}")
        return [
            value
            for key, value in entries
            if not isinstance(value, nn.Module) or value in trace.modules or key in names
        ]

    def _watch_value(self, holder: object, key: object, label: str) -> None:
        if not self._is_new(holder, key):
            return
        value = getitem(holder, key)  # type: ignore[call-overload]
        if isinstance(value, Tensor | np.ndarray):
            self._identities.add(holder, key, value, label)
            return
        if isinstance(value, dict | list | set) and not _holds_arrays(value):
            self._copied[id(value)] = value
            if isinstance(value, dict) and len(value) > 1:
                self._orders.add(holder, key, list(value), label)
            value = dict(value) if isinstance(value, dict) and len(value) < 2 else value.copy()
            if not value and _RARELY_FILLED.fullmatch(str(key)):
                self._rare_values.add(holder, key, value, label)
                return
        self._values.add(holder, key, value, label)

    def watch_size(self, held: Collection[object], label: str, names: set[str] | None) -> None:
        """Notice new keys. `names` are those that matter, or None for a container, where all do."""
        if self._is_new(held, (len, id(names))):
            keys = frozenset(() if names is None else map(str, held))
            self._sized.append(held)
            self._sizes.append(len(held))
            self._about_sizes.append(_Size(label, keys, names))

    def _is_new(self, thing: object, aspect: object) -> bool:
        """The guards keep each such thing alive, so its id stays its own."""
        is_new = (id(thing), aspect) not in self._known
        self._known.add((id(thing), aspect))
        return is_new

    def _resized(self) -> str | None:
        """Say what was added or removed, or accept the new sizes if no function names it."""
        for index, (held, about) in enumerate(zip(self._sized, self._about_sizes, strict=True)):
            if len(held) == self._sizes[index]:
                continue
            if about.names is None:
                return f"{about.label} was changed"
            for name in about.keys.symmetric_difference(map(str, held)):
                is_read = name in about.names or (name.endswith("__") and name not in _CACHES)
                if is_read and (id(held), name) not in self._unguarded:
                    return f"{about.label}.{name} was replaced"
            self._sizes[index] = len(held)
        return None


class _Entries:
    """Values in dicts and lists, as columns."""

    def __init__(self) -> None:
        self._holders: list[object] = []
        self._keys: list[object] = []
        self._kept: list[object] = []
        self._labels: list[str] = []

    def add(self, holder: object, key: object, kept: object, label: str) -> None:
        self._holders.append(holder)
        self._keys.append(key)
        self._kept.append(kept)
        self._labels.append(label)

    def are_equal(self) -> bool:
        return [*map(getitem, self._holders, self._keys)] == self._kept  # type: ignore[arg-type]

    def are_in_order(self) -> bool:
        return [*map(list, map(getitem, self._holders, self._keys))] == self._kept  # type: ignore[arg-type]

    def are_same(self) -> bool:
        return all(map(is_, map(getitem, self._holders, self._keys), self._kept))  # type: ignore[arg-type]

    def first_replaced(self) -> str | None:
        now: Iterable[object] = map(getitem, self._holders, self._keys)  # type: ignore[arg-type]
        rows = zip(now, self._kept, self._labels, strict=True)
        return next((f"{label} was changed" for new, old, label in rows if new is not old), None)

    def first_unlike(self) -> str | None:
        """An equal value of the same type counts as the same."""
        now: Iterable[object] = map(getitem, self._holders, self._keys)  # type: ignore[arg-type]
        for new, old, label in zip(now, self._kept, self._labels, strict=True):
            if new is not old and (type(new) is not type(old) or new != old):
                return f"{label} was changed"
        return None

    def first_change(self) -> str | None:
        rows = zip(self._holders, self._keys, self._kept, self._labels, strict=True)
        for holder, key, kept, label in rows:
            try:
                value = getitem(holder, key)  # type: ignore[call-overload]
                if value is not kept and (isinstance(kept, Tensor) or value != kept):
                    return f"{label} was changed"
            except (LookupError, RuntimeError, TypeError, ValueError):
                return f"{label} was changed"
        return None


def _count_modes() -> tuple[int, int]:
    return torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()


def _holds_arrays(held: Iterable[object]) -> bool:
    values = held.values() if isinstance(held, dict) else held
    return any(isinstance(value, Tensor | np.ndarray) for value in values)


def same_value(read: Callable[[], object]) -> Callable[[], bool]:
    """Return a condition: that `read` returns what it does now."""
    kept = read()
    return lambda: bool(read() == kept)


def same_objects(read: Callable[[], Sequence[object]]) -> Callable[[], bool]:
    """Return a condition: that `read` returns the very objects that it does now."""
    kept = read()

    def holds() -> bool:
        found = read()
        return len(found) == len(kept) and all(map(is_, found, kept))

    return holds


def same_memory(tensors: Sequence[Tensor]) -> Callable[[], bool]:
    """Return a condition: that the tensors lie where they do now."""
    addresses = list(map(Tensor.data_ptr, tensors))
    alive = [tensor.data for tensor in tensors]  # or other memory could get the same address
    return lambda: alive is not None and [*map(Tensor.data_ptr, tensors)] == addresses


def _same_kind(tensors: Sequence[Tensor]) -> Callable[[], bool]:
    """Guard type, dtype, device, shape, strides and `requires_grad`, with torch.compile's check."""
    make = torch._C._dynamo.guards.TensorGuards
    kinds = make(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return functools.partial(kinds.check, *tensors)
