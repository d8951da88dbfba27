"""Run the command line from a script or a notebook, in a fresh process."""

import codecs
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from ..errors import BerthError, RequestError
from ..process.parent import describe_exit, start_process
from ..stored.journal import JOURNAL, read_jobs
from .run import Run

_POLL_SECONDS = 0.1


def train(*overrides: str) -> Run:
    """Train one run, as `berth` does with these overrides, and show its progress.

    It raises `BerthError` if the run is refused or fails. An interrupt saves and stops the run, and
    is then raised again.
    """
    folder, error = _call(overrides, sweeping=False)
    if error or folder is None:
        raise error or BerthError("The run ended without saying where its folder is.")
    return Run(folder)


def sweep(*overrides: str) -> list[Run]:
    """Train a sweep, as `berth -m` does with these overrides, and return its runs in order.

    It raises `BerthError` if the sweep is refused. A job that fails has the `status` "failed". An
    interrupt saves and stops every job, and is then raised again.
    """
    folder, error = _call(overrides, sweeping=True)
    if folder is None or isinstance(error, RequestError) or not (folder / JOURNAL).exists():
        raise error or BerthError("The sweep ended without a record of its jobs.")
    runs = [Run(folder / job["folder"]) for job in read_jobs(folder)]
    if error and not any(run.status == "failed" for run in runs):
        raise error
    return runs


def _call(overrides: tuple[str, ...], sweeping: bool) -> tuple[Path | None, BerthError | None]:
    for override in overrides:
        if not isinstance(override, str):
            raise RequestError(
                f"Each override is a text of its own, such as 'seed=1', not {override!r}. "
                "For a list of them, write *overrides."
            )
    on_terminal = sys.stdout is sys.__stdout__ and os.isatty(1)
    # Files, since a pipe would break, and end the run unsaved, if this process were killed.
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as report:
        order = {"overrides": overrides, "sweeping": sweeping, "path": list(map(str, sys.path))}
        process = start_process(
            "api.command",
            [report.fileno()],
            os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"},
            fds=[report.fileno()],
            output=None if on_terminal else output,
            stdin=subprocess.PIPE,
            own_session=True,  # so that a Ctrl-C reaches it once, from here
        )
        assert process.stdin is not None
        with process.stdin:  # it takes the end of this for the caller's death
            process.stdin.write(json.dumps(order).encode() + b"\n")
            process.stdin.flush()
            _follow(process, output.fileno())
        report.seek(0)
        said: dict[str, Any] = {k: v for line in report for k, v in json.loads(line).items()}
    error = None
    if "error" in said:
        error = (RequestError if said["refused"] else BerthError)(said["error"])
    elif process.returncode:
        error = BerthError(f"Berth's process {describe_exit(process.returncode)}.")
    return Path(said["folder"]) if "folder" in said else None, error


def _follow(process: "subprocess.Popen[bytes]", output: int) -> None:
    """Show the process's output until it ends, and pass each interrupt on to it."""
    decoder, shown = codecs.getincrementaldecoder("utf-8")("replace"), 0
    interrupt: KeyboardInterrupt | None = None
    while True:
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_SECONDS)
            ended = process.returncode is not None
            while new := os.pread(output, 2**16, shown):
                shown += len(new)
                print(decoder.decode(new), end="", flush=True)
            if ended:
                break
        except KeyboardInterrupt as error:
            interrupt = error
            process.send_signal(signal.SIGINT)
    if interrupt:
        raise interrupt
