"""Refuse interpolations that stand for more than a file may hold, before any is resolved.

OmegaConf resolves a reference anew each time, so forty lines that each double the one before
would take for ever. Here each key is measured once.
"""

import re
from typing import Any, NamedTuple

from app.errors import RequestError

MAX_BYTES = 256 * 1024
MAX_VALUES = 10_000  # with every alias expanded
MAX_DEPTH = 32

Key = tuple[str, ...]

# What `${...}` refers to, directly or through one of the resolvers that take a key.
_REFERENCE = re.compile(r"\$\{\s*(?:oc\.(?:select|deprecated|dict\.\w+):\s*['\"]?)?([\w.\[\]-]+)")


class _Size(NamedTuple):
    values: int = 0
    characters: int = 0
    depth: int = 0  # of references to references


def check_expansion(values: dict[str, Any]) -> None:
    """`values` is a config, unresolved."""
    measure = _Measure(values)
    total = _Size()
    for key in measure.interpolations:
        try:
            total = _sum([total, measure.size(key)])
        except RecursionError:
            total = _Size(depth=MAX_DEPTH + 1)
        if total.values > MAX_VALUES or total.characters > MAX_BYTES or total.depth > MAX_DEPTH:
            raise RequestError(
                f"{'.'.join(key)}: interpolations may stand for {MAX_VALUES:,} values and "
                f"{MAX_BYTES // 1024} KiB in all, {MAX_DEPTH} deep. Write fewer of them."
            )


class _Measure:
    def __init__(self, values: dict[str, Any]) -> None:
        self._leaves: dict[Key, str] = {}
        self._children: dict[Key, list[Key]] = {}
        self._sizes: dict[Key, _Size] = {}
        self._index((), values)
        self.interpolations = [key for key, text in self._leaves.items() if "${" in text]

    def size(self, key: Key) -> _Size:
        if key not in self._sizes:
            self._sizes[key] = _Size()  # a loop is OmegaConf's to report
            if key in self._children:
                self._sizes[key] = _sum([_Size(1), *map(self.size, self._children[key])])
            else:
                text = self._leaves[key]
                targets = [self._target(key, name) for name in _REFERENCE.findall(text)]
                inner = _sum([self.size(target) for target in targets if target])
                self._sizes[key] = _Size(
                    inner.values + 1, inner.characters + len(text), inner.depth + bool(targets)
                )
        return self._sizes[key]

    def _index(self, key: Key, value: Any) -> None:
        if isinstance(value, dict | list):
            self._children[key] = []
            for name, part in value.items() if isinstance(value, dict) else enumerate(value):
                self._children[key].append((*key, str(name)))
                self._index((*key, str(name)), part)
        else:
            self._leaves[key] = str(value)

    def _target(self, source: Key, name: str) -> Key | None:
        """The key that `name` means, or the interpolation that it leads through."""
        dots = len(name) - len(name.lstrip("."))
        key = source[:-dots] if dots else ()
        for part in re.findall(r"[\w-]+", name):
            if (key := (*key, part)) in self._leaves:
                return key
        return key if key in self._children and key != source[: len(key)] else None


def _sum(sizes: list[_Size]) -> _Size:
    return _Size(
        sum(size.values for size in sizes),
        sum(size.characters for size in sizes),
        max((size.depth for size in sizes), default=0),
    )
