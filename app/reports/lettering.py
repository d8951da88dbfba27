"""Fit labels into a figure's few lines, so that each can still be read and told from the others."""

import textwrap
import unicodedata
from collections.abc import Sequence

from ..config.spelling import as_seen
from ..terminal import printable
from .fonts import Fonts, runs_leftward
from .labels import noted, numbered

_LINES = 4
_CUT = "..."


class Lettering:
    """Sets labels in the fonts that there are."""

    def __init__(self, fonts: Fonts) -> None:
        self._fonts = fonts

    def fitted(self, labels: Sequence[tuple[str, str]], width: int) -> list[str]:
        """Wrap each label and its note to lines of `width` letters. A note is never cut."""
        texts = [printable(self._fonts.legible(as_seen(label))) for label, _ in labels]
        short = numbered([_shortened(text, texts, _LINES * width) for text in texts])
        notes = [note for _, note in labels]
        return [_with_note(*pair, width) for pair in zip(short, notes, strict=True)]


def width_of(text: str) -> int:
    """Return about how many Latin letters the text is wide. A CJK character takes two."""
    return len(text) + sum(unicodedata.east_asian_width(c) in "WF" for c in text)


def _shortened(text: str, everyones: Sequence[str], most: int) -> str:
    """Cut a long text to its start, and the part in which it leaves the one most like it."""
    if len(text) <= most:
        return text
    shared = [_shared_start(text, other) for other in everyones if other != text]
    parting = max(shared, default=0)
    if parting < most * 3 // 4:
        return text[:most] + _CUT
    start = parting - most // 4
    end = start + most // 2
    return text[: most // 2] + _CUT + text[start:end] + (_CUT if text[end:] else "")


def _shared_start(text: str, other: str) -> int:
    differing = (n for n, pair in enumerate(zip(text, other, strict=False)) if pair[0] != pair[1])
    return next(differing, min(len(text), len(other)))


def _with_note(label: str, note: str, width: int) -> str:
    """A note gets its own line if it would be broken, or be reordered by right-to-left text."""
    whole = noted(label, note)
    if note and (width_of(whole) > width or runs_leftward(label)):
        return f"{_wrapped(label, width)}\n{_wrapped(f'({note})', width)}"
    return _wrapped(whole, width)


def _wrapped(text: str, width: int) -> str:
    letters = width * len(text) // max(1, width_of(text))
    return textwrap.fill(text, max(1, letters)) or " "
