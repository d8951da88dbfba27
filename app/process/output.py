"""Where a command's output goes: into its folder's output.log, and with --detach only there.

A detached command is carried out by a process in a session of its own. The command that was typed
shows that process's output until it reports that its request has been accepted.
"""

import contextlib
import os
import select
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from .. import terminal
from ..errors import BerthError
from .parent import describe_exit, start_process
from .signals import handling

OUTPUT = "output.log"
_POLL_SECONDS = 0.05

_is_detached = False
_report: int | None = None  # a pipe to the command that was typed, while that is waiting


def start_detached(module: str, arguments: Sequence[str]) -> int:
    """Call a module's `main` in a process that outlives the terminal, and return an exit code.

    It returns once that process calls `detach`, and then prints only the folder on standard output.
    """
    ours, theirs = os.pipe()
    with tempfile.TemporaryFile() as output:
        environ = os.environ | {"PYTHONUNBUFFERED": "1"}
        process = start_process(
            module, [theirs, *arguments], environ, fds=[theirs], output=output, own_session=True
        )
        os.close(theirs)
        shown, answered, folder = 0, False, b""
        with handling(process.send_signal):
            while not answered:
                if answered := bool(select.select([ours], [], [], _POLL_SECONDS)[0]):
                    folder = os.read(ours, 2**16)
                if answered and not folder:  # the pipe has closed, so it is exiting
                    process.wait()
                while new := os.pread(output.fileno(), 2**16, shown):
                    shown += os.write(2, new)
    if folder:
        print(terminal.printable(os.fsdecode(folder)))
        return 0
    if process.returncode < 0:
        raise BerthError(f"The detached process {describe_exit(process.returncode)}.")
    return process.returncode


def become_detached() -> list[str]:
    """Take the part of the process that `start_detached` started, and return its arguments."""
    global _is_detached, _report
    _is_detached, _report = True, int(sys.argv[2])
    os.set_inheritable(_report, False)
    return sys.argv[3:]


def detach(folder: Path) -> None:
    """If a `--detach` command is waiting, let it return, and write to the folder from now on."""
    global _report
    if _report is None:
        return
    report, _report = _report, None
    with (folder / OUTPUT).open("ab") as log:
        log.write(os.pread(1, os.fstat(1).st_size, 0))
        for fd in (1, 2):
            os.dup2(log.fileno(), fd)
    with contextlib.suppress(BrokenPipeError):
        os.write(report, os.fsencode(folder))
    os.close(report)


@contextlib.contextmanager
def kept_in(folder: Path) -> Iterator[None]:
    """Copy the block's messages to the folder's output.log, unless all output goes there."""
    with contextlib.nullcontext() if _is_detached else terminal.copying(folder / OUTPUT):
        yield
