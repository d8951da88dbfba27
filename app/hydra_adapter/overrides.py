"""Read overrides, rewriting those that are natural to type but that Hydra would misread."""

import re
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from ..config.fields import ambiguous_count, parse_devices
from ..config.schema import GROUPS, is_count
from ..errors import RequestError

# A plain lower-case word is not taken for one: it may be a file of the user's.
ENV_ID = re.compile(r"(?=.*(:|[A-Z]|-v\d+$)|brax/|genesis/)[\w.:/-]+")

# Free-form mappings: their keys cannot be listed beforehand, so they need no `+`.
_OPEN = re.compile(
    r"(env\.(atari|normalize)|\w+\.(\w*kwargs|action_noise|net_arch)"
    r"|hydra\.launcher\.(init|additional_parameters))(\.[\w.-]+)?"
)
_LIST = re.compile(r"""['"]?(\[[^]]*])['"]?""")
# Hydra's grammar takes no accents and few symbols unless they are quoted.
_PLAIN_TEXT = re.compile(r"[^\[{'\",]*[^\x00-\x7f][^,]*|[^\[{'\",(]*[~=#!&;<>^`][^,]*")


def quoted(text: str) -> str:
    """Quote text for Hydra's override grammar."""
    return QuotedString(text, Quote.single).with_quotes()


def is_path(option: str) -> bool:
    """Say whether a group's option is a file's path."""
    return option.lower().endswith((".yml", ".yaml"))


def normalise(override: str) -> str:
    """Rewrite one override into the form that Hydra needs."""
    key, equals, value = override.partition("=")
    if not equals:
        return override
    if (expected := ambiguous_count(value)) and is_count(key):
        raise RequestError(f"{key}={value}: expected {expected}.")
    for count in re.findall(r"timesteps\s*:\s*([\d.]+)", value) if key == "schedule" else ():
        if expected := ambiguous_count(count):
            raise RequestError(f"schedule: timesteps={count}: expected {expected}.")
    if key in ("preset", "experiment", "+experiment"):
        paths = [quoted(o) if is_path(o) and "\\" not in o else o for o in value.split(",")]
        key, value = key.removeprefix("+"), ",".join(paths)
    if key in GROUPS or key == "experiment":
        return f"{key}={_group_option(key, value)}"
    if key in ("name", "tags"):
        return f"{key}={_as_labels(value, as_list=key == 'tags')}"
    is_folder = key in ("hydra.run.dir", "hydra.sweep.dir") and not value.startswith(("'", '"'))
    if is_folder or _PLAIN_TEXT.fullmatch(value):
        value = quoted(value)
    return f"++{key}={value}" if _OPEN.fullmatch(key) else f"{key}={value}"


def _as_labels(value: str, as_list: bool) -> str:
    """Quote each label, or Hydra would read 1.10 as a number, and refuse `(v2)`."""
    if value.startswith(("'", '"')) or re.search(r"""[,\[]\s*['"]|\\""", value) or value == "null":
        return value
    is_list = as_list and value.startswith("[") and value.endswith("]")
    if is_list and re.search(r"[\[\]]", value[1:-1]):  # a sweep over lists
        return value
    parts = (value[1:-1] if is_list else value).split(",")
    labels = ",".join(quoted(part.strip()) for part in parts if part.strip())
    return f"[{labels}]" if is_list else labels or "null"


def _group_option(group: str, value: str) -> str:
    if group == "tracker" and value.startswith("["):
        return value.lower() if value.strip("[] ") else "local"
    if group == "device" and "[" in value:  # in a sweep, there may be several lists
        return _LIST.sub(lambda match: quoted(_devices(match[1])), value)
    # Given a list, Hydra would keep its last entry without a word.
    if value.startswith("["):
        raise RequestError(
            f"{group}={value}: a run has one {group}. "
            f"To run each in turn, sweep: -m {group}={value.strip('[]')}"
        )
    # Hydra takes only text as a group's option.
    if re.fullmatch(r"[-+]?[\d_.]+(e[-+]?\d+)?|true|false|null|inf|nan|", value, re.IGNORECASE):
        return _devices(value) if group == "device" else quoted(value or " ")
    return value


def _devices(value: str) -> str:
    try:
        return parse_devices(value)
    except ValueError as expected:
        raise RequestError(f"device={value}: expected {expected}.") from None


def parse_overrides(overrides: list[str]) -> dict[str, Any]:
    """Read overrides for a stored run into dotted keys and their values."""
    return dict(map(_parse, overrides))


def _parse(override: str) -> tuple[str, Any]:
    try:
        parsed = OverridesParser.create().parse_override(normalise(override))
    except HydraException as error:
        raise RequestError(f"Cannot read {override}: {str(error).splitlines()[0]}") from None
    if parsed.is_sweep_override() or parsed.is_delete():
        raise RequestError(f"Give one value for a key here, not {override}.")
    key, value = parsed.key_or_group, parsed.value()
    if key.startswith(("hydra.", "hydra/")):
        raise RequestError(f"Leave {key} out: Hydra's keys do not apply to a stored run.")
    if key in GROUPS and not isinstance(value, dict):
        key = f"{key}.{GROUPS[key]}"
    return key, value
