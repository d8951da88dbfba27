"""Rules for the operators that work along axes."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from .builder import Builder
from .functions import exp, log, sqrt
from .movement import Rule
from .values import NoRule, Value, converted, load, where

Dims = Sequence[int] | int | None


def mean(code: Builder, value: Value, like: Tensor, axes: Sequence[int]) -> Tensor:
    """Return the means along some axes, which stay as ones, of a value with the shape of `like`."""
    return code.stored(code.sum(value, axes) / math.prod(like.shape[axis] for axis in axes))


def _axes(x: Tensor, dims: Dims) -> list[int]:
    """No dims at all mean every axis."""
    if isinstance(dims, Tensor):  # it is the overload for two tensors
        raise NoRule
    chosen = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return sorted(dim % x.ndim for dim in chosen) if x.ndim else []


def _kept(out: Tensor, x: Tensor, axes: Sequence[int]) -> Tensor:
    """View a reduction's result with the axes that it has dropped."""
    for axis in axes if out.ndim < x.ndim else ():
        out = out.unsqueeze(axis)
    return out


def _reduce(
    reduction: str, code: Builder, out: Tensor, x: Tensor, dims: Dims = None, _: bool = False
) -> None:
    code.assign(_kept(out, x, _axes(x, dims)), converted(x, out.dtype), reduction)


def _all_or_any(
    reduction: str, code: Builder, out: Tensor, x: Tensor, dim: int | None = None, _: bool = False
) -> None:
    if not isinstance(dim, int | None):  # for these an empty list means no axis
        raise NoRule
    code.assign(_kept(out, x, _axes(x, dim)), converted(x, torch.bool), reduction)


def _mean(code: Builder, out: Tensor, x: Tensor, dims: Dims = None, _: bool = False) -> None:
    axes = _axes(x, dims)
    code.assign(_kept(out, x, axes), load(mean(code, converted(x, out.dtype), x, axes)))


def _extreme(
    reduction: str,
    code: Builder,
    outs: Tensor | Sequence[Tensor],
    x: Tensor,
    dim: int | None = None,
    _: bool = False,
) -> None:
    if isinstance(outs, Tensor):
        _reduce(reduction, code, outs, x, dim)
    else:
        _reduce(reduction, code, outs[0], x, dim)
        _place_of(reduction, code, outs[1], x, dim)


def _place_of(
    reduction: str, code: Builder, out: Tensor, x: Tensor, dim: int | None = None, _: bool = False
) -> None:
    """Find the first NaN, or else the first of the extremes."""
    axes = _axes(x, dim)
    if len(axes) != 1:
        raise NoRule
    size = x.shape[axes[0]]
    is_found = load(x).eq(load(code.reduced(reduction, load(x), axes))) | load(x).isnan()
    positions = code.positions(size, x.ndim - 1 - axes[0])
    code.assign(_kept(out, x, axes), where(is_found, positions, size), "min")


def _norm(
    code: Builder, out: Tensor, x: Tensor, order: float = 2, dims: Dims = None, _: bool = False
) -> None:
    if order != 2 or x.numel() == out.numel():  # torch then takes no square, which may overflow
        raise NoRule
    axes = _axes(x, dims)
    entries = converted(x, out.dtype)
    code.assign(_kept(out, x, axes), sqrt(code.sum(entries * entries, axes)))


def _logsumexp(code: Builder, out: Tensor, x: Tensor, dims: Dims, _: bool = False) -> None:
    axes = _axes(x, dims)
    entries = converted(x, out.dtype)
    largest = load(code.reduced("max", entries, axes))
    shift = where(abs(largest).eq(math.inf), 0, largest)  # or two infinities would make a NaN
    code.assign(_kept(out, x, axes), log(code.sum(exp(entries - shift), axes)) + shift)


def _softmax_terms(code: Builder, x: Tensor, axes: Sequence[int]) -> tuple[Value, Value, Value]:
    """Return the largest entries, the exponential of each entry less that, and their sums."""
    largest = load(code.reduced("max", load(x), axes))
    terms = load(code.stored(exp(load(x) - largest)))
    return largest, terms, code.sum(terms, axes)


def _softmax(code: Builder, out: Tensor, x: Tensor, dim: int, _: bool) -> None:
    _largest, terms, total = _softmax_terms(code, x, _axes(x, dim))
    code.assign(out, terms / total)


def _log_softmax(code: Builder, out: Tensor, x: Tensor, dim: int, _: bool) -> None:
    largest, _terms, total = _softmax_terms(code, x, _axes(x, dim))
    code.assign(out, load(x) - largest - load(code.stored(log(total))))


def _softmax_backward(
    code: Builder, out: Tensor, gradient: Tensor, y: Tensor, dim: int, _: object
) -> None:
    expected = code.sum(load(gradient) * load(y), _axes(y, dim))
    code.assign(out, (load(gradient) - expected) * load(y))


def _log_softmax_backward(
    code: Builder, out: Tensor, gradient: Tensor, y: Tensor, dim: int, _: object
) -> None:
    code.assign(out, load(gradient) - exp(load(y)) * code.sum(load(gradient), _axes(y, dim)))


RULES: dict[str, Rule] = {
    "_log_softmax": _log_softmax,
    "_log_softmax_backward_data": _log_softmax_backward,
    "_softmax": _softmax,
    "_softmax_backward_data": _softmax_backward,
    "all": partial(_all_or_any, "min"),
    "amax": partial(_reduce, "max"),
    "amin": partial(_reduce, "min"),
    "any": partial(_all_or_any, "max"),
    "argmax": partial(_place_of, "max"),
    "argmin": partial(_place_of, "min"),
    "dot": lambda code, out, x, y: code.assign(out, load(x) * load(y), "sum"),
    "linalg_vector_norm": _norm,
    "logsumexp": _logsumexp,
    "max": partial(_extreme, "max"),
    "mean": _mean,
    "min": partial(_extreme, "min"),
    "sum": partial(_reduce, "sum"),
}
