"""Elementary functions of float32, as arithmetic that vector instructions can do.

All but `erf` are within three units in the last place.
"""

import math
from collections.abc import Sequence

import torch

from .values import NoRule, Value, constant, maximum, minimum, where

# ln 2 in two parts. The first has so few bits that its products with an exponent are exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # adding it rounds to a whole number, which is then in the lowest bits
_ROUNDER_BITS = 0x4B400000
_ROOT_OF_HALF_BITS = 0x3F3504F3
_FRACTION_BITS = 23
_EXPONENT_BIAS = 127
_EXP_SERIES = [1 / math.factorial(power) for power in range(2, 8)]
_ATANH_SERIES = [2 / power for power in (3, 5, 7, 9)]
# From Abramowitz and Stegun, formula 7.1.26. It is within 1.5e-7 of erf.
_ERF_SCALE = 0.3275911
_ERF_SERIES = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


def exp(x: Value) -> Value:
    exponent, rest = _reduced(minimum(maximum(x, -104), 89))
    half = exponent.apply("shr", 1)  # two factors reach both infinity and the denormal numbers
    return (rest + 1) * _power_of_two(half) * _power_of_two(exponent - half)


def expm1(x: Value) -> Value:
    return where(x > 20, exp(x), _small_expm1(minimum(maximum(x, -20), 20)))


def tanh(x: Value) -> Value:
    grown = _small_expm1(minimum(2 * abs(x), 20))
    is_small = grown < 2
    quotient = where(is_small, grown, 2) / (grown + 2)
    return where(is_small, quotient, 1 - quotient).apply("copysign", x)


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def log(x: Value) -> Value:
    _require_float32(x)
    is_denormal = x < 2.0**-126
    bits = where(is_denormal, x * 2.0**24, x).view(torch.int32)
    shift = (bits - _ROOT_OF_HALF_BITS).apply("shr", _FRACTION_BITS)
    near_zero = (bits - shift.apply("shl", _FRACTION_BITS)).view(torch.float32) - 1
    exponent = where(is_denormal, shift - 24, shift).to(torch.float32)
    # log(1 + f) is 2 atanh(s) for s = f / (2 + f), and 2 s is f - s f.
    ratio = near_zero / (near_zero + 2)
    square = ratio * ratio
    rest = near_zero - ratio * (near_zero - square * _polynomial(square, _ATANH_SERIES))
    usual = exponent.apply("fmuladd", _LN2_HIGH, exponent.apply("fmuladd", _LN2_LOW, rest))
    unusual = where(x.eq(0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), usual, unusual)


def log1p(x: Value) -> Value:
    """The quotient makes up for the rounding of 1 + x."""
    rounded = x + 1
    return where(rounded.eq(1) | x.eq(math.inf), x, log(rounded) * (x / (rounded - 1)))


def erf(x: Value) -> Value:
    t = 1 / (1 + _ERF_SCALE * abs(x))
    return (1 - t * _polynomial(t, _ERF_SERIES) * exp(-(x * x))).apply("copysign", x)


def sqrt(x: Value) -> Value:
    return x.apply("sqrt")


def _small_expm1(x: Value) -> Value:
    """For x between -20 and 20."""
    exponent, rest = _reduced(x)
    scale = _power_of_two(exponent)
    return scale.apply("fmuladd", rest, scale - 1)


def _reduced(x: Value) -> tuple[Value, Value]:
    """Return the whole number n and the small r for which exp(x) is 2^n (1 + r)."""
    _require_float32(x)
    shifted = x.apply("fmuladd", 1 / math.log(2), _ROUNDER)
    whole = shifted - _ROUNDER
    small = whole.apply("fmuladd", -_LN2_LOW, whole.apply("fmuladd", -_LN2_HIGH, x))
    rest = (small * small).apply("fmuladd", _polynomial(small, _EXP_SERIES), small)
    return shifted.view(torch.int32) - _ROUNDER_BITS, rest


def _power_of_two(exponent: Value) -> Value:
    return (exponent + _EXPONENT_BIAS).apply("shl", _FRACTION_BITS).view(torch.float32)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The coefficients start with the constant term."""
    total = constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = total.apply("fmuladd", x, coefficient)
    return total


def _require_float32(x: Value) -> None:
    if x.dtype != torch.float32:
        raise NoRule
