"""List an env's wrappers, and read from a layer's source what it changes.

What cannot be shown to pass through unchanged counts as changed.
"""

import ast
import functools
import inspect
import textwrap
from dataclasses import dataclass
from typing import Any

_INNER = ("self.env", "self.venv", "super()")
_STEPS = ("step", "step_wait", "step_async")
# They change nothing, and either their source does not show that or it is not worth reading.
_HARMLESS = (
    *("Wrapper", "VectorWrapper", "VecEnvWrapper", "Env", "VectorEnv", "VecEnv"),
    *("OrderEnforcing", "PassiveEnvChecker", "TimeLimit", "EpisodeMeter", "FirstResults"),
    *("MaskReporter", "VecCheckNan", "VecVideoRecorder"),
)
_THEIR_PACKAGES = ("gymnasium.", "stable_baselines3.", "berth.")
_CHANGING_METHODS = ("fill", "sort", "put", "pop", "popitem", "update", "clear", "setdefault")
_LOOPS = (ast.For, ast.While, ast.ListComp, ast.GeneratorExp, ast.Lambda)


@dataclass(frozen=True)
class Effect:
    """What a wrapper may change."""

    observations: bool
    actions: bool


def effect_of(wrapper: type) -> Effect:
    """Return what a class of wrappers may change: Gymnasium's kind, its vector kind, or SB3's."""
    observations = False
    actions = False
    for base in wrapper.__mro__:
        if base.__name__ in _HARMLESS and base.__module__.startswith(_THEIR_PACKAGES):
            continue
        for name in vars(base).keys() & {"reset", *_STEPS}:
            effect = _effect_of_method(vars(base)[name], name)
            observations |= effect.observations
            actions |= effect.actions
    return Effect(observations, actions)


@functools.cache
def _effect_of_method(method: object, name: str) -> Effect:
    unknown = Effect(observations=name != "step_async", actions=name in ("step", "step_async"))
    function = _parsed(method)
    if function is None:
        return unknown
    named = [node for node in ast.walk(function) if _attribute(node) in ("reset", *_STEPS)]
    calls = [node for node in ast.walk(function) if _calls_inner(node, name)]
    repeated = (node for loop in _all(function, _LOOPS) for node in ast.walk(loop))
    steps = [node for node in named if _attribute(node) != "reset" or _is_inner(node)]
    if len(calls) != 1 or len(steps) != 1 or calls[0] in repeated:
        return unknown
    [call] = calls
    assert isinstance(call, ast.Call)
    return Effect(
        observations=unknown.observations and not _returns_observation(function, call),
        actions=unknown.actions and not _passes_action(function, call),
    )


def _parsed(method: object) -> ast.FunctionDef | None:
    function = _source_of(method)
    return None if function is None or function.decorator_list else function


def _source_of(method: object) -> ast.FunctionDef | None:
    if not inspect.isfunction(method):
        return None
    try:
        [function] = ast.parse(textwrap.dedent(inspect.getsource(method))).body
    except (OSError, SyntaxError, ValueError):
        return None
    return function if isinstance(function, ast.FunctionDef) else None


def _passes_action(function: ast.FunctionDef, call: ast.Call) -> bool:
    parameters = [parameter.arg for parameter in function.args.args[1:]]
    if len(parameters) != 1 or [ast.unparse(each) for each in call.args] != parameters:
        return False
    return _bindings(function, parameters[0]) == 0 and not _is_written_to(function, parameters[0])


def _returns_observation(function: ast.FunctionDef, call: ast.Call) -> bool:
    """Say whether each `return` gives the call's result, or has its observation first."""
    names = set()  # of the whole result, or of its observation
    for node in ast.walk(function):
        if isinstance(node, ast.Assign) and node.value is call:
            names.add(ast.unparse(_first(node.targets[0])))
    for name in names:
        if _bindings(function, name) != 1 or _is_written_to(function, name):
            return False
    returned = [node.value for node in ast.walk(function) if isinstance(node, ast.Return)]
    return all(each is call or (each and ast.unparse(_first(each)) in names) for each in returned)


def _is_written_to(function: ast.FunctionDef, name: str) -> bool:
    """Say whether an array may be changed in place, under its name or as a view of it."""
    views = {name}
    for node in ast.walk(function):
        if isinstance(node, ast.Assign) and _root(node.value) in views:
            for target in node.targets:
                views.update(map(ast.unparse, getattr(target, "elts", [target])))
    for node in ast.walk(function):
        written: list[ast.expr] = []
        if isinstance(node, ast.AugAssign):
            written = [node.target]
        elif isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
            written = [node]
        elif (isinstance(node, ast.keyword) and node.arg == "out") or (
            isinstance(node, ast.Attribute) and node.attr in _CHANGING_METHODS
        ):
            written = [node.value]
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            # A call whose result is dropped is there for what it does to something.
            written = [] if _is_harmless_call(node.value) else node.value.args
        if any(_root(each) in views for each in written):
            return True
    return False


def _is_harmless_call(call: ast.Call) -> bool:
    keeps = _attribute(call.func) in ("append", "add", "writerow")
    return keeps or _is_inner(call.func) or ast.unparse(call.func) == "print"


def _bindings(function: ast.FunctionDef, name: str) -> int:
    names = (node for node in ast.walk(function) if isinstance(node, ast.Name))
    return sum(node.id == name and not isinstance(node.ctx, ast.Load) for node in names)


def _calls_inner(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Call) and _attribute(node.func) == name and _is_inner(node.func)


def _is_inner(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and ast.unparse(node.value) in _INNER


def _attribute(node: ast.AST) -> str | None:
    return node.attr if isinstance(node, ast.Attribute) else None


def _all(tree: ast.AST, kinds: tuple[type, ...]) -> list[ast.AST]:
    return [node for node in ast.walk(tree) if isinstance(node, kinds)]


def _first(node: ast.expr) -> ast.expr:
    return node.elts[0] if isinstance(node, ast.Tuple) and node.elts else node


def _root(node: ast.expr) -> str:
    """Return `a` for `a[0][1:]`."""
    while isinstance(node, ast.Subscript):
        node = node.value
    return ast.unparse(node)


def layers_of(env: Any, inner: str = "env") -> list[Any]:
    """List an env's wrappers from the outside in, and then the bare env."""
    layers = [env]
    while any(base.__name__.endswith("Wrapper") for base in type(layers[-1]).__mro__):
        if inner not in vars(layers[-1]):
            break
        layers.append(getattr(layers[-1], inner))
    return layers


def stepped_by_reset(kind: type) -> dict[str, bool]:
    """Name the attributes that a class's resets add to or take from, as `self.level += 1` does.

    Each is True if they also assign it a value that does not depend on it.
    """
    names = [name for name in dir(kind) if "reset" in name]
    stepped = set()
    overwritten = set()
    for name in names:
        for base in kind.__mro__:
            function = _source_of(inspect.unwrap(vars(base).get(name, len)))
            for node in ast.walk(function) if function else ():
                if called := isinstance(node, ast.Call) and _own_attribute(node.func):
                    names += {called}.difference(names)
                for attribute, value in _assignments(node):
                    if any(_steps(part, attribute) for part in ast.walk(value)):
                        stepped.add(attribute)
                    elif attribute not in map(_own_attribute, ast.walk(value)):
                        overwritten.add(attribute)
    return {name: name in overwritten for name in stepped}


def _assignments(node: ast.AST) -> list[tuple[str, ast.expr]]:
    """List what a statement gives to attributes of `self`, with `x += y` as `x = x + y`."""
    pairs: list[tuple[ast.expr, ast.expr]] = []
    if isinstance(node, ast.AugAssign):
        pairs = [(node.target, ast.BinOp(node.target, node.op, node.value))]
    elif isinstance(node, ast.Assign):
        pairs = [(target, node.value) for target in node.targets]
    return [(name, value) for target, value in pairs if (name := _own_attribute(target))]


def _steps(node: ast.AST, attribute: str) -> bool:
    if not isinstance(node, ast.BinOp):
        return False
    operands = _own_attribute(node.left), _own_attribute(node.right)
    is_scaled = isinstance(node.op, ast.Mult | ast.Div) and isinstance(node.right, ast.Constant)
    return attribute in operands and (is_scaled or isinstance(node.op, ast.Add | ast.Sub))


def _own_attribute(node: ast.AST) -> str | None:
    """Return the `x` of `self.x`, or of `self.x[rows]`."""
    node = node.value if isinstance(node, ast.Subscript) else node
    is_own = isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"
    return node.attr if isinstance(node, ast.Attribute) and is_own else None
