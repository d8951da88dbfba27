"""Read plain values into dataclasses whose fields are written `Annotated[type, parser]`.

A parser returns the clean value, or raises `ValueError` with what it expected. `read` runs the
parsers, and adds the key to the message.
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
Parser = Callable[[object], Any]

# Names that people bring from SB3 and RL Zoo, and Berth's key for each.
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

# In much of the world 100.000 is a hundred thousand. Hydra reads 100,000 as two numbers.
_GROUPED = re.compile(r"[1-9]\d{0,2}((\.\d{3})+|(,0\d\d)(,\d{3})*)")
_NO_SEPARATOR = "a whole number with no point or comma in it, such as 100_000 or 1e5"

_DEVICE = re.compile(
    r"auto|cpu|cuda|(cuda:)?(?P<index>0|[1-9][0-9]{0,8})"
    r"|(GPU|MIG|MIG-GPU)-[0-9a-fA-F-]+(/[0-9]+/[0-9]+)?"
)


class Mark(enum.Flag):
    """A label on a config key that says which commands may change or ignore it.

    A mark on a group holds for every key in it.
    """

    RESUMABLE = enum.auto()  # a resume may change it
    INCIDENTAL = enum.auto()  # runs that differ only in it are one experiment, pooled in reports
    PERSONAL = enum.auto()  # left out of a written experiment file, such as a search's best.yaml
    SCORING = enum.auto()  # it affects a trial's score, so a search's resume may not change it
    EVALUATION = enum.auto()  # `evaluate` and `export` may change it
    # It says where or how a run is carried out, and not what the experiment is.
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
    """Return the dataclass field's name for a config key: `class` becomes `class_`."""
    return f"{key}_" if keyword.iskeyword(key) else key


def field_names(schema: type) -> list[str]:
    """List a dataclass's fields as they are written in a config."""
    return list(_fields(schema))


def unknown_key(key: str, siblings: list[str]) -> RequestError:
    """Build the error for a key that does not exist, with the one that was probably meant."""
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


def whole_keys(schema: type) -> set[str]:
    """Name, without their groups, the keys of a dataclass that take only whole numbers."""
    names = set()
    for name, hint in get_type_hints(schema).items():
        if dataclasses.is_dataclass(kind := next(iter(get_args(hint)), hint)):
            names |= whole_keys(cast(type, kind))
        elif int in (hint, *get_args(hint)) and float not in get_args(hint):
            names.add(name)
    return names


def ambiguous_count(typed: str) -> str | None:
    """Say what is expected of a whole number that a parser would misread as it was typed."""
    parts = [typed, *re.split(r"[,\[\]()]", typed)]
    return _NO_SEPARATOR if any(_GROUPED.fullmatch(part.strip()) for part in parts) else None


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
        if field.compare:  # a field that is not compared, as `Config.written`, is not a key
            kind, *notes = get_args(hints[field.name]) or [hints[field.name]]
            marks = notes.pop() if notes and isinstance(notes[-1], Mark) else Mark(0)
            required = field.default is field.default_factory is dataclasses.MISSING
            found[field.name.removesuffix("_")] = _Field((*notes, kind)[0], required, marks)
    return found


def _finite(value: object) -> float:
    """Convert a number, quoted or not, to a float. All else gives NaN, which is in no range."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return math.nan
    try:
        return float(value) if math.isfinite(float(value)) else math.nan
    except (ValueError, OverflowError):
        return math.nan


def number(low: float = -math.inf, high: float = math.inf, *, above: bool = False) -> Parser:
    """Make a parser of finite numbers from `low` to `high`. With `above`, `low` is excluded."""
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
    """Make a parser of whole numbers from `low` to `high`, which also takes forms like 1e6."""

    def parse(value: object) -> int:
        if isinstance(value, str) and _GROUPED.fullmatch(value.strip()):
            raise ValueError(_NO_SEPARATOR)
        result = _finite(value)
        if not (low <= result <= high and result.is_integer()):
            stated = high < 10**15 or result > high
            span = f"from {low:,} to {high:,}" if stated else f"of {low} or more"
            raise ValueError(f"a whole number {span}")
        return int(result)

    return parse


def keyword_of(value: object) -> object:
    """Lower the case of text, so that it compares with keywords. Leave other values alone."""
    return value.lower() if isinstance(value, str) else value


def one_of(*options: str) -> Parser:
    """Make a parser that takes one of these keywords, in any letter case."""

    def parse(value: object) -> object:
        if (option := keyword_of(value)) not in options:
            raise ValueError(" or ".join(options))
        return option

    return parse


def either(*parsers: Parser) -> Parser:
    """Make a parser that returns the result of the first of `parsers` to accept the value."""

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
    """Make a parser that lets None through, and gives any other value to `parser`."""
    return lambda value: None if value is None else parser(value)


def list_of(parser: Parser) -> Parser:
    """Make a parser that turns a list into a tuple, with each item read by `parser`."""

    def parse(value: object) -> tuple[object, ...]:
        if not isinstance(value, list):
            raise ValueError("a list in square brackets")
        return tuple(map(parser, value))

    return parse


def flag(value: object) -> bool:
    """Parse true or false, quoted or not, in any letter case."""
    if str(value).lower() not in ("true", "false"):
        raise ValueError("true or false")
    return str(value).lower() == "true"


def text(value: object) -> str:
    """Parse any single value other than None as text."""
    if value is None or isinstance(value, list | dict):
        raise ValueError("text")
    return str(value)


def arguments(value: object) -> dict[str, Any]:
    """Parse keyword arguments: a mapping whose keys are all text."""
    if not isinstance(value, dict) or not all(isinstance(key, str) for key in value):
        raise ValueError("named arguments, such as {name: value}")
    return value


def dotted_name(value: object) -> str:
    """Parse a name such as `my_module.MyClass`, without importing it."""
    if not isinstance(value, str) or not re.fullmatch(r"[^\W\d]\w*([.:][^\W\d]\w*)*", value):
        raise ValueError("a dotted name, such as my_module.MyClass")
    return value


def call(value: object) -> tuple[str, dict[str, Any]]:
    """Parse a class's dotted name and the arguments to construct it with.

    It may be written as `name`, `{name: {argument: value}}` or Hydra's `{_target_: name, ...}`.
    """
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
    """Parse a device into its standard spelling: `3` becomes `cuda:3`.

    The text is checked here because torch does not check it: it reads `cuda:259` as GPU 3.
    """
    match = _DEVICE.fullmatch(str(value)) or _DEVICE.fullmatch(str(value).lower())
    if match:
        return f"cuda:{match['index']}" if match["index"] else match[0]
    if isinstance(value, list) or "," in str(value):
        raise ValueError(
            "one device. A run takes several as device=[cuda:0,cuda:1], and a sweep takes each in "
            "turn as -m device=cuda:0,cuda:1"
        )
    near = re.fullmatch(r"(?:gpu|cuda):?0*([0-9]{1,9})?", str(value).lower())
    if near:
        raise ValueError(f"{FORMS}. You may mean {f'cuda:{near[1]}' if near[1] else 'cuda'}")
    raise ValueError(FORMS)


def parse_devices(value: object) -> str:
    """Parse a run's device, or its list of GPUs: `[1, 3]` becomes `[cuda:1,cuda:3]`."""
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        value = [entry.strip(" '\"") for entry in value[1:-1].split(",") if entry.strip()]
    if not isinstance(value, list):
        return parse_device(value)
    devices = list(map(parse_device, value))
    if len(devices) == 1:
        return devices[0]
    if not devices or not all(map(names_a_gpu, devices)):
        raise ValueError(
            "GPUs by number or UUID, such as [cuda:1,cuda:3]. For any two, or for two ranks on the "
            "CPU, give device=cuda or device=cpu with device.count=2"
        )
    return f"[{','.join(devices)}]"


def listed_gpus(devices: str) -> list[str]:
    """Return the entries of a list that `parse_devices` has read. One device has none."""
    return devices[1:-1].split(",") if devices.startswith("[") else []


def is_device(value: str) -> bool:
    """Say whether the text is a valid device, such as `cpu`, `cuda:3` or a UUID, or a list."""
    return all(map(_DEVICE.fullmatch, listed_gpus(value) or [value]))


def names_a_gpu(device: str) -> bool:
    """Say whether a parsed device asks for one particular GPU."""
    return device not in ("auto", "cpu", "cuda")
