"""The attributes that a recorded function sets, such as a policy's latest distribution.

A replay leaves them alone. They are set, to objects of their real classes, only for code that may
look at them.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Transform
from torch.distributions.transforms import _InverseTransform
from torch.distributions.utils import lazy_property

from .guards import Attribute
from .tape import NotRecordable

Builder = Callable[[Sequence[Tensor]], object]  # makes a value again, around other tensors

_MISSING = object()
_CONTAINERS = (dict, list, tuple)
_PLAIN = (bool, float, int, str, type(None), torch.Size)


class Attributes:
    """The attributes, as they are now, of all the objects that some networks hold."""

    def __init__(self, roots: Iterable[object]) -> None:
        self._copies: dict[int, tuple[object, dict[str, object]]] = {}
        waiting = list(roots)
        while waiting:
            thing = waiting.pop()
            if isinstance(thing, _CONTAINERS):
                waiting += thing.values() if isinstance(thing, dict) else thing
            elif _is_object(thing) and id(thing) not in self._copies:
                self._copies[id(thing)] = thing, vars(thing).copy()
                waiting += vars(thing).values()

    def changed(self) -> list[Attribute]:
        """List the attributes that have been set since."""
        return [
            (owner, name)
            for owner, before in self._copies.values()
            for name, value in vars(owner).items()
            if before.get(name, _MISSING) is not value
        ]

    def restore(self) -> None:
        """Undo that."""
        for owner, before in self._copies.values():
            for name in vars(owner).keys() - before.keys():
                del vars(owner)[name]
            vars(owner).update(before)


class SideEffects:
    """The values that a call has left in some attributes."""

    def __init__(self, places: Sequence[Attribute]) -> None:
        self.places = places
        self.tensors: list[Tensor] = []
        self._builders = [self._builder(getattr(*place), place) for place in places]

    def repeat(self, tensors: Sequence[Tensor]) -> None:
        """Set the attributes again, with these in the place of its `tensors`."""
        for (owner, name), build in zip(self.places, self._builders, strict=True):
            setattr(owner, name, build(tensors))

    def _builder(self, value: object, place: Attribute) -> Builder:
        owner, name = place
        if isinstance(owner, nn.Module) or isinstance(value, _PLAIN):
            raise NotRecordable(f"{type(owner).__name__}.{name} is set on every call")
        if isinstance(value, Tensor):
            index = self._index_of(value)
            return lambda tensors: tensors[index]
        if type(value) in (list, tuple):
            sequence: Any = value
            parts = [self._part(part, place) for part in sequence]
            return lambda tensors: type(sequence)([build(tensors) for build in parts])
        if not (_is_object(value) or isinstance(value, Transform)) or isinstance(value, nn.Module):
            raise NotRecordable(f"{type(owner).__name__}.{name} is set to a {type(value).__name__}")
        kind = type(value)
        plain: dict[str, object] = {
            key: part for key, part in vars(value).items() if isinstance(part, _PLAIN)
        }
        if isinstance(value, Transform) and not isinstance(value, _InverseTransform):
            plain["_inv"] = None  # a cache, which leads back to the transform
        others = [
            (key, self._builder(part, place))
            for key, part in vars(value).items()
            if key not in plain and not _is_cached(value, key)
        ]

        def build_object(tensors: Sequence[Tensor]) -> object:
            built = object.__new__(kind)
            built.__dict__ = attributes = plain.copy()
            for key, build in others:
                attributes[key] = build(tensors)
            return built

        return build_object

    def _part(self, value: object, place: Attribute) -> Builder:
        return (lambda _: value) if isinstance(value, _PLAIN) else self._builder(value, place)

    def _index_of(self, tensor: Tensor) -> int:
        for index, known in enumerate(self.tensors):
            if known is tensor:
                return index
        self.tensors.append(tensor)
        return len(self.tensors) - 1


def differentiable(
    tensors: Sequence[Tensor],
    compute_again: Callable[[], Sequence[Tensor]],
    parameters: Sequence[Tensor],
) -> Sequence[Tensor]:
    """Return tensors with these values, whose gradients are those of `compute_again`'s results.

    It is called only if a gradient by the `parameters` is asked for.
    """
    results: Sequence[Tensor] = _Recomputed.apply(tensors, compute_again, *parameters)  # type: ignore[no-untyped-call]
    return results


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        tensors: Sequence[Tensor],
        compute_again: Callable[[], Sequence[Tensor]],
        *parameters: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.compute_again = compute_again
        ctx.parameters = parameters
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        with torch.enable_grad():
            pairs = zip(ctx.compute_again(), gradients, strict=True)
            used = [(t, grad) for t, grad in pairs if grad is not None and t.requires_grad]
        if not used:
            return (None,) * (2 + len(ctx.parameters))
        outputs, by_outputs = zip(*used, strict=True)
        twice = torch.is_grad_enabled()  # as for a penalty on a gradient
        found = torch.autograd.grad(
            outputs, ctx.parameters, by_outputs, create_graph=twice, allow_unused=True
        )
        return None, None, *found


def _is_object(thing: object) -> bool:
    if isinstance(thing, Tensor | type) or not hasattr(thing, "__dict__"):
        return False
    return isinstance(thing, nn.Module) or not callable(thing)


def _is_cached(owner: object, name: str) -> bool:
    """Say whether a distribution derives an attribute from its parameter when it is asked."""
    is_lazy = isinstance(inspect.getattr_static(type(owner), name, None), lazy_property)
    return is_lazy and vars(owner).get("_param", vars(owner)[name]) is not vars(owner)[name]


@contextlib.contextmanager
def holding(places: Sequence[Attribute], values: Sequence[object]) -> Iterator[None]:
    """Give the attributes these values within the block."""
    before = [getattr(*place) for place in places]
    try:
        for place, value in zip(places, values, strict=True):
            setattr(*place, value)
        yield
    finally:
        for place, value in zip(places, before, strict=True):
            setattr(*place, value)


def tensors_set_by(call: Callable[[], object], places: Sequence[Attribute]) -> list[Tensor]:
    """Return the tensors that a call leaves in the attributes, and put those back as they were."""
    with holding(places, [None] * len(places)):
        call()
        return SideEffects(places).tensors


def clear(places: Sequence[Attribute]) -> None:
    """Delete attributes that a call will set, so that reading what an earlier one left fails."""
    for owner, name in places:
        vars(owner).pop(name, None)
