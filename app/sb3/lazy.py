"""Copy from the device only what the user's code reads: SB3's attributes, and callbacks' locals."""

import copyreg
from collections.abc import Callable, Collection, Iterable
from typing import Any, ClassVar, SupportsIndex, TypeVar

T = TypeVar("T")

# By the id of each object whose latest state is on a device: what brings that to the host.
_fetchers: dict[int, Callable[[], None]] = {}


def fetch_on_use(owners: Iterable[object], fetch: Callable[[], None] | None) -> None:
    """Have `fetch` called before any `Fetched` attribute of these is used. None ends that."""
    for owner in owners:
        if fetch:
            _fetchers[id(owner)] = fetch
        else:
            _fetchers.pop(id(owner), None)


def fetch_for(owner: object) -> None:
    """Bring an object's `Fetched` attributes up to date."""
    if id(owner) in _fetchers:
        _fetchers[id(owner)]()


class Fetched:
    """A plain attribute, but for the `fetch_for` before each use."""

    def __set_name__(self, kind: type, name: str) -> None:
        self._name = name

    def __get__(self, owner: object, kind: type | None = None) -> Any:
        if _fetchers:
            fetch_for(owner)
        try:
            return owner.__dict__[self._name]
        except (AttributeError, KeyError):
            raise AttributeError(self._name) from None

    def __set__(self, owner: object, value: object) -> None:
        if _fetchers:
            fetch_for(owner)
        owner.__dict__[self._name] = value

    def __delete__(self, owner: object) -> None:
        fetch_for(owner)
        del owner.__dict__[self._name]


class Movable:
    """A subclass of one of SB3's classes, whose state can move to a device. It pickles as SB3's."""

    stock_class: ClassVar[type]

    def stock_state(self) -> dict[str, Any]:
        """Return the attributes that SB3's class would pickle."""
        raise NotImplementedError

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        make = copyreg._reconstructor  # type: ignore[attr-defined]
        return make, (self.stock_class, object, None), self.stock_state()


def as_movable(thing: T, kinds: Iterable[type[Movable]]) -> T:
    """Return an object of that one of `kinds` which stands for its class, or else itself."""
    for kind in kinds:
        if kind.stock_class is type(thing):
            movable: Any = object.__new__(kind)
            movable.__dict__ = vars(thing)
            return movable  # type: ignore[no-any-return]
    return thing


def stock_class_of(thing: object) -> type:
    """Return an object's class, or the one of SB3's that it stands for."""
    return thing.stock_class if isinstance(thing, Movable) else type(thing)


class LazyLocals(dict[str, Any]):
    """Callbacks' `locals`, in which some values are made only if one of them is read."""

    _pending: Callable[[], dict[str, Any]] | None = None
    _keys: Collection[str] = ()

    def offer(self, keys: Collection[str], make: Callable[[], dict[str, Any]]) -> None:
        """Have `make` supply the values of these keys, should anyone ask."""
        self._keys = keys
        self._pending = make

    def fill(self, key: object = None) -> None:
        """Make the values that were offered, unless `key` is none of them."""
        make = self._pending
        if make and (key is None or key in self._keys):
            self._pending = None
            self.update(make())


def _filling_first(name: str, *, by_key: bool) -> Callable[..., Any]:
    def method(self: LazyLocals, *arguments: Any) -> Any:
        self.fill(arguments[0] if by_key else None)
        return getattr(dict, name)(self, *arguments)

    return method


for _name in ("__getitem__", "__setitem__", "__contains__", "get", "pop", "setdefault"):
    setattr(LazyLocals, _name, _filling_first(_name, by_key=True))
for _name in ("__iter__", "__len__", "__repr__", "__or__", "keys", "values", "items", "copy"):
    setattr(LazyLocals, _name, _filling_first(_name, by_key=False))
