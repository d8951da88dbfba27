"""The command line. Each command has a file here, which parses, calls the library and prints."""

import importlib
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable

from .. import terminal
from ..errors import (
    BerthError,
    RequestError,
    Stopped,
    describe,
    explaining_storage,
    suggest,
    without_secrets,
)
from ..process.importing import keeping_objects
from ..process.launch import adopt_torchruns
from ..process.output import start_detached
from ..process.signals import exit_despite_threads, handling, stop_now

log = logging.getLogger(__name__)

COMMANDS = (
    *("plan", "resume", "evaluate", "export", "report", "doctor"),
    *("status", "logs", "stop", "clean"),
    *("ls", "diff", "rerun", "fork"),
)
_TRAINING = ("resume", "rerun", "fork")
_DETACH = "--detach"


def main() -> int:
    """Run the command that `sys.argv` names, and return its exit code."""

    def command() -> None:
        name, arguments = _split(sys.argv[1:])
        with keeping_objects():
            module = importlib.import_module(f".{name}", __name__)
        module.main(arguments)

    given = [argument for argument in sys.argv[1:] if argument != _DETACH]
    trains = not given or given[0] in _TRAINING or given[0] not in COMMANDS
    if trains and (launch := adopt_torchruns()):
        from .launched import run_as_rank

        code = run_as_rank(launch, command, run)
    elif trains and given != sys.argv[1:]:
        return _detach(given)
    else:
        code = run(command, resumable=trains)
    exit_despite_threads(code)
    return code


def run(command: Callable[[], None], *, resumable: bool) -> int:
    """Call a command, show any error that it raises, and return the exit code."""
    terminal.show_logs()
    logging.raiseExceptions = False  # a full disk is reported once, not for every line of the log
    # `python -m app` imports from the current folder, so the console script must too.
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        if sys.platform == "win32":
            raise RequestError("Berth does not run on Windows itself. Run it under WSL2.")
        with handling(stop_now), explaining_storage(resumable=resumable):
            command()
    except BerthError as error:
        log.error("%s", describe(error))
        return error.exit_code
    except Stopped as stop:
        log.info("%s", stop)
        return stop.exit_code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception:
        log.error("The run failed.\n%s", without_secrets(traceback.format_exc().rstrip()))
        return 1
    return 0


def _detach(arguments: list[str]) -> int:
    codes: list[int] = []
    failure = run(lambda: codes.append(start_detached("cli.detached", arguments)), resumable=True)
    return failure or codes[0]


def _split(arguments: list[str]) -> tuple[str, list[str]]:
    if arguments[:1] in (["-m"], ["--multirun"]) and arguments[1:2] in (["rerun"], ["fork"]):
        return arguments[1], [arguments[0], *arguments[2:]]
    if not arguments or not arguments[0].isidentifier():
        return "train", arguments
    first, *rest = arguments
    if first not in COMMANDS:
        raise RequestError(
            f"'{first}' is not a command.{suggest(first, COMMANDS)} To train, give only key=value "
            f"overrides. The other commands are: {', '.join(COMMANDS)}. See --help."
        )
    return first, rest
