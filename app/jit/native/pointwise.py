"""Rules for the operators that work entry by entry.

Each formula takes the operator's arguments, with its tensors in the dtype that it computes in.
"""

import math
from collections.abc import Callable

from .functions import erf, exp, expm1, log, log1p, sigmoid, sqrt, tanh
from .values import NoRule, Operand, Value, as_value, maximum, minimum, where

Formula = Callable[..., Value]

_POWERS: dict[float, Formula] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: sqrt,
    -0.5: lambda x: 1 / sqrt(x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}
_GELU_SLOPE = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715


def lerp(start: Value, end: Value, weight: Operand) -> Value:
    """Go from the nearer end, as torch does, so that a weight of 1 gives `end` exactly."""
    if not isinstance(weight, Value) and abs(weight) < 0.5:
        return (end - start).apply("fmuladd", weight, start)
    share = as_value(weight, start.dtype)
    is_near = abs(share) < 0.5
    return (end - start).apply(
        "fmuladd", where(is_near, share, share - 1), where(is_near, start, end)
    )


def _scaled(x: Operand, factor: float, like: Value) -> Value:
    value = as_value(x, like.dtype)
    return value if factor == 1 else value * factor


def _power(x: Value, exponent: Operand) -> Value:
    if not isinstance(x, Value) or isinstance(exponent, Value) or exponent not in _POWERS:
        raise NoRule
    return _POWERS[exponent](x)


def _clamp(x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    raised = x if low is None else maximum(x, low)
    return raised if high is None else minimum(raised, high)


def _sign(x: Value) -> Value:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    return where(x >= 0, x * scale, expm1(x * input_scale) * (alpha * scale))


def _elu_backward(
    gradient: Value, alpha: float, scale: float, input_scale: float, is_result: bool, x: Value
) -> Value:
    grown = x + alpha * scale if is_result else exp(x * input_scale) * (alpha * scale)
    return where(x > 0, gradient * scale, gradient * input_scale * grown)


def _gelu(x: Value, *, approximate: str = "none") -> Value:
    return 0.5 * x * (1 + _gelu_gate(x, approximate))


def _gelu_gate(x: Value, approximate: str) -> Value:
    if approximate == "tanh":
        return tanh(_GELU_SLOPE * (x + _GELU_CUBIC * (x * x * x)))
    return erf(x * math.sqrt(0.5))


def _gelu_backward(gradient: Value, x: Value, *, approximate: str = "none") -> Value:
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        slope = (1 - gate * gate) * (_GELU_SLOPE * (1 + 3 * _GELU_CUBIC * (x * x)))
    else:
        slope = _GELU_SLOPE * exp(x * x * -0.5)
    return gradient * (0.5 * (1 + gate) + 0.5 * x * slope)


def _softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    return where(x * beta > threshold, x, log1p(exp(x * beta)) / beta)


def _softplus_backward(gradient: Value, x: Value, beta: float, threshold: float) -> Value:
    grown = exp(x * beta)
    return where(x * beta > threshold, gradient, gradient * grown / (grown + 1))


def _mish_backward(gradient: Value, x: Value) -> Value:
    gate = tanh(log1p(exp(x)))
    return gradient * (gate + x * sigmoid(x) * (1 - gate * gate))


# They compute in their result's dtype.
ARITHMETIC: dict[str, Formula] = {
    "abs": Value.__abs__,
    "add": lambda x, y, factor=1, *, alpha=1: x + _scaled(y, factor * alpha, x),
    "addcdiv": lambda x, y, z, *, value=1: x + _scaled(y, value, x) / z,
    "addcmul": lambda x, y, z, *, value=1: x + _scaled(y, value, x) * z,
    "bitwise_and": Value.__and__,
    "bitwise_not": Value.__invert__,
    "bitwise_or": Value.__or__,
    "ceil": lambda x: x.apply("ceil"),
    "clamp": _clamp,
    "clamp_max": minimum,
    "clamp_min": maximum,
    "div": Value.__truediv__,
    "elu": _elu,
    "elu_backward": _elu_backward,
    "exp": exp,
    "expm1": expm1,
    "floor": lambda x: x.apply("floor"),
    "gelu": _gelu,
    "gelu_backward": _gelu_backward,
    "hardtanh": lambda x, low=-1, high=1: _clamp(x, low, high),
    "hardtanh_backward": lambda gradient, x, low, high: where((x > low) & (x < high), gradient, 0),
    "leaky_relu": lambda x, slope=0.01: where(x > 0, x, x * slope),
    "leaky_relu_backward": lambda gradient, x, slope, _: where(x > 0, gradient, gradient * slope),
    "lerp": lerp,
    "log": log,
    "log1p": log1p,
    "maximum": maximum,
    "minimum": minimum,
    "mish": lambda x: x * tanh(log1p(exp(x))),
    "mish_backward": _mish_backward,
    "mul": Value.__mul__,
    "neg": Value.__neg__,
    "pow": _power,
    "reciprocal": lambda x: 1 / x,
    "relu": lambda x: maximum(x, 0),
    "round": lambda x: x.apply("rint"),
    "rsqrt": _POWERS[-0.5],
    "rsub": lambda x, y, factor=1, *, alpha=1: y - _scaled(x, factor * alpha, x),
    "sgn": _sign,
    "sigmoid": sigmoid,
    "sigmoid_backward": lambda gradient, y: gradient * (1 - y) * y,
    "sign": _sign,
    "silu": lambda x: x / (1 + exp(-x)),
    "silu_backward": lambda gradient, x: gradient * sigmoid(x) * (1 + x * (1 - sigmoid(x))),
    "softplus": _softplus,
    "softplus_backward": _softplus_backward,
    "sqrt": sqrt,
    "sub": lambda x, y, factor=1, *, alpha=1: x - _scaled(y, factor * alpha, x),
    "tanh": tanh,
    "tanh_backward": lambda gradient, y: gradient * (-y).apply("fmuladd", y, 1),
    "threshold_backward": lambda gradient, x, threshold: where(x <= threshold, 0, gradient),
    "trunc": lambda x: x.apply("trunc"),
}
# They compute in their arguments' common dtype.
COMPARISONS: dict[str, Formula] = {
    "eq": Value.eq,
    "ge": Value.__ge__,
    "gt": Value.__gt__,
    "isnan": Value.isnan,
    "le": Value.__le__,
    "lt": Value.__lt__,
    "ne": Value.ne,
}
# They compute in booleans.
LOGIC: dict[str, Formula] = {
    "logical_and": Value.__and__,
    "logical_not": Value.__invert__,
    "logical_or": Value.__or__,
    "logical_xor": Value.ne,
}
