"""Spell a run's settings as text, so that two are spelt alike only if they mean the same."""

import json
import re
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

from .fields import Mark, is_under
from .schema import Config
from .variables import stays_unresolved

Settings = dict[str, str]

_UNSET = "unset"  # an argument that was not given, where null is one that was
_INCIDENTAL = Config.keys_with(Mark.INCIDENTAL)
_NAMES = ("env.id", "eval.env", "init_from")  # Berth's keys in which "007" is not 7
_LOOKS_TYPED = re.compile(rf"(?i)(true|false|null|none|{_UNSET}|)$|[\[{{('\"]|(b|Path\()['\"]")


def flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each setting by its dotted key. Only the user's own code can tell null from none."""
    for key, value in values.items():
        name = f"{prefix}{key}"
        if not stays_unresolved(prefix):
            if isinstance(value, dict):
                yield from flat(value, f"{name}.")
            elif value is not None and (value or key != "wrappers"):  # older runs lack some
                yield name, value
        elif not isinstance(key, str) or "." in key:
            yield from flat({f"[{written(key)}]".replace(".", r"\x2e"): value}, prefix)
        elif isinstance(value, dict) and value:
            yield from flat(value, f"{name}.")
        else:
            yield name, value


def defining(settings: Mapping[str, object]) -> Settings:
    """Keep those of the flat settings that define an experiment, each spelt in one way."""
    return {
        key: spelt(key, value) for key, value in settings.items() if not is_under(key, _INCIDENTAL)
    }


def spelt(key: str, value: object) -> str:
    """Spell a value. Berth's keys read "1e5" as 100000, but the user's code gets text as text."""
    if not isinstance(value, str):
        return _number(value) or written(value)
    if not stays_unresolved(key) and key not in _NAMES:
        return _number(value) or value
    if _number(value) or _LOOKS_TYPED.match(value) or not _reads_plainly(value):
        return written(value)
    return value


def spelt_if_absent(key: str) -> str:
    """Return what a label says of a key that a run lacks."""
    if stays_unresolved(key.rpartition(".")[0]):
        return _UNSET
    return "null"


def written(value: object) -> str:
    """Write a value with its type showing, as JSON does where JSON has that type."""
    if isinstance(value, str):
        if _reads_plainly(value):
            return json.dumps(value, ensure_ascii=False)
        return json.dumps(value).replace("  ", r" \u0020")  # a table would show two spaces as one
    if isinstance(value, dict):
        pairs = (f"{written(key)}: {written(part)}" for key, part in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(written, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(written, value))})"
    if isinstance(value, PurePath):
        return f"Path({written(str(value))})"
    if isinstance(value, int | float | None):
        return json.dumps(value)
    return repr(value)


def as_seen(text: str) -> str:
    """Return text as a reader sees it, to whom its spacing and its accents' encoding are lost."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def _reads_plainly(text: str) -> bool:
    return text.isprintable() and text == as_seen(text)


def _number(value: object) -> str | None:
    """Spell a number so that 1e5, 100000 and "100000" come out the same, or return None."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    if isinstance(value, int):
        return str(value)  # as a float, a long one would lose its last digits
    try:
        return repr(float(value)).removesuffix(".0")
    except ValueError:
        return None
