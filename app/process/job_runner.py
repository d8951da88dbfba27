"""What a sweep's job runs in its own process. It imports little, so that jobs start quickly."""

import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..errors import BerthError, RequestError, describe, without_secrets
from .parent import ChildLost, keep_open
from .pickling import dumps


@dataclass(frozen=True)
class Outcome:
    """How a job's function ended."""

    result: bytes | None  # pickled, so that one which cannot be read fails only its own job
    error: str | None = None
    worth_retrying: bool = True
    killed: bool = False


class JobRunner:
    """Holds a job's leases, and runs its function."""

    def __init__(self, leases: Sequence[int]) -> None:
        keep_open(leases)

    def run(self, function: Callable[[], object]) -> Outcome:
        """Call the function. If it fails, print the error into the job's log."""
        try:
            result = function()
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # or finished work would be done again
            return Outcome(dumps(result))
        except Exception as error:
            if isinstance(error, BerthError):
                print(f"error: {describe(error)}", file=sys.stderr)
            else:
                sys.stderr.write(without_secrets("".join(traceback.format_exception(error))))
            return Outcome(
                None, describe(error), not isinstance(error, RequestError), _killed(error)
            )

    def close(self) -> None:
        """Let the process end."""


def _killed(error: BaseException | None) -> bool:
    """Whether a SIGKILL to one of the job's own children, such as a worker, led to this error."""
    if isinstance(error, ChildLost) and error.exit_status == -signal.SIGKILL:
        return True
    return error is not None and _killed(error.__context__)
