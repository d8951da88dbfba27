"""Find installed fonts for the characters of a figure's labels. Matplotlib's own lacks many."""

import contextlib
import unicodedata
from collections.abc import Iterable, Iterator

import matplotlib
from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

_USUAL = "DejaVu Sans"
_SHAPES_TEXT = matplotlib.__version_info__ >= (3, 11)
_NAMED = 8  # characters, in a notice


class Fonts:
    """The font families that some texts need, and the characters that no installed font has."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._characters = {c for text in texts for c in text if _is_drawn(c)}
        self.families = [_USUAL]
        self._missing = self._characters - _characters_of(_USUAL)
        if not self._missing:
            return
        has = {family: self._missing & _characters_of(family) for family in _installed()}
        while has:
            family = max(has, key=lambda family: len(has[family] & self._missing))
            found = has.pop(family) & self._missing
            if not found:
                break
            self.families.append(family)
            self._missing -= found

    def legible(self, text: str) -> str:
        """Write each character that no font has as its code, where it would be an empty box."""
        return text.translate({ord(c): f"<U+{ord(c):04X}>" for c in self._missing})

    def notices(self) -> list[str]:
        """Say what cannot be drawn as it should be, and what would help."""
        said = []
        if self._missing:
            named = [f"{c} (U+{ord(c):04X})" for c in sorted(self._missing)[:_NAMED]]
            if len(self._missing) > _NAMED:
                named.append(f"{len(self._missing) - _NAMED:,} more")
            said.append(
                f"No installed font has {', '.join(named)}, so the PDFs show these characters' "
                f"codes. Install a font that has them, such as {_suggested(self._missing)}, or "
                "choose other text with --label."
            )
        if not _SHAPES_TEXT and runs_leftward(self._characters):
            said.append(
                f"Matplotlib {matplotlib.__version__} draws right-to-left text backwards in the "
                "PDFs, with its letters unjoined. Install Matplotlib 3.11 or later."
            )
        return said


def runs_leftward(characters: Iterable[str]) -> bool:
    """Say whether any of the characters is of a script that is written from right to left."""
    return any(unicodedata.bidirectional(each) in ("R", "AL") for each in characters)


def _is_drawn(character: str) -> bool:
    selector = unicodedata.name(character, "").startswith("VARIATION SELECTOR")
    return not selector and unicodedata.category(character) not in ("Cc", "Cf", "Cs", "Zs")


def _characters_of(family: str) -> set[str]:
    """Those of the file that Matplotlib would choose. A colour font has no outlines to embed."""
    with contextlib.suppress(OSError, RuntimeError, ValueError):
        wanted = font_manager.FontProperties(family=[family])
        font = FT2Font(font_manager.findfont(wanted, fallback_to_default=False))
        if font.scalable:
            return set(map(chr, font.get_charmap()))
    return set()


def _installed() -> Iterator[str]:
    """Yield the families that have an upright face, those without serifs first."""
    manager = font_manager.fontManager
    known = {entry.fname for entry in manager.ttflist}
    for path in sorted(set(font_manager.findSystemFonts()) - known):  # its list is from a cache
        with contextlib.suppress(OSError, RuntimeError, ValueError):
            manager.addfont(path)
    upright = (entry for entry in manager.ttflist if entry.style == "normal")
    families = {entry.name for entry in upright if str(entry.weight) in ("normal", "400", "500")}
    for family in sorted(families, key=lambda name: ("Sans" not in name, "Mono" in name, name)):
        if "lastresort" not in family.replace(" ", "").lower():  # which has a box for everything
            yield family


def _suggested(characters: Iterable[str]) -> str:
    fonts = set()
    for character in characters:
        script = unicodedata.name(character, "").partition(" ")[0]
        if unicodedata.category(character).startswith("S"):
            fonts.add("Noto Emoji")
        elif unicodedata.east_asian_width(character) in "WF":
            fonts.add("Noto Sans CJK")
        else:
            fonts.add(f"Noto Sans {script.title()}".strip())
    return " and ".join(sorted(fonts))
