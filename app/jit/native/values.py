"""Expressions over tensors, which are computed entry by entry and broadcast as torch's are."""

from typing import NamedTuple

import torch
from torch import Tensor


class NoRule(Exception):
    """The compiler has no exact form for an operation, so torch is to replay it."""


class Kind(NamedTuple):
    """A dtype that kernels compute in."""

    register: str  # LLVM's names for it
    memory: str
    instructions: dict[str, str]  # by operator
    lowest: float
    highest: float


_BITS = {"and": "and", "or": "or", "xor": "xor", "eq": "icmp eq", "ne": "icmp ne"}
_INTEGERS = _BITS | {"add": "add", "sub": "sub", "mul": "mul", "shl": "shl"}
_SIGNED = _INTEGERS | {"lt": "icmp slt", "le": "icmp sle", "shr": "ashr"}
_UNSIGNED = {"lt": "icmp ult", "le": "icmp ule"}
_FLOATS = {
    **{name: f"f{name}" for name in ("add", "sub", "mul", "div", "neg")},
    **{name: f"fcmp o{name}" for name in ("eq", "lt", "le")},
    "ne": "fcmp une",
    **{name: f"llvm.{name}" for name in ("fabs", "sqrt", "copysign", "fmuladd")},
    **{name: f"llvm.{name}" for name in ("floor", "ceil", "trunc", "rint")},
}
KINDS = {
    torch.float32: Kind("float", "float", _FLOATS, -torch.inf, torch.inf),
    torch.float64: Kind("double", "double", _FLOATS, -torch.inf, torch.inf),
    torch.int64: Kind("i64", "i64", _SIGNED, -(2**63), 2**63 - 1),
    torch.int32: Kind("i32", "i32", _SIGNED, -(2**31), 2**31 - 1),
    torch.uint8: Kind("i8", "i8", _INTEGERS | _UNSIGNED, 0, 255),
    torch.bool: Kind("i1", "i8", _BITS | _UNSIGNED | {"add": "or", "mul": "and"}, 0, 1),
}
_COMPARISONS = ("eq", "ne", "lt", "le")


class Value:
    """An operator and its operands. A "load" has a `tensor` instead, and a "constant" a `number`.

    Operands have one dtype: there is no promotion, save that a number takes the other's.
    """

    __slots__ = ("dtype", "number", "operands", "operator", "tensor")
    tensor: Tensor
    number: float

    def __init__(self, operator: str, dtype: torch.dtype, *operands: "Value") -> None:
        if dtype not in KINDS:
            raise NoRule
        self.operator = operator
        self.dtype = dtype
        self.operands = operands

    def apply(self, operator: str, *others: "Operand") -> "Value":
        """Return one of its kind's instructions on it and the others."""
        if operator not in KINDS[self.dtype].instructions:
            raise NoRule
        operands = [as_value(other, self.dtype) for other in others]
        return Value(
            operator, torch.bool if operator in _COMPARISONS else self.dtype, self, *operands
        )

    def to(self, dtype: torch.dtype) -> "Value":
        """Convert it. As in torch on x86, a float that an integer cannot hold becomes its least."""
        if dtype == self.dtype:
            return self
        if dtype == torch.bool:
            return self.ne(0)
        if dtype.is_floating_point or not self.dtype.is_floating_point:
            return Value("cast", dtype, self)
        if dtype == torch.uint8:
            return self.to(torch.int64).to(dtype)
        converted = Value("cast", dtype, self)
        least = KINDS[dtype].lowest
        return where(abs(self) < -least, converted, least)

    def view(self, dtype: torch.dtype) -> "Value":
        """Read its bits as another dtype's."""
        return Value("bitcast", dtype, self)

    def eq(self, other: "Operand") -> "Value":
        return self.apply("eq", other)

    def ne(self, other: "Operand") -> "Value":
        return self.apply("ne", other)

    def isnan(self) -> "Value":
        return self.ne(self)

    def __add__(self, other: "Operand") -> "Value":
        return self.apply("add", other)

    def __sub__(self, other: "Operand") -> "Value":
        return self.apply("sub", other)

    def __mul__(self, other: "Operand") -> "Value":
        return self.apply("mul", other)

    def __truediv__(self, other: "Operand") -> "Value":
        return self.apply("div", other)

    def __rsub__(self, other: float) -> "Value":
        return constant(other, self.dtype) - self

    def __rtruediv__(self, other: float) -> "Value":
        return constant(other, self.dtype) / self

    __radd__ = __add__
    __rmul__ = __mul__

    def __lt__(self, other: "Operand") -> "Value":
        return self.apply("lt", other)

    def __le__(self, other: "Operand") -> "Value":
        return self.apply("le", other)

    def __gt__(self, other: "Operand") -> "Value":
        return as_value(other, self.dtype) < self

    def __ge__(self, other: "Operand") -> "Value":
        return as_value(other, self.dtype) <= self

    def __and__(self, other: "Operand") -> "Value":
        return self.apply("and", other)

    def __or__(self, other: "Operand") -> "Value":
        return self.apply("or", other)

    def __invert__(self) -> "Value":
        return self.apply("xor", True if self.dtype == torch.bool else -1)

    def __neg__(self) -> "Value":
        return self.apply("neg") if self.dtype.is_floating_point else 0 - self

    def __abs__(self) -> "Value":
        return self.apply("fabs") if self.dtype.is_floating_point else where(self < 0, -self, self)

    def __bool__(self) -> bool:
        raise TypeError("a value is not known until its kernel runs")


Operand = Value | float


def load(tensor: Tensor) -> Value:
    """Return a tensor's entries."""
    value = Value("load", tensor.dtype)
    value.tensor = tensor
    return value


def constant(number: float, dtype: torch.dtype) -> Value:
    """Return a number that the dtype holds, if need be rounded to a float."""
    value = Value("constant", dtype)
    kind = KINDS[dtype]
    if type(number) not in (bool, int, float):
        raise NoRule
    if not dtype.is_floating_point and not (
        kind.lowest <= number <= kind.highest and number % 1 == 0
    ):
        raise NoRule
    value.number = number
    return value


def as_value(operand: Operand, dtype: torch.dtype) -> Value:
    """Return a value that has this dtype, or a number as one."""
    if not isinstance(operand, Value):
        return constant(operand, dtype)
    if operand.dtype != dtype:
        raise NoRule
    return operand


def converted(argument: Tensor | float, dtype: torch.dtype) -> Value:
    """Return an operation's argument in the dtype that the operation computes in."""
    return load(argument).to(dtype) if isinstance(argument, Tensor) else constant(argument, dtype)


def where(condition: Value, chosen: Operand, other: Operand) -> Value:
    """Choose between two operands, of which at least one is a value."""
    dtype = next(each.dtype for each in (chosen, other) if isinstance(each, Value))
    operands = as_value(condition, torch.bool), as_value(chosen, dtype), as_value(other, dtype)
    return Value("select", dtype, *operands)


def maximum(x: Value, y: Operand) -> Value:
    """Return the larger, or NaN if either is."""
    return _unless_nan(y, where(x < y, y, x))


def minimum(x: Value, y: Operand) -> Value:
    """Return the smaller, or NaN if either is."""
    return _unless_nan(y, where(x > y, y, x))


def _unless_nan(y: Operand, chosen: Value) -> Value:
    y = as_value(y, chosen.dtype)
    is_a_number = y.operator == "constant" and y.number == y.number
    if is_a_number or not y.dtype.is_floating_point:
        return chosen
    return where(y.isnan(), y, chosen)


def parts_of(value: Value) -> list[Value]:
    """List a value and all that it is made of, each once and after its own operands."""
    found: dict[Value, None] = {}

    def visit(part: Value) -> None:
        if part not in found:
            for operand in part.operands:
                visit(operand)
            found[part] = None

    visit(value)
    return list(found)
