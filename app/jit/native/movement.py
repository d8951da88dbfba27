"""Rules for the operators that fill, copy, join and pick entries."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .builder import Builder
from .values import NoRule, Value, constant, converted, load, where

Rule = Callable[..., None]  # takes a `Builder`, the operation's result, and its arguments

# An index is compared with every position that it might name, up to so many.
_MOST_POSITIONS = 32


def _copy(code: Builder, out: Tensor, source: Tensor | float) -> None:
    code.assign(out, converted(source, out.dtype))


def _copy_each(code: Builder, _: object, outs: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for out, source in zip(outs, sources, strict=True):
        _copy(code, out, source)


def _cat(code: Builder, out: Tensor, parts: Sequence[Tensor], dim: int = 0) -> None:
    _copy_each(code, None, out.split_with_sizes([part.shape[dim] for part in parts], dim), parts)


def _stack(code: Builder, out: Tensor, parts: Sequence[Tensor], dim: int = 0) -> None:
    _copy_each(code, None, out.unbind(dim), parts)


def _where(code: Builder, out: Tensor, condition: Tensor, x: Tensor | float, y: Tensor) -> None:
    code.assign(out, where(load(condition), converted(x, out.dtype), converted(y, out.dtype)))


def _select_backward(
    code: Builder, out: Tensor, gradient: Tensor, _: object, dim: int, index: int
) -> None:
    _copy(code, out, 0)
    _copy(code, out.select(dim, index), gradient)


def _slice_backward(
    code: Builder,
    out: Tensor,
    gradient: Tensor,
    _: object,
    dim: int,
    start: int,
    end: int,
    step: int,
) -> None:
    _copy(code, out, 0)
    _copy(code, out.movedim(dim, 0)[start:end:step], gradient.movedim(dim, 0))


def _gather(code: Builder, out: Tensor, x: Tensor, dim: int, index: Tensor) -> None:
    """What is picked is the largest of it and the least numbers that stand for the others."""
    is_named = _names(code, x, dim, index)
    entries = load(_leading(x, dim, index).movedim(dim, -1).unsqueeze(-2))
    least = -torch.inf if x.is_floating_point() else -(2**63)
    code.assign(out.movedim(dim, -1).unsqueeze(-1), where(is_named, entries, least), "max")


def _scatter_add(
    code: Builder, out: Tensor, x: Tensor, dim: int, index: Tensor, more: Tensor
) -> None:
    is_named = _names(code, x, dim, index)
    if more.shape != index.shape or _leading(x, dim, index).shape != x.shape:
        raise NoRule
    added = code.sum(where(is_named, load(more.movedim(dim, -1).unsqueeze(-1)), 0), [-2])
    code.assign(_along_last(out, dim), load(_along_last(x, dim)) + added)


def _scatter(
    code: Builder, out: Tensor, x: Tensor, dim: int, index: Tensor, new: Tensor | float
) -> None:
    """With one index along `dim`, so that no two name the same entry."""
    is_named = _names(code, x, dim, index)
    if index.shape[dim] != 1 or _leading(x, dim, index).shape != x.shape:
        raise NoRule
    if isinstance(new, Tensor) and new.shape != index.shape:
        raise NoRule
    chosen = load(_along_last(new, dim)) if isinstance(new, Tensor) else constant(new, x.dtype)
    code.assign(_along_last(out, dim), where(is_named, chosen, load(_along_last(x, dim))))


def _names(code: Builder, x: Tensor, dim: int, index: Tensor) -> Value:
    """Check the indices. Return whether each names each position: (..., indices, positions)."""
    if not x.ndim or x.ndim != index.ndim or x.shape[dim] > _MOST_POSITIONS:
        raise NoRule
    indices = load(index.movedim(dim, -1).unsqueeze(-1)).to(torch.int64)
    code.refuse((indices < 0) | (indices >= x.shape[dim]))
    return indices.eq(code.positions(x.shape[dim]))


def _leading(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """On its other axes an index may be shorter than the tensor."""
    parts = [slice(size) for size in index.shape]
    parts[dim] = slice(None)
    return x[tuple(parts)]


def _along_last(x: Tensor, dim: int) -> Tensor:
    return x.movedim(dim, -1).unsqueeze(-2)


RULES: dict[str, Rule] = {
    "_foreach_copy": _copy_each,
    "_to_copy": _copy,
    "cat": _cat,
    "clone": _copy,
    "copy": lambda code, out, _, source: _copy(code, out, source),
    "fill": lambda code, out, _, number: _copy(code, out, number),
    "full": lambda code, out, _, number: _copy(code, out, number),
    "full_like": lambda code, out, _, number: _copy(code, out, number),
    "gather": _gather,
    "masked_fill": lambda code, out, x, mask, number: _where(code, out, mask, number, x),
    "new_zeros": lambda code, out, x, shape: _copy(code, out, 0),
    "ones": lambda code, out, _: _copy(code, out, 1),
    "ones_like": lambda code, out, _: _copy(code, out, 1),
    "scatter": _scatter,
    "scatter_add": _scatter_add,
    "select_backward": _select_backward,
    "slice_backward": _slice_backward,
    "stack": _stack,
    "where": _where,
    "zero": lambda code, out, _: _copy(code, out, 0),
    "zeros": lambda code, out, _: _copy(code, out, 0),
    "zeros_like": lambda code, out, _: _copy(code, out, 0),
}
