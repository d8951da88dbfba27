"""Give `breakpoint()` in an env a prompt that the progress bar does not draw over."""

import os
import sys
from typing import Any

from rich.file_proxy import FileProxy

from app import terminal


def clear_the_way_for_breakpoints() -> None:
    """A debugger that the user has chosen, or switched off, is left as it is."""
    if sys.breakpointhook is sys.__breakpointhook__ and not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = _debug


def _debug(*_: Any, header: str = "", **__: Any) -> None:
    import pdb

    if isinstance(sys.stdout, FileProxy):  # the bar's, which holds back an unfinished line
        sys.stdout = sys.stdout.rich_proxied_file
    terminal.out.show_cursor()
    print(f"\n{header}")
    pdb.Pdb().set_trace(sys._getframe(1))
