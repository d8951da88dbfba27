"""JSON that keeps what plain JSON would change in a config: tuples, bytes, and keys of any type."""

import json
from pathlib import Path, PurePath
from typing import Any

_PAIRS, _TUPLE, _BYTES, _PATH = _TAGS = ("!pairs", "!tuple", "!bytes", "!path")


def to_json(document: object, indent: int | None = None) -> str:
    """Write a document. What JSON lacks becomes a mapping with one key, such as `!tuple`."""
    return json.dumps(_tagged(document), indent=indent, default=str)


def from_json(text: bytes) -> Any:
    """Read what `to_json` wrote, or any plain JSON."""
    return json.loads(text, object_hook=_untagged)


def _tagged(value: object) -> object:
    if isinstance(value, dict):
        if all(isinstance(key, str) and key not in _TAGS for key in value):
            return {key: _tagged(part) for key, part in value.items()}
        return {_PAIRS: [[_tagged(key), _tagged(part)] for key, part in value.items()]}
    if isinstance(value, list):
        return list(map(_tagged, value))
    if isinstance(value, tuple):
        return {_TUPLE: list(map(_tagged, value))}
    if isinstance(value, bytes):
        return {_BYTES: value.hex()}
    return {_PATH: str(value)} if isinstance(value, PurePath) else value


def _untagged(mapping: dict[str, Any]) -> object:
    readers: dict[str, Any] = {_PAIRS: dict, _TUPLE: tuple, _BYTES: bytes.fromhex, _PATH: Path}
    tag = next(iter(mapping), "")
    return readers[tag](mapping[tag]) if len(mapping) == 1 and tag in readers else mapping
