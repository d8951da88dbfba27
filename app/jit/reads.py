"""The Python state that the user's code can reach by the names that it has used.

It is copied before that code can touch it. So a write is seen and undone, and the same places
become the guards of a recording.
"""

import functools
import types
import zlib
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from operator import is_
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..state.kinds import is_mutable_class
from ..state.users_code import home_of, is_known, package_of
from ..trees import Array
from .guards import Attribute, Guards, same_value
from .patches import dict_of
from .purity import CONSTANTS, is_pure_value

_OF_MODULES = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
# Python adds the first three by itself, and `Watch` the others.
_NOT_STATE = ("__annotations__", "__slotnames__", "__warningregistry__", "getattr", "hasattr")
_CODE = (type, types.BuiltinFunctionType, types.FunctionType, types.ModuleType)
_LARGEST = 10_000  # entries of an array or a container, which is compared at every step
_MISSING = object()


class Unusable(Exception):
    """The code names something whose state cannot be followed. The message is its name."""


class TooLarge(Unusable):
    """That is because of its size."""


class _Fields(MutableMapping[str, object]):
    """Attributes that no dict holds, by name: an object's slots, or a closure's cells."""

    def __init__(self, places: dict[str, tuple[object, str]]) -> None:
        self._places = places

    def __getitem__(self, name: str) -> object:
        try:
            return getattr(*self._places[name])
        except (AttributeError, ValueError):
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: object) -> None:
        setattr(*self._places[name], value)

    def __delitem__(self, name: str) -> None:
        delattr(*self._places[name])

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._places if self.get(name, _MISSING) is not _MISSING)

    def __len__(self) -> int:
        return sum(1 for _ in self)


@dataclass
class _Held:
    """A namespace or a container, with a copy of it."""

    holder: Any
    copy: Any
    label: str
    owner: object = None  # of a namespace, of which only the named entries are read
    # The keys that the code may have written, where that is known. Other threads may write others.
    names: set[str] | None = None
    is_read: bool = True  # by the user's code, and not only on a library's way to something

    def change(self) -> str | None:
        """Name what differs from the copy."""
        now = self.holder
        if self.names is not None:
            is_same = False
        elif isinstance(now, np.ndarray):
            is_same = now.tobytes() == self.copy.tobytes()
        elif isinstance(now, set):
            is_same = now == self.copy
        elif isinstance(now, list):
            is_same = len(now) == len(self.copy) and all(map(is_, now, self.copy))
        else:
            is_same = list(now) == list(self.copy)
            is_same = is_same and all(map(is_, now.values(), self.copy.values()))
        if is_same:
            return None
        if self.owner is None:
            return self.label
        keys = (key for key in self._changed_keys() if key not in _NOT_STATE)
        return next((f"{self.label}.{key}" for key in keys), None)

    def restore(self) -> None:
        if self.change() is None:
            return
        if isinstance(self.holder, np.ndarray):
            self.holder[...] = self.copy
        elif isinstance(self.holder, list):
            self.holder[:] = self.copy
        elif self.owner is None:
            self.holder.clear()
            self.holder.update(self.copy)
        else:
            for key in self._changed_keys():
                self._put_back(key)

    def _put_back(self, key: str) -> None:
        if isinstance(self.owner, type) and key in self.copy:
            setattr(self.owner, key, self.copy[key])
        elif isinstance(self.owner, type):
            delattr(self.owner, key)
        elif key in self.copy:
            self.holder[key] = self.copy[key]
        else:
            del self.holder[key]

    def _changed_keys(self) -> list[str]:
        keys = self.names if self.names is not None else {*self.holder, *self.copy}
        now = self.holder.get
        return sorted(k for k in keys if now(k, _MISSING) is not self.copy.get(k, _MISSING))


class Reads:
    """Grows as the code uses more names."""

    def __init__(self, roots: Iterable[object], transient: Sequence[object]) -> None:
        """A call may set the attributes of the `transient` objects, which `SideEffects` repeats."""
        self.names: set[str] = set()
        self.globals: set[str] = set()  # those of them that are no attributes: cells' too
        self.tensors: dict[int, Tensor] = {}
        self.objects: dict[int, object] = {}
        self.classes: dict[int, type] = {}  # those that the code has named
        self.functions: dict[types.CodeType, types.FunctionType] = {}
        self._roots: dict[int, tuple[object, bool]] = {id(root): (root, False) for root in roots}
        self._scopes: dict[int, tuple[MutableMapping[str, object], str, object]] = {}
        self._held: dict[int, _Held] = {}
        self._slots: dict[int, _Fields] = {}
        self._ran: dict[int, types.FunctionType] = {}
        self._transient = {id(vars(each)): vars(each).copy() for each in transient}
        self._before: list[tuple[Tensor, Tensor, bool]] = []
        self._of_libraries: set[str] = set()
        self._extent: tuple[int, ...] = ()  # of all that `extend` has started from

    def add_root(self, root: object) -> None:
        """Add what the code gets in another way, as by importing it."""
        self._roots[id(root)] = root, True

    def add_globals(self, namespace: dict[str, object]) -> None:
        """Add a module's, of a function that runs."""
        self._scopes[id(namespace)] = namespace, str(namespace.get("__name__")), namespace

    def add_function(self, function: types.FunctionType) -> None:
        """Add the closure and the defaults of a function that runs."""
        if id(function) in self._ran:
            return
        self._ran[id(function)] = function
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        closure = _Fields({name: (cell, "cell_contents") for name, cell in cells})
        if function.__closure__ and function.__code__.co_freevars != ("__class__",):
            self._scopes[id(closure)] = closure, function.__name__, function
        self.add_root(closure.get("__class__"))
        self.add_root(function.__defaults__)
        self.add_root(function.__kwdefaults__)

    def extend(self, of_libraries: set[str]) -> None:
        """Copy what `names` now lead to. It raises `Unusable`.

        The names that libraries' code has used lead to the objects that it may hand to the user's.
        """
        extent = (
            len(self.names) + len(self.globals),
            len(self._roots),
            len(self._scopes),
            len(of_libraries),
        )
        if extent == self._extent:
            return
        self._extent = extent
        self._of_libraries = of_libraries
        waiting = [(root, "a default", is_read) for root, is_read in self._roots.values()]
        for namespace, label, owner in self._scopes.values():
            copy = self._copy_of(namespace, label, owner)
            waiting += [(copy[name], name, True) for name in sorted(self.globals & copy.keys())]
        seen: dict[tuple[int, bool], object] = {}
        while waiting:
            thing, label, is_read = waiting.pop()
            if isinstance(thing, CONSTANTS) or (id(thing), is_read) in seen:
                continue
            seen[id(thing), is_read] = thing
            if is_pure_value(thing):
                waiting += self._inside(thing, label, is_read)
            elif is_read:
                raise Unusable(label)

    def written(self) -> str | None:
        """Name something that has changed since it was copied."""
        for key, held in self._held.items():
            if key not in self._transient and (change := held.change()):
                return change
        return None

    def restore(self) -> None:
        """Undo any such change, and those of the tensors."""
        for key, held in self._held.items():
            if key not in self._transient:
                held.restore()
        for tensor, value, requires_grad in self._before:
            if tensor.is_leaf:
                tensor.requires_grad_(requires_grad)
            if tensor.shape != value.shape:
                tensor.data = value
            elif not tensor.equal(value):
                tensor.data.copy_(value)

    def has_altered_a_tensor(self) -> bool:
        """Say whether one was frozen, thawed, reshaped or made part of a graph."""
        return any((t.requires_grad, t.shape) != (was, v.shape) for t, v, was in self._before)

    def guard(self, structure: Guards, unguarded: Sequence[Attribute]) -> Guards:
        """Return guards on the values that the code has read, which training itself may change.

        `structure` gains the rest: which attributes there are, modules' parts, and all code.
        """
        values = Guards()
        structure.ignore(unguarded)
        skipped = {(id(vars(owner)), name) for owner, name in unguarded}
        for held in self._held.values():
            if held.owner is not None:
                structure.watch_size(held.holder, held.label, self.names)
            elif held.is_read:
                _guard_whole(values, held)
            for key in self._read_keys(held):
                if (id(held.holder), key) not in skipped and key in held.holder:
                    guards = structure if _is_structure(held, key) else values
                    guards.watch_exactly(held.holder, key, f"{held.label}.{key}")
        for function in self._ran.values():
            structure.watch_code(function)
        for thing in self.objects.values():
            structure.watch_class(thing)
        structure.watch_tensors(self.tensors.values())
        return values

    def checksum(self) -> int:
        """Sum up the plain values that the code has read, in a way that any process repeats."""
        values: list[object] = []
        for held in self._held.values():
            if held.owner is not None or isinstance(held.copy, dict):
                values += map(held.copy.get, self._read_keys(held))
            elif held.is_read:
                values += [held.copy.tobytes()] if isinstance(held.copy, np.ndarray) else held.copy
        plain = (each for each in values if isinstance(each, bytes | float | int | np.number))
        return zlib.crc32(repr(sorted(map(repr, plain))).encode())

    def _read_keys(self, held: _Held) -> Iterable[Any]:
        if held.owner is None:
            return held.copy if held.is_read and isinstance(held.copy, dict) else ()
        if isinstance(held.owner, types.SimpleNamespace):  # whose `==` reads them all
            return list(held.copy)
        if isinstance(held.owner, type) and not is_known(home_of(held.owner)):
            # Python calls methods such as `__getitem__` without their names.
            return [key for key, value in held.copy.items() if key in self.names or callable(value)]
        return self.names.intersection(held.copy)

    def _inside(self, thing: Any, label: str, is_read: bool) -> list[tuple[object, str, bool]]:
        """Copy one thing, and list those that it leads to."""
        if isinstance(thing, types.ModuleType):
            return self._entries(vars(thing), thing.__name__, thing, by_libraries=False)
        if isinstance(thing, type):
            return self._of_class(thing, is_read)
        found = [(part, label, is_read) for part in self._parts(thing, label, is_read)]
        if isinstance(thing, types.FunctionType):
            self.functions[thing.__code__] = thing
            return self._entries(vars(thing), thing.__name__, thing) if is_read else []
        kind = type(thing)
        is_ours = package_of(kind.__module__) == "berth" and not isinstance(thing, nn.Module)
        if (is_ours and id(thing) not in self._roots) or not _has_attributes(thing):
            return found
        if not isinstance(thing, Tensor):
            self.objects[id(thing)] = thing
        found.append((kind, label, False))
        if hasattr(thing, "__dict__"):
            found += self._entries(vars(thing), kind.__name__, thing)
        if slots := _slots_of(kind):
            fields = _Fields({name: (thing, name) for name in slots})
            found += self._entries(self._slots.setdefault(id(thing), fields), kind.__name__, thing)
        return found + (self._of_module(thing) if isinstance(thing, nn.Module) else [])

    def _parts(self, thing: Any, label: str, is_read: bool) -> Iterable[object]:
        if isinstance(thing, Tensor):
            self._keep_tensor(thing)
        elif isinstance(thing, np.ndarray | dict | list | set | tuple | frozenset):
            return self._contents(thing, label, is_read)
        elif isinstance(thing, types.MethodType):
            return thing.__self__, thing.__func__
        elif isinstance(thing, types.BuiltinFunctionType | types.MethodWrapperType):
            return [] if isinstance(thing.__self__, types.ModuleType) else [thing.__self__]
        elif isinstance(thing, functools.partial):
            return thing.func, thing.args, thing.keywords
        elif isinstance(thing, classmethod | staticmethod):
            return [thing.__func__]
        elif isinstance(thing, property):
            return [thing.fget]
        return ()

    def _contents(self, thing: Any, label: str, is_read: bool) -> Iterable[object]:
        is_array = isinstance(thing, np.ndarray)
        if (thing.size if is_array else len(thing)) > _LARGEST:
            if is_read:
                raise TooLarge(label)
            return ()
        if isinstance(thing, tuple | frozenset):
            return thing
        if id(thing) not in self._held:
            copy = dict(thing) if isinstance(thing, dict) else thing.copy()
            self._held[id(thing)] = _Held(thing, copy, label, is_read=is_read)
        held = self._held[id(thing)]
        held.is_read |= is_read
        if isinstance(thing, dict):
            return [*held.copy, *held.copy.values()]
        return () if is_array else held.copy

    def _keep_tensor(self, tensor: Tensor) -> None:
        if id(tensor) not in self.tensors:
            self.tensors[id(tensor)] = tensor
            self._before.append((tensor, tensor.detach().clone(), tensor.requires_grad))

    def _of_class(self, kind: type, is_read: bool) -> list[tuple[object, str, bool]]:
        if is_read:
            self.classes[id(kind)] = kind
        if not is_mutable_class(kind) or kind is Tensor:
            return []
        found = self._entries(dict_of(kind), kind.__name__, kind, by_libraries=False)
        for value in vars(kind).values():
            if isinstance(value, types.FunctionType):
                self.functions[value.__code__] = value
        return found + [(base, kind.__name__, False) for base in kind.__bases__]

    def _of_module(self, module: nn.Module) -> list[tuple[object, str, bool]]:
        """The code may get at a module's parts without their names, as by `parameters()`."""
        label = type(module).__name__
        found: list[tuple[object, str, bool]] = []
        for name in _OF_MODULES:
            parts = vars(module)[name]
            found += [(part, label, False) for part in self._copy_of(parts, label, module).values()]
        return found + [(vars(module)[name], f"the hooks of {label}", False) for name in _HOOKS]

    def _copy_of(self, namespace: Any, label: str, owner: object) -> dict[str, object]:
        if id(namespace) not in self._held:
            entries = self._transient.get(id(namespace), namespace)
            names = None if isinstance(owner, nn.Module) else self.names
            self._held[id(namespace)] = _Held(namespace, dict(entries), label, owner, names)
        copy: dict[str, object] = self._held[id(namespace)].copy
        return copy

    def _entries(
        self, namespace: Any, label: str, owner: object, *, by_libraries: bool = True
    ) -> list[tuple[object, str, bool]]:
        """Copy a namespace, and list the values in it that are named."""
        copy = self._copy_of(namespace, label, owner)
        named = self.names & copy.keys()
        found = [(copy[name], f"{label}.{name}", True) for name in sorted(named)]
        others = self._of_libraries & copy.keys() if by_libraries else ()
        return found + [(copy[name], f"{label}.{name}", False) for name in others]


def _is_structure(held: _Held, key: object) -> bool:
    is_part = isinstance(held.owner, nn.Module) and held.holder is not vars(held.owner)
    return is_part or isinstance(held.copy[key], _CODE)


def _has_attributes(thing: object) -> bool:
    return is_mutable_class(type(thing)) or isinstance(thing, types.SimpleNamespace)


def _slots_of(kind: type) -> list[str]:
    bases = filter(is_mutable_class, kind.__mro__)
    members = (item for base in bases if "__slots__" in vars(base) for item in vars(base).items())
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


def _guard_whole(guards: Guards, held: _Held) -> None:
    change = f"{held.label} was changed"
    holder = held.holder
    read: Callable[[], object]
    if isinstance(holder, list):
        guards.watch_size(holder, held.label, None)
        for index in range(len(holder)):
            guards.watch_exactly(holder, index, held.label)
        return
    if isinstance(holder, np.ndarray):
        read = functools.partial(_array_contents, holder)
    else:
        read = functools.partial(list, holder)
    guards.require(same_value(read), change)


def _array_contents(array: Array) -> tuple[object, ...]:
    return array.shape, array.tobytes()
