"""`logs`: print the output of a run, a job or a sweep."""

import argparse
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from ..errors import RequestError
from ..process.output import OUTPUT
from ..stored.latest import resolve_folder
from ..stored.run_status import check_run_or_sweep, is_under_way
from ..terminal import printable

_POLL_SECONDS = 0.2


def main(arguments: list[str]) -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(prog="berth logs", description=__doc__)
    parser.add_argument("folder", type=resolve_folder, metavar="DIR")
    parser.add_argument("-f", "--follow", action="store_true", help="keep printing until it ends")
    args = parser.parse_args(arguments)
    check_run_or_sweep(folder := args.folder.absolute())
    while (path := _log_of(folder)) is None:
        if not is_under_way(folder) and _log_of(folder) is None:
            raise RequestError(f"{folder} has no output. `berth status` says how it stands.")
        if not args.follow:
            print(f"{printable(str(folder))} has no output yet. Add -f to wait.", file=sys.stderr)
            return
        time.sleep(_POLL_SECONDS)
    try:
        for line in _lines(path, args.follow):
            # Of a line that a progress bar has drawn again and again, the last state.
            shown = line.decode(errors="replace").rstrip("\r\n").rpartition("\r")[2]
            print(printable(shown), flush=args.follow)
        sys.stdout.flush()
    except BrokenPipeError:  # as from `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _log_of(folder: Path) -> Path | None:
    """A run in the foreground has only Hydra's log, which is named after hydra.job.name."""
    found = (folder / OUTPUT, folder / "train.log", *sorted(folder.glob("*.log")))
    return next(filter(Path.is_file, found), None)


def _lines(path: Path, follow: bool) -> Iterator[bytes]:
    with path.open("rb") as file:
        begun, chances = b"", 3 if follow else 1  # a process's last words come after its lock ends
        while chances:
            if not follow or not is_under_way(path.parent):
                chances -= 1
            time.sleep(_POLL_SECONDS if follow else 0)
            for piece in file:
                if (begun := begun + piece).endswith(b"\n"):
                    yield begun
                    begun = b""
    if begun:
        yield begun
