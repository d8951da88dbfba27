"""Keep the config files that a search has read, from which a resume composes its later trials."""

import os
from collections.abc import Mapping
from pathlib import Path

from ..stored.code_version import digest_of
from ..stored.private import write_copy
from .source import FOLDER


def keep_configs(texts: Mapping[str, str], search: Path) -> None:
    """Store each file's text, given by its path, in the search's folder."""
    for path, text in texts.items():
        (copy := _copy_of(path, search)).parent.mkdir(parents=True, exist_ok=True)
        write_copy(Path(path), text.encode(), copy)


def kept_configs(paths: list[str], search: Path) -> dict[str, str]:
    """Read back what `keep_configs` stored of these files."""
    copies = {path: _copy_of(path, search) for path in paths}
    return {path: copy.read_text("utf-8") for path, copy in copies.items() if copy.exists()}


def _copy_of(path: str, search: Path) -> Path:
    return search / FOLDER / "configs" / digest_of(os.fsencode(path))
