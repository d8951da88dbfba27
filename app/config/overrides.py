"""Rewrite overrides that are natural to type, but that Hydra would refuse or misread."""

import re

from hydra.core.override_parser.types import Quote, QuotedString

from app.config.device import parse_device
from app.errors import RequestError

GROUPS = ("device", "vecenv", "policy", "algo", "env", "preset", "engine", "tracker")

# Free-form mappings: their keys cannot be listed beforehand, so they need no `+`.
_OPEN = re.compile(r"(env\.(kwargs|normalize)|\w+\.(\w+_kwargs|action_noise|net_arch))(\.[\w.]+)?")
# Hydra's grammar takes no accents and few symbols unless they are quoted.
_PLAIN_TEXT = re.compile(r"[^\[{'\",]*[^\x00-\x7f][^,]*|[^\[{'\",(]*[~=#!&;<>^`][^,]*")


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def normalise(override: str) -> str:
    key, equals, value = override.partition("=")
    if not equals:
        return override
    if key in GROUPS:
        return f"{key}={_group_option(key, value)}"
    is_path = key in ("hydra.run.dir", "hydra.sweep.dir") and not value.startswith(("'", '"'))
    if is_path or _PLAIN_TEXT.fullmatch(value):
        value = quoted(value)
    return f"++{key}={value}" if _OPEN.fullmatch(key) else f"{key}={value}"


def _group_option(group: str, value: str) -> str:
    # Given a list, Hydra would keep its last entry without a word.
    if value.startswith("["):
        raise RequestError(
            f"{group}={value}: a run has one {group}. "
            f"To run each in turn, sweep: -m {group}={value.strip('[]')}"
        )
    # Hydra takes only text as a group's option.
    if re.fullmatch(r"[-+]?[\d_.]+(e[-+]?\d+)?|true|false|null|inf|nan|", value, re.IGNORECASE):
        if group != "device":
            return quoted(value or " ")
        try:
            return parse_device(value)
        except ValueError as expected:
            raise RequestError(f"device={value}: expected {expected}.") from None
    return value
