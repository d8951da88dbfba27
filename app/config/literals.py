"""Read the Python expressions that RL Zoo's files hold as text, without running them."""

import ast
from typing import Any


def parse_literal(text: str) -> Any:
    """Constants, lists, `{...}` and `dict(...)`. A name such as `nn.ReLU` comes back as text."""
    try:
        return _value(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError, TypeError):
        raise ValueError("it is not a Python expression that can be read") from None


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=None | bool() | int() | float() | str() as value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as value)):
            return -value
        case ast.List(elts=parts) | ast.Tuple(elts=parts):
            return list(map(_value, parts))
        case ast.Dict(keys=keys, values=values) if all(keys):
            return {_value(k): _value(v) for k, v in zip(keys, values, strict=True) if k}
        case ast.Call(func=ast.Name("dict"), args=[], keywords=named) if all(n.arg for n in named):
            return {n.arg: _value(n.value) for n in named}
        case ast.Name(id=name):
            return name
        case ast.Attribute(value=ast.Name() | ast.Attribute() as owner, attr=name):
            return f"{_value(owner)}.{name}"
    raise ValueError(f"`{ast.unparse(node)}` would have to be run. Write its value instead")
