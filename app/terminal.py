"""Print to the terminal. Nothing here interprets markup, so users' text is shown as it is."""

import contextlib
import io
import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TextIO

from rich.console import Console

from .errors import without_secrets

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_copies: list[TextIO] = []


def printable(text: str) -> str:
    """Escape the control characters in `text`, which a terminal would otherwise obey."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def print_whole(text: str) -> None:
    """Print a long text quickly, to a reader that may stop early, as `head` does."""
    try:
        print(printable(text), flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def program_name() -> str:
    """Return the command as it was typed."""
    is_app = Path(sys.argv[0]).parts[-2:] == ("app", "__main__.py")
    return "python -m app" if is_app else "berth"


def columns(rows: Iterable[Sequence[str]]) -> str:
    """Align rows in columns that are never cut or wrapped, so that they read the same in a log."""
    table = list(rows)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


@contextlib.contextmanager
def reserved_output(reserve: bool) -> Iterator[TextIO]:
    """Yield standard output. With `reserve`, all else that is printed goes to standard error."""
    if not reserve:
        yield sys.stdout
        return
    sys.stdout.flush()
    with open(os.dup(1), "w") as reserved:
        os.dup2(2, 1)  # for good, since an env may print as the process exits
        yield reserved


@contextlib.contextmanager
def copying(path: Path) -> Iterator[None]:
    """Append to a file what is logged, or passed to `keep`, within the block."""
    _copies.append(path.open("a", buffering=1, encoding="utf-8"))
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            _copies.pop().close()


def keep(text: str) -> None:
    """Add a line to the file that output is being copied to, if there is one."""
    for file in _copies:
        with contextlib.suppress(OSError):  # a full disk is reported by what matters more
            print(text, file=file)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = printable(without_secrets(self.format(record)))
            if record.levelno >= logging.ERROR:
                keep(text := f"error: {text}")
                err.print(text, style="red")
            elif record.levelno >= logging.WARNING:
                keep(text := f"warning: {text}")
                err.print(text, style="yellow")
            else:
                keep(text)
                out.print(text)
        except Exception:
            self.handleError(record)


_HANDLER = _Handler()


def show_logs() -> None:
    """Send log records to the terminal. Call it again after Hydra replaces the handlers."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for accents under an ASCII locale
    logging.getLogger().addHandler(_HANDLER)
    logging.getLogger("berth").setLevel(logging.INFO)
