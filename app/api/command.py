"""What the process of `berth.train` or `berth.sweep` runs: the bare command, which reports back."""

import json
import os
import signal
import sys
import threading
from pathlib import Path

from .. import cli
from ..errors import RequestError, describe
from ..process.signals import exit_despite_threads


def main() -> None:
    """Read the order from standard input, carry it out, and exit with the command's code."""
    report, lifeline = int(sys.argv[2]), os.dup(0)
    os.set_inheritable(report, False)
    order = json.loads(sys.stdin.readline())
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=_stop_with_caller, args=[lifeline], daemon=True).start()
    sys.path[:] = order["path"]
    sys.argv[:] = ["berth", *(["-m"] if order["sweeping"] else []), *order["overrides"]]

    def say(**facts: object) -> None:
        os.write(report, json.dumps(facts).encode() + b"\n")

    def on_folder(folder: Path, is_sweep: bool) -> None:
        if is_sweep and not order["sweeping"]:
            raise RequestError("These overrides ask for a sweep. Call berth.sweep for that.")
        say(folder=str(folder))

    def command() -> None:
        from ..cli import train

        try:
            train.main(sys.argv[1:], on_folder)
        except BaseException as error:
            say(error=describe(error), refused=isinstance(error, RequestError))
            raise

    code = cli.run(command, resumable=True)
    exit_despite_threads(code)
    sys.exit(code)


def _stop_with_caller(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.kill(os.getpid(), signal.SIGTERM)
