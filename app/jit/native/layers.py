"""Rules for the operators that are whole layers, losses and optimiser steps."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from .builder import Builder
from .functions import exp, expm1, log, sqrt
from .movement import Rule
from .pointwise import lerp
from .reductions import mean
from .values import NoRule, Value, converted, load, where

_Tensors = Sequence[Tensor]
_NO_REDUCTION, _MEAN, _SUM = range(3)  # torch's numbers for a loss's `reduction`
_LONGEST_SEQUENCE = 64  # beyond which torch's attention, which works in blocks, is as quick


def _affine(code: Builder, out: Tensor, bias: Tensor, left: Tensor, right: Tensor) -> None:
    code.product(out, left, right, bias)


def _layer_norm(
    code: Builder,
    outs: _Tensors,
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> None:
    out, means, scales = outs
    axes = range(-len(shape), 0)
    corner = [slice(None)] * (x.ndim - len(shape)) + [slice(1)] * len(shape)
    first = load(x[tuple(corner)])  # so that equal entries have an exact mean
    code.assign(means, first + load(mean(code, load(x) - first, x, axes)))
    centred = load(x) - load(means)
    code.assign(scales, 1 / sqrt(load(mean(code, centred * centred, x, axes)) + eps))
    y = centred * load(scales)
    if weight is not None:
        y *= load(weight)
    code.assign(out, y if bias is None else y + load(bias))


def _layer_norm_backward(
    code: Builder,
    outs: Sequence[Tensor | None],
    gradient: Tensor,
    x: Tensor,
    shape: Sequence[int],
    means: Tensor,
    scales: Tensor,
    weight: Tensor | None,
    *_: object,
) -> None:
    of_input, of_weight, of_bias = outs
    axes = range(-len(shape), 0)
    standard = (load(x) - load(means)) * load(scales)
    if of_weight is not None:
        code.assign(of_weight, load(gradient) * standard, "sum")
    if of_bias is not None:
        code.assign(of_bias, load(gradient), "sum")
    if of_input is not None:
        inner = load(gradient) if weight is None else load(gradient) * load(weight)
        shift = load(mean(code, inner, x, axes))
        slope = load(mean(code, inner * standard, x, axes))
        code.assign(of_input, (inner - shift - standard * slope) * load(scales))


def _attention_weights(
    code: Builder, query: Tensor, key: Tensor, is_causal: bool, scale: float
) -> tuple[Tensor, Value]:
    """Return the weights (batch, heads, queries, keys), and each query's logsumexp."""
    if query.shape[:2] != key.shape[:2] or max(query.shape[2], key.shape[2]) > _LONGEST_SEQUENCE:
        raise NoRule
    products = _product(code, query, key.mT)
    scores = load(products) * scale
    if is_causal:
        is_later = code.positions(key.shape[2]) > code.positions(query.shape[2], 1)
        scores = where(is_later, -math.inf, scores)
    scores = load(code.stored(scores))
    largest = load(code.reduced("max", scores, [-1]))
    sees_nothing = largest.eq(-math.inf)  # such a query's weights are zeros
    shift = where(sees_nothing, 0, largest)
    terms = load(code.stored(exp(scores - shift)))
    total = where(sees_nothing, 1, code.sum(terms, [-1]))
    return code.stored(terms / total), shift + log(total)


def _attention(
    code: Builder,
    outs: _Tensors,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> None:
    out, logsumexp = outs
    if dropout:
        raise NoRule
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    weights, logarithms = _attention_weights(code, query, key, is_causal, scale)
    code.assign(logsumexp.unsqueeze(-1), logarithms)
    code.product(out, weights, value)


def _attention_backward(
    code: Builder,
    outs: _Tensors,
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    dropout: float,
    is_causal: bool,
    *,
    scale: float | None = None,
) -> None:
    of_query, of_key, of_value = outs
    if dropout:
        raise NoRule
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    # From the rounded `logsumexp` they would not sum to 1, which large scores would magnify.
    weights, _ = _attention_weights(code, query, key, is_causal, scale)
    code.product(of_value, weights.mT, gradient)
    of_weights = load(_product(code, gradient, value.mT))
    expected = code.sum(load(weights) * of_weights, [-1])
    of_scores = code.stored(load(weights) * (of_weights - expected) * scale)
    code.product(of_query, of_scores, key)
    code.product(of_key, of_scores.mT, query)


def _product(code: Builder, left: Tensor, right: Tensor) -> Tensor:
    out = code.empty([*left.shape[:-1], right.shape[-1]])
    code.product(out, left, right)
    return out


def _smooth_l1(error: Value, beta: float = 1.0) -> Value:
    return where(abs(error) < beta, 0.5 * error * error / beta, abs(error) - 0.5 * beta)


def _smooth_l1_slope(error: Value, beta: float) -> Value:
    if not beta:
        raise NoRule
    return where(error <= -beta, -1, where(error >= beta, 1, error / beta))


def _loss(
    formula: Callable[..., Value],
    code: Builder,
    out: Tensor,
    x: Tensor,
    target: Tensor,
    reduction: int = _MEAN,
    *options: float,
) -> None:
    if x.shape != target.shape:
        raise NoRule
    losses = formula(converted(x, out.dtype) - converted(target, out.dtype), *options)
    if reduction == _MEAN:
        code.assign(out.view([1] * x.ndim), load(mean(code, losses, x, range(x.ndim))))
    else:
        code.assign(out, losses, "sum")


def _loss_backward(
    slope: Callable[..., Value],
    code: Builder,
    out: Tensor,
    gradient: Tensor,
    x: Tensor,
    target: Tensor,
    reduction: int,
    *options: float,
) -> None:
    if x.shape != target.shape:
        raise NoRule
    slopes = slope(converted(x, out.dtype) - converted(target, out.dtype), *options)
    share = 1 / x.numel() if reduction == _MEAN else 1.0
    code.assign(out, share * slopes * converted(gradient, out.dtype))


def _adam(
    is_decoupled: bool,
    code: Builder,
    _: object,
    *columns: _Tensors,
    lr: Tensor | float,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
) -> None:
    parameters, gradients, means, squares, _largest, steps = columns
    if amsgrad or maximize:
        raise NoRule
    rate = converted(lr, torch.float32)
    for run in zip(parameters, gradients, means, squares, steps, strict=True):
        weights, gradient, first, second, step = map(load, run)
        step_size = load(code.stored(rate / _debiasing(beta1, step)))
        scale = load(code.stored(1 / sqrt(_debiasing(beta2, step))))
        if weight_decay and is_decoupled:
            weights *= 1 - rate * weight_decay
        elif weight_decay:
            gradient += weights * weight_decay
        code.assign(first.tensor, lerp(first, gradient, 1 - beta1))
        code.assign(second.tensor, second * beta2 + (1 - beta2) * gradient * gradient)
        code.assign(run[0], weights - step_size * first / (sqrt(second) * scale + eps))


def _debiasing(beta: float, step: Value) -> Value:
    """Return 1 - beta^step. float32 holds the logarithm of 0.999 far better than 0.999 itself."""
    return -expm1(step * (math.log(beta) if beta else -math.inf))


RULES: dict[str, Rule] = {
    "_fused_adam": partial(_adam, False),
    "_fused_adamw": partial(_adam, True),
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward,
    "addmm": _affine,
    "baddbmm": _affine,
    "bmm": Builder.product,
    "mm": Builder.product,
    "mse_loss": partial(_loss, lambda error: error * error),
    "mse_loss_backward": partial(_loss_backward, lambda error: 2 * error),
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "smooth_l1_loss": partial(_loss, _smooth_l1),
    "smooth_l1_loss_backward": partial(_loss_backward, _smooth_l1_slope),
}
