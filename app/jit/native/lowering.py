"""Find the rule for a recorded operation, and have it state the operation as steps."""

import inspect
import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from ..tape import CHECK, Operation
from . import layers, movement, reductions
from .builder import Builder, is_plain
from .movement import Rule
from .pointwise import ARITHMETIC, COMPARISONS, LOGIC, Formula
from .steps import InTorch, Loop, Product
from .values import NoRule, Value, converted, load

RULES: dict[str, Rule] = movement.RULES | reductions.RULES | layers.RULES
FORMULAS: dict[str, Formula] = ARITHMETIC | COMPARISONS | LOGIC

# Options that the result's memory has settled already.
_PLACEMENT = ("dtype", "layout", "device", "pin_memory", "memory_format")
# Beyond so many multiply-adds a product is for BLAS: with one thread, and with more.
_LARGE_PRODUCT = 2**24
_SHARED_PRODUCT = 2**21
_SHARED_LOOP = 2**18  # points, beyond which torch's threads pay


def lower(operation: Operation) -> Builder:
    """Return an operation's steps. If it has no rule, or is large, its one step is torch's."""
    code = Builder()
    try:
        _apply_rule(code, operation)
    except NoRule:
        code = Builder()
        code.steps.append(InTorch(operation))
    return code


def _apply_rule(code: Builder, operation: Operation) -> None:
    name = operation.name
    if name.startswith(("empty", "new_empty")):
        return
    if name == CHECK:
        _check(code, operation.args[0])
        return
    if not all(map(is_plain, operation.tensors())):
        raise NoRule
    if name in FORMULAS:
        _check_overload(FORMULAS[name], operation.args, operation.kwargs)
        code.assign(operation.result, _by_formula(operation))
    elif name in RULES:
        options = {key: value for key, value in operation.kwargs.items() if key not in _PLACEMENT}
        options = {key: value for key, value in options.items() if value is not None}
        arguments = code, operation.result, *operation.args
        _check_overload(RULES[name], arguments, options)
        RULES[name](*arguments, **options)
    else:
        raise NoRule
    if _is_large(code):
        raise NoRule


def _check(code: Builder, tensor: Tensor) -> None:
    if tensor.numel():
        if not is_plain(tensor):
            raise NoRule
        code.refuse(~load(tensor) if tensor.dtype == torch.bool else load(tensor).isnan())


def _by_formula(operation: Operation) -> Value:
    arguments = operation.args
    dtype = operation.result.dtype
    if operation.name in LOGIC:
        dtype = torch.bool
    elif operation.name in COMPARISONS:
        dtype = torch.result_type(arguments[0], arguments[-1])
    elif operation.writes and any(
        torch.promote_types(t.dtype, dtype) != dtype for t in operation.inputs()
    ):
        raise NoRule  # torch computes in the wider dtype, and then rounds
    operands = [converted(each, dtype) if isinstance(each, Tensor) else each for each in arguments]
    if not isinstance(operands[0], Value):
        raise NoRule
    return FORMULAS[operation.name](*operands, **operation.kwargs)


def _check_overload(
    rule: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
) -> None:
    """Operators of one name differ in their arguments, and a rule is for those that it takes."""
    try:
        _signature(rule).bind(*args, **kwargs)
    except TypeError:
        raise NoRule from None


_signature = cache(inspect.signature)


def _is_large(code: Builder) -> bool:
    has_threads = torch.get_num_threads() > 1
    for step in code.steps:
        if isinstance(step, Product):
            work = math.prod(step.shape) * step.depth
            if work > (_SHARED_PRODUCT if has_threads else _LARGE_PRODUCT):
                return True
        elif isinstance(step, Loop) and has_threads and math.prod(step.shape) > _SHARED_LOOP:
            return True
    return False
