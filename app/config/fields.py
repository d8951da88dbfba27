"""Typed fields: `Annotated[type, parser]`, and `read`, which fills a dataclass through them.

A parser returns the clean value, or raises `ValueError` with what it expected.
"""

import dataclasses
import enum
import functools
import keyword
import math
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Annotated, Any, NamedTuple, TypeVar, cast, get_args, get_type_hints

from ..errors import RequestError, suggest

T = TypeVar("T")
Parser = Callable[[Any], Any]

# Names that people bring from SB3 and RL Zoo, and where they are here.
_ELSEWHERE = {
    "device": "device",
    "learning_rate": "algo.learning_rate",
    "lr": "algo.learning_rate",
    "n_envs": "vecenv.n_envs",
    "n_timesteps": "total_timesteps",
    "net_arch": "policy.net_arch",
    "policy_kwargs": "policy.<name>",
    "seed": "seed",
}
FORMS = "auto, cpu, cuda (any free GPU), cuda:N, N, GPU-<uuid> or MIG-<uuid>"

_DEVICE = re.compile(
    r"auto|cpu|cuda|(cuda:)?(?P<index>0|[1-9][0-9]{0,8})"
    r"|(GPU|MIG|MIG-GPU)-[0-9a-fA-F-]+(/[0-9]+/[0-9]+)?"
)


class Mark(enum.Flag):
    """What a key means for a run. A mark on a group holds for every key in it."""

    RESUMABLE = enum.auto()  # a resume may change it
    INCIDENTAL = (
        enum.auto()
    )  # runs that differ only in it are one experiment, and reports pool them
    PERSONAL = (
        enum.auto()
    )  # it does not carry over to an experiment file, such as a search's winner
    SCORING = (
        enum.auto()
    )  # a search's trials are compared under it, so its resume may not change it
    EVALUATION = enum.auto()  # `evaluate` and `export` may change it
    # It says where or how a run is made, and not what the experiment is.
    OPERATIONAL = RESUMABLE | INCIDENTAL


def read(schema: type[T], values: object, prefix: str = "") -> T:
    """Build the dataclass `schema` from plain `values`, naming the key of any that is wrong."""
    if not isinstance(values, Mapping):
        raise RequestError(f"{prefix.rstrip('.')} must be a group of keys, not {values!r}.")
    fields = _fields(cast(Hashable, schema))
    for key in values:
        if key not in fields:
            raise unknown_key(f"{prefix}{key}", list(fields))
    clean: dict[str, Any] = {}
    for key, (parse, required, _) in fields.items():
        if key not in values:
            if required:
                raise RequestError(f"{prefix}{key} has no value. Set it with ++{prefix}{key}=...")
        elif isinstance(parse, type):
            clean[key] = read(parse, values[key], f"{prefix}{key}.")
        else:
            try:
                clean[key] = parse(values[key])
            except ValueError as expected:
                raise RequestError(f"{prefix}{key}={values[key]}: expected {expected}.") from None
    return schema(**{field_for(key): value for key, value in clean.items()})


def field_for(key: str) -> str:
    return f"{key}_" if keyword.iskeyword(key) else key


def field_names(schema: Any) -> list[str]:
    """As they are written in a config."""
    return list(_fields(schema))


def unknown_key(key: str, siblings: list[str]) -> RequestError:
    parent, dot, last = key.rpartition(".")
    hint = suggest(last, siblings).replace("mean ", f"mean {parent}{dot}")
    if (meant := _ELSEWHERE.get(last)) and meant != key:
        hint = f" Did you mean {meant}?"
    elif parent == "tracker" and siblings == ["name"]:
        hint = " W&B's keys need tracker=wandb."
    return RequestError(
        f"There is no key {key}.{hint} The keys{f' under {parent}' if parent else ''} are: "
        f"{', '.join(siblings)}."
    ).about(key)


def marked_keys(schema: type, mark: Mark) -> list[str]:
    """List the dotted keys of a dataclass that carry `mark`."""
    keys = []
    for key, field in _fields(schema).items():
        if mark in field.marks:
            keys.append(key)
        elif isinstance(field.parser, type):
            keys += [f"{key}.{inner}" for inner in marked_keys(field.parser, mark)]
    return keys


def is_under(key: str, groups: Iterable[str]) -> bool:
    """Say whether a dotted key is one of `groups`, or lies inside one."""
    return f"{key}.".startswith(tuple(f"{group}." for group in groups))


def leaves(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value of a nested mapping, with its dotted key."""
    for key, value in values.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


class _Field(NamedTuple):
    parser: Parser | type  # a type is a nested dataclass
    required: bool
    marks: Mark


@functools.cache
def _fields(schema: Any) -> dict[str, _Field]:
    hints, found = get_type_hints(schema, include_extras=True), {}
    for field in dataclasses.fields(schema):
        if field.compare:  # any other is not a key
            kind, *notes = get_args(hints[field.name]) or [hints[field.name]]
            marks = notes.pop() if notes and isinstance(notes[-1], Mark) else Mark(0)
            required = field.default is dataclasses.MISSING
            found[field.name.removesuffix("_")] = _Field((*notes, kind)[0], required, marks)
    return found


def _finite(value: object) -> float:
    """`value` as a number, quoted or not. Anything else gives NaN, which is in no range."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return math.nan
    try:
        return float(value) if math.isfinite(float(value)) else math.nan
    except (ValueError, OverflowError):
        return math.nan


def number(low: float = -math.inf, high: float = math.inf, *, above: bool = False) -> Parser:
    expected = "a number"
    if high < math.inf:
        expected += f" from {low:g} to {high:g}"
    elif low > -math.inf:
        expected += f" above {low:g}" if above else f" of {low:g} or more"

    def parse(value: object) -> float:
        result = _finite(value)
        if not low <= result <= high or (above and result == low):
            raise ValueError(expected)
        return result

    return parse


def whole(low: int, high: int = 10**15) -> Parser:
    def parse(value: object) -> int:
        result = _finite(value)
        if not (low <= result <= high and result.is_integer()):
            stated = high < 10**15 or result > high
            span = f"from {low:,} to {high:,}" if stated else f"of {low} or more"
            raise ValueError(f"a whole number {span}")
        return int(result)

    return parse


def keyword_of(value: object) -> object:
    """Text in lower case, as every keyword is. Any other value is left as it is."""
    return value.lower() if isinstance(value, str) else value


def one_of(*options: str) -> Parser:
    def parse(value: object) -> object:
        if (option := keyword_of(value)) not in options:
            raise ValueError(" or ".join(options))
        return option

    return parse


def either(*parsers: Parser) -> Parser:
    def parse(value: object) -> object:
        expected = []
        for parser in parsers:
            try:
                return parser(value)
            except ValueError as error:
                expected.append(str(error))
        raise ValueError(", or ".join(expected))

    return parse


def optional(parser: Parser) -> Parser:
    return lambda value: None if value is None else parser(value)


def list_of(parser: Parser) -> Parser:
    def parse(value: object) -> tuple[Any, ...]:
        if not isinstance(value, list):
            raise ValueError("a list in square brackets")
        return tuple(map(parser, value))

    return parse


def flag(value: object) -> bool:
    if str(value).lower() not in ("true", "false"):
        raise ValueError("true or false")
    return str(value).lower() == "true"


def text(value: object) -> str:
    if value is None or isinstance(value, list | dict):
        raise ValueError("text")
    return str(value)


def arguments(value: object) -> dict[str, Any]:
    if not isinstance(value, dict) or not all(isinstance(key, str) for key in value):
        raise ValueError("named arguments, such as {name: value}")
    return value


def dotted_name(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[^\W\d]\w*([.:][^\W\d]\w*)*", value):
        raise ValueError("a dotted name, such as my_module.MyClass")
    return value


def call(value: object) -> tuple[str, dict[str, Any]]:
    """A class's name, and the arguments to make it with."""
    if isinstance(value, str):
        return dotted_name(value), {}
    if isinstance(value, dict) and "_target_" in value:
        return dotted_name(value["_target_"]), {k: v for k, v in value.items() if k != "_target_"}
    if isinstance(value, dict) and len(value) == 1:
        [(name, named)] = value.items()
        return dotted_name(name), arguments(named or {})
    raise ValueError("dotted names, each alone or as {my_module.MyClass: {argument: value}}")


Calls = Annotated[tuple[tuple[str, dict[str, Any]], ...], list_of(call)]
Flag = Annotated[bool, flag]
Text = Annotated[str, text]
Count = Annotated[int, whole(1)]
CountOrZero = Annotated[int, whole(0)]
Fraction = Annotated[float, number(0, 1)]
Positive = Annotated[float, number(0, above=True)]
NonNegative = Annotated[float, number(0)]
MaybeFlag = Annotated[bool | None, optional(flag)]
MaybeCount = Annotated[int | None, optional(whole(1))]
MaybeText = Annotated[str | None, optional(text)]
MaybeClass = Annotated[str | None, optional(dotted_name)]
MaybeArguments = Annotated[dict[str, Any] | None, optional(arguments)]


def parse_device(value: object) -> str:
    """The device in its one spelling (`3` becomes `cuda:3`).

    The text is checked here because torch does not: it reads `cuda:259` as GPU 3.
    """
    match = _DEVICE.fullmatch(str(value)) or _DEVICE.fullmatch(str(value).lower())
    if match:
        return f"cuda:{match['index']}" if match["index"] else match[0]
    if isinstance(value, list) or "," in str(value):
        raise ValueError(
            "one device. Give a role its own with device.learner, device.envs or device.eval, "
            "or sweep with -m device=cuda:0,cuda:1"
        )
    near = re.fullmatch(r"(?:gpu|cuda):?0*([0-9]{1,9})?", str(value).lower())
    if near:
        raise ValueError(f"{FORMS}. You may mean {f'cuda:{near[1]}' if near[1] else 'cuda'}")
    raise ValueError(FORMS)


def is_device(value: str) -> bool:
    return _DEVICE.fullmatch(value) is not None


def names_a_gpu(device: str) -> bool:
    return device not in ("auto", "cpu", "cuda")
