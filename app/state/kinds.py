"""Sort objects into the kinds that a checkpoint can hold, and read each kind's contents."""

import array
import contextlib
import copyreg
import enum
import functools
import io
import os
import pickle
import random
import sys
import types
import weakref
import zlib
from collections import OrderedDict, defaultdict, deque
from typing import Any

import numpy as np

from .users_code import CONNECTIONS, OUTPUTS, TRANSPARENT, Ownership, package_of

SCALARS = frozenset({type(None), bool, int, float, str})
# The built-in classes that an object's class may be made from, and its kind then.
BASES: dict[type, str] = {
    object: "object",
    types.SimpleNamespace: "object",
    list: "list",
    deque: "deque",
    set: "set",
    dict: "dict",
    OrderedDict: "dict",
    defaultdict: "dict",
    random.Random.__base__: "random",  # type: ignore[dict-item]
    bytearray: "buffer",
    array.array: "buffer",
}
_PLAIN_STANDARD = (
    "abc",
    "argparse",
    "builtins",
    "collections",
    "queue",
    "random",
    "types",
    "typing",
)
# Their objects are values, which `__reduce__` describes wholly.
_VALUE_MODULES = ("datetime", "decimal", "fractions", "itertools", "operator", "pathlib", "uuid")
_VALUES: Any = (complex, range, slice, enum.Enum, np.dtype, np.generic)
_VALUES += (type(iter([0])), type(iter((0,))), type(iter(range(0))))
_NO_STATE = (
    *("_thread.lock", "_thread.RLock", "threading.Condition", "threading.Event", "os._Environ"),
    *("stable_baselines3.common.logger.", "stable_baselines3.common.monitor.ResultsWriter"),
    "torch.utils.tensorboard.",
)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_MOST_PICKLED = 2**28

Call = tuple[Any, tuple[Any, ...], Any]  # a function, its arguments, and a state to set


def is_inert(value: object) -> bool:
    """Say whether training can read no state from an object, as from a log or a lock."""
    if _has_inert_class(type(value)):  # type: ignore[arg-type]
        return True
    if isinstance(value, io.TextIOWrapper | io.BufferedWriter | io.FileIO):
        return value.closed or not value.readable() or value is sys.stdout or value is sys.stderr
    return value is os.environ


@functools.cache
def _has_inert_class(kind: type) -> bool:
    name = f"{kind.__module__}.{kind.__name__}"
    return package_of(name) in OUTPUTS or name.startswith(_NO_STATE)


def as_call(value: Any) -> Call | None:
    """Describe an immutable value as the call that makes it, or return None for any other."""
    kind = type(value)
    if kind is bytes:
        return bytes.fromhex, (value.hex(),), None
    if kind is frozenset:
        return frozenset, (tuple(sorted(value, key=repr)),), None
    if isinstance(value, tuple) and kind.__module__ != "torch.return_types":
        if hasattr(kind, "_fields"):
            return kind._make, (tuple(value),), None
        return kind, (tuple(value),), None
    if kind is functools.partial:
        return partial_of, (value.func, value.args, tuple(value.keywords.items())), None
    if kind is weakref.ref and value() is not None:
        return weakref.ref, (value(),), None
    if isinstance(value, types.MethodType):
        return _as_method(value)
    owner = getattr(value, "__self__", None) if kind.__name__.endswith("or_method") else None
    if owner is not None and not isinstance(owner, types.ModuleType):
        return getattr, (owner, value.__name__), None
    if kind.__module__ == "torch" and kind.__name__ == "dtype":
        return getattr, (sys.modules["torch"], str(value).removeprefix("torch.")), None
    is_device = kind.__module__ == "torch" and kind.__name__ == "device"
    if is_device or isinstance(value, _VALUES) or package_of(kind.__module__) in _VALUE_MODULES:
        with contextlib.suppress(TypeError):
            function, arguments, *rest = value.__reduce_ex__(2)
            return function, arguments, next(iter(rest), None)
    return None


def _as_method(method: types.MethodType) -> Call:
    owner, name = method.__self__, getattr(method, "__name__", "")
    shadowed = name in getattr(owner, "__dict__", ()) and not isinstance(owner, type)
    if not shadowed and getattr(owner, name, None) == method:
        return getattr, (owner, name), None
    return types.MethodType, (method.__func__, owner), None


def partial_of(function: Any, given: tuple[Any, ...], named: Any) -> Any:
    """Make a `functools.partial` from what `as_call` took out of one."""
    return functools.partial(function, *given, **dict(named))


def is_mutable_class(kind: type) -> bool:
    """Say whether a class's attributes can be set, as those of any written in Python can."""
    return bool(kind.__flags__ & _HEAP_TYPE and not kind.__flags__ & _IMMUTABLE_TYPE)


@functools.cache
def native_base(kind: type) -> type:
    """Return the nearest of a class's bases that is not written in Python."""
    for base in kind.__mro__:
        has_own_new = isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        if has_own_new or not is_mutable_class(base):
            return base
    return object


def kind_of(value: Any, ownership: Ownership) -> str:
    """Name the kind of a mutable object. That of one whose state cannot be read is "native"."""
    kind: Any = type(value)
    torch = sys.modules.get("torch")
    if isinstance(value, np.ndarray):
        return _kind_of_array(value)
    if torch and isinstance(value, torch.Tensor):
        dense = value.layout == torch.strided and not (value.is_meta or value.is_quantized)
        return "tensor" if dense else "native"
    if kind in (np.random.Generator, np.random.RandomState) or (torch and kind is torch.Generator):
        return "generator"
    if isinstance(value, type):
        return "class"
    if kind in (types.FunctionType, types.CellType):
        return str(kind.__name__)
    if kind is random.SystemRandom:
        return "native"
    if not (torch and isinstance(value, torch.nn.Module | torch.optim.Optimizer)):
        modules = {base.__module__ for base in kind.__mro__} - {"_random", "array"}
        known = (*TRANSPARENT, *_PLAIN_STANDARD)
        if not all(package_of(module) in known or ownership.owns(module) for module in modules):
            return "native"
    return BASES.get(native_base(kind), "native")


def _kind_of_array(value: np.ndarray) -> str:
    if type(value) is not np.ndarray:
        return "native"
    if value.dtype.hasobject:
        return "objects" if value.dtype.kind == "O" else "native"
    base = value.base
    is_view = type(base) is np.ndarray and base.flags.c_contiguous and not base.dtype.hasobject
    return "view" if is_view else "array"


def attributes_of(value: Any, kind: str) -> dict[str, Any]:
    """Return an object's attributes, those in slots too."""
    if kind == "cell":
        with contextlib.suppress(ValueError):  # it is empty
            return {"cell_contents": value.cell_contents}
        return {}
    if kind == "class":
        public = ((name, part) for name, part in vars(value).items() if not name.startswith("__"))
        data = ((name, part) for name, part in public if not hasattr(type(part), "__get__"))
        return {name: part for name, part in data if name != "_abc_impl"}
    found = {}
    with contextlib.suppress(AttributeError):
        found.update(object.__getattribute__(value, "__dict__"))
    for name in _further_attributes(value, kind):
        with contextlib.suppress(AttributeError):
            found[name] = object.__getattribute__(value, name)
    return found


def _further_attributes(value: Any, kind: str) -> list[str]:
    if kind == "function":
        return ["__defaults__", "__kwdefaults__"]
    if kind == "tensor":
        hooks = ["_backward_hooks", "_post_accumulate_grad_hooks"]
        used = [name for name in hooks if getattr(value, name, None)]
        return ["requires_grad", "grad", *used] if value.is_leaf else []
    if isinstance(value, defaultdict):
        return ["default_factory"]
    return list(copyreg._slotnames(type(value)))  # type: ignore[attr-defined]


def items_of(value: Any, kind: str) -> list[Any]:
    """Return what a container holds. For a dict, each is a key and its value."""
    if kind == "dict":
        base: Any = native_base(type(value))  # type: ignore[arg-type]
        return list(base.items(value))
    if kind in ("list", "deque", "set"):
        return list(native_base(type(value)).__iter__(value))  # type: ignore[arg-type, attr-defined]
    if kind == "objects":
        return list(value.flat)
    if kind == "function":
        return list(value.__closure__ or ())
    return [value.base] if kind == "view" else []


def bytes_of(value: Any, kind: str) -> np.ndarray:
    """Return the memory of an array, a tensor or a buffer, as bytes. It may not be a copy."""
    if kind == "tensor":
        dense = value.detach().resolve_conj().resolve_neg().cpu()
        flat = dense.reshape(-1)
        if flat.stride() != (1,):
            flat = flat.clone(memory_format=sys.modules["torch"].contiguous_format)
        data: np.ndarray = flat.view(sys.modules["torch"].uint8).numpy()
        return data
    if kind == "buffer":
        return np.frombuffer(bytes(value), np.uint8)
    return np.ascontiguousarray(value).reshape(-1).view(np.uint8)


def generator_state(value: Any) -> Any:
    """Return the state of one of Python's, NumPy's or torch's random generators."""
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.random.RandomState):
        return value.get_state(legacy=False)
    if isinstance(value, random.Random):
        return random.Random.getstate(value)
    return value.get_state().numpy()


def set_generator_state(value: Any, state: Any) -> None:
    """Put back what `generator_state` returned."""
    if isinstance(value, np.random.Generator):
        value.bit_generator.state = state
    elif isinstance(value, np.random.RandomState):
        value.set_state(state)
    elif isinstance(value, random.Random):
        random.Random.setstate(value, state)
    else:
        value.set_state(sys.modules["torch"].tensor(state))


def native_checksum(value: object) -> int | None:
    """Return a checksum of a native object's state, or None if it will not show that state."""
    if isinstance(value, np.memmap) and value.mode == "r":
        return zlib.crc32(repr((value.shape, value.dtype)).encode())
    file = _Checksum()
    pickler = _StatePickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.fast = True  # so that it does not depend on which strings are shared
    try:
        pickler.dump(value)
    except Exception:  # it is anyone's object, and may raise anything
        return None
    return file.value


class _StatePickler(pickle.Pickler):
    """Pickles for a checksum alone. It refuses what would pickle as a handle, or as a recipe."""

    def reducer_override(self, value: Any) -> Any:
        bases = type(value).__mro__
        if any(package_of(b.__module__) in CONNECTIONS or b.__name__ == "EzPickle" for b in bases):
            raise TypeError("its state is elsewhere")
        return NotImplemented


class _Checksum:
    def __init__(self) -> None:
        self.value = 0
        self._size = 0

    def write(self, data: Any) -> None:
        view = pickle.PickleBuffer(data).raw()
        self._size += len(view)
        if self._size > _MOST_PICKLED:
            raise ValueError("it is too large to look through")
        self.value = zlib.crc32(view, self.value)
