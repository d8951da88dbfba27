"""Keep what comes from `${oc.env:NAME}` out of a stored config, and fill it in as a job starts.

That holds for the user's own arguments and a tracker's settings, where such text is often a secret.
"""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import RequestError, hide

_NAME = r"\$\{oc\.env:([\w.-]+)\}"
REFERENCE = re.compile(rf"\$\{{oc\.decode:{_NAME}\}}|{_NAME}")
_ARGUMENTS = re.compile(r"(callbacks|schedule|\w+\.(wrappers|(?!optimizer_)\w*kwargs))(\.|$)")
_TRACKERS = re.compile(r"tracker\.(project|entity|group|tags)(\.|$)")


def stays_unresolved(key: str) -> bool:
    """Say whether a dotted key is one whose variables are not stored."""
    return bool(_ARGUMENTS.match(key) or _TRACKERS.match(key))


def with_references(value: Any, variables: Mapping[str, str]) -> Any:
    """Put a reference back in the place of each of these variables' text in a resolved value."""
    names = {text: name for name, text in variables.items() if text}
    if not names:
        return value
    texts = re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))))

    def refer(text: str) -> str:
        return texts.sub(lambda match: f"${{oc.env:{names[match[0]]}}}", text)

    referring = map_texts(value, refer)
    if referring == value and isinstance(value, str | list | dict):
        for text, name in names.items():
            if _decoded(text) == value:
                return f"${{oc.decode:${{oc.env:{name}}}}}"
    return referring


def with_variables(value: Any) -> Any:
    """Return a copy of plain values with their references filled in. Each must be set."""

    def fill(text: str) -> object:
        if (whole := REFERENCE.fullmatch(text)) and whole[1]:
            return _decoded(_value_of(whole[1]))
        return REFERENCE.sub(lambda match: _value_of(match[1] or match[2]), text)

    return map_texts(value, fill)


def filled(values: dict[str, Any]) -> dict[str, Any]:
    """Fill in the references of a whole config. Those of a tracker that is not used are left."""
    result = dict(values)
    for group, node in values.items():
        if group == "tracker" and "wandb" not in str(node).lower():
            continue
        if stays_unresolved(group):
            result[group] = with_variables(node)
        elif isinstance(node, dict):
            keys = (key for key in node if stays_unresolved(f"{group}.{key}"))
            result[group] = node | {key: with_variables(node[key]) for key in keys}
    return result


def variables_in(value: object) -> dict[str, str]:
    """Return the value of each variable that plain values refer to, and that is set."""
    names = (match[1] or match[2] for match in REFERENCE.finditer(repr(value)))
    return {name: os.environ[name] for name in names if name in os.environ}


def map_texts(value: Any, change: Callable[[str], object]) -> Any:
    """Return a copy of plain values in which each text, but no key, has been changed."""
    if isinstance(value, dict):
        return {key: map_texts(part, change) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map_texts(part, change) for part in value)
    return change(value) if isinstance(value, str) else value


def _value_of(name: str) -> str:
    if name not in os.environ:
        raise RequestError(
            f"The config takes a value from the variable {name}, which is not set here. Berth "
            "stores no such value, so set it as it was for the run."
        )
    hide(os.environ[name], f"${{oc.env:{name}}}")
    return os.environ[name]


def _decoded(text: str) -> object:
    from omegaconf import OmegaConf  # which no worker needs
    from omegaconf.errors import OmegaConfBaseException

    try:
        config = OmegaConf.create({"text": text, "value": "${oc.decode:${text}}"})
        values: Any = OmegaConf.to_container(config, resolve=True)
    except OmegaConfBaseException:
        return None
    return values["value"]
