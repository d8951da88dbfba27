"""Find what lies behind a library's methods, and whether anything there has been patched.

Code of our own may stand in for those methods only while all of it is stock.
"""

import functools
import gc
import inspect
from collections.abc import Iterable, Iterator, Mapping, Set
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import NamedTuple

from torch import Tensor

from ..state.code import nested_code
from ..state.users_code import SB3, find_users_code, home_of, is_known, package_of

Namespace = Mapping[str, object]

# The functions that are followed into the functions that they call.
_FOLLOWED = (*SB3, "torch._tensor", "torch.optim.", "torch.nn.utils.")
_LIBRARIES = (*SB3, "torch")
_OPERATORS = [f"__{name}__" for name in ("add", "sub", "mul", "truediv", "neg", "pow", "getitem")]
_MISSING = object()


class Name(NamedTuple):
    """A name in the dict of an object, a class or a module. It need not have a value there."""

    namespace: Namespace
    name: str
    owner: str
    on_instance: bool = False

    def is_patched(self) -> bool:
        """Say whether its value is other than the library's own."""
        value = self.namespace.get(self.name, _MISSING)
        if value is _MISSING or self.on_instance:
            return value is not _MISSING
        function = getattr(value, "__func__", value)
        if isinstance(function, FunctionType):
            return not self._is_its_name(function) or find_users_code([function]) is not None
        if isinstance(function, BuiltinFunctionType):
            return not self._is_its_name(function)
        if value is functools.partial:  # the class, which a module has imported
            return False
        is_stand_in = package_of(home_of(value)) in ("functools", "unittest")
        return callable(value) and (is_stand_in or not is_known(home_of(value)))

    def _is_its_name(self, function: FunctionType | BuiltinFunctionType) -> bool:
        """One of a library's functions may have been put in the place of another."""
        return self.name.startswith("_") or function.__name__ in (
            self.name,
            f"_{self.name}",
            f"linalg_{self.name}",
        )


def names_behind(owner: object, methods: Iterable[str]) -> list[Name]:
    """List the methods, wherever they may be overridden, and all that they call by name."""
    found: dict[tuple[int, str], Name] = {}
    waiting = [name for method in methods for name in _definitions(owner, method)]
    while waiting:
        name = waiting.pop()
        key = id(name.namespace), name.name
        if key in found:
            continue
        found[key] = name
        value = name.namespace.get(name.name)
        function = inspect.unwrap(getattr(value, "__func__", value))  # type: ignore[arg-type]
        if isinstance(function, FunctionType) and home_of(function).startswith(_FOLLOWED):
            waiting += _named_by(function)
    return list(found.values())


def first_patch(names: Iterable[Name]) -> str | None:
    """Say which of them is patched, or return None."""
    patched = (f"{name.owner}.{name.name} is replaced" for name in names if name.is_patched())
    return next(patched, None)


def dict_of(owner: object) -> Namespace:
    """Return an object's own dict. For a class, `vars` gives a new and slower view each time."""
    namespace: Namespace = vars(owner)
    return gc.get_referents(namespace)[0] if isinstance(owner, type) else namespace


def named_globals(namespace: Namespace, names: Set[str]) -> Iterator[Name]:
    """Yield those of `names` that are in a module, or in the modules that they lead to."""
    modules = [namespace]
    for module in modules:
        for name in names & module.keys():
            yield Name(module, name, str(module["__name__"]))
            value = module[name]
            if isinstance(value, ModuleType) and not any(vars(value) is each for each in modules):
                modules.append(vars(value))


def _definitions(owner: object, method: str) -> Iterator[Name]:
    """The owner may be a class, whose subclasses' own methods are then no concern."""
    kind = owner if isinstance(owner, type) else type(owner)
    if owner is not kind:
        yield Name(vars(owner), method, kind.__name__, on_instance=True)
    for base in kind.__mro__:
        is_librarys = package_of(base.__module__) in _LIBRARIES
        if is_librarys or (owner is not kind and base is not object):
            yield Name(dict_of(base), method, base.__name__)


@functools.cache
def _names_in(code: CodeType) -> frozenset[str]:
    return frozenset(name for each in nested_code(code) for name in each.co_names)


def _named_by(function: FunctionType) -> Iterator[Name]:
    names = _names_in(function.__code__)
    for found in named_globals(function.__globals__, names):
        if found.namespace is function.__globals__ or not found.owner.startswith("torch._"):
            yield found
    of_tensors = dict_of(Tensor)
    for name in names:
        if callable(getattr(Tensor, name, None)) and not name.startswith("_"):
            yield Name(of_tensors, name, "Tensor")
    yield from (Name(of_tensors, name, "Tensor") for name in _OPERATORS)
