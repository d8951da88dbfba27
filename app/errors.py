"""Errors meant for users: each is shown as its message alone, and has an exit code."""

import contextlib
import difflib
import errno
import importlib.util
import shlex
import signal
import sys
from collections.abc import Iterable, Iterator

_hidden: dict[str, str] = {}  # each text that may be a secret, and what is shown in its place
_SHORTEST_SECRET = 6


class BerthError(Exception):
    """The run failed, and the message says why."""

    exit_code = 1


class RequestError(BerthError):
    """The request is wrong or cannot be met. The message names the cause and the remedy."""

    exit_code = 2
    # The config keys at fault, where the message also names others, such as the valid ones.
    keys: tuple[str, ...] = ()

    def about(self, *keys: str) -> "RequestError":
        """Return this error, with the config keys at fault recorded."""
        self.keys = keys
        return self


class Stopped(SystemExit):
    """A signal stopped the work. As a `SystemExit`, it passes through `except Exception`."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.number = number
        self.exit_code = 128 + number

    def __str__(self) -> str:
        return f"Stopped by {signal.Signals(self.number).name}."


class Paused(Stopped):
    """A run has saved at a step at which it was to stop, to go on with other values."""

    def __init__(self) -> None:
        super().__init__(0)

    def __str__(self) -> str:
        return "Paused."


def suggest(typed: str, known: Iterable[str]) -> str:
    """Return " Did you mean X?" for the closest of `known`, or "" if none is close."""
    by_lower = {name.lower(): name for name in known}
    close = difflib.get_close_matches(typed.lower(), by_lower, n=1)
    return f" Did you mean {by_lower[close[0]]}?" if close else ""


def missing_extra(subject: str, extra: str) -> RequestError:
    """Make the error that says `subject` needs an optional extra, and how to install it."""
    return RequestError(
        f"{subject} needs the {extra} extra. Install it with: "
        f"{shlex.quote(sys.executable)} -m pip install 'berth-rl[{extra}]'"
    )


def check_extra(subject: str, extra: str, *modules: str) -> None:
    """Raise unless the extra's `modules` are installed; by default, the one of its own name."""
    if not all(map(importlib.util.find_spec, modules or [extra])):
        raise missing_extra(subject, extra)


@contextlib.contextmanager
def explaining_storage(*, resumable: bool = True) -> Iterator[None]:
    """Turn a full or read-only disk into a `BerthError`. Only training is `resumable`."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS):
            raise
        then = "use `berth resume`" if resumable else "give the command again"
        raise BerthError(
            f"Cannot write {error.filename or 'to the run folder'}: {error.strerror}. What was "
            f"saved before is intact. Make room or move the folder, then {then}."
        ) from None


def hide(text: str, shown: str) -> None:
    """Keep a text out of the messages that this process shows and stores from now on."""
    if len(text) >= _SHORTEST_SECRET:
        _hidden[text] = shown


def without_secrets(message: str) -> str:
    """Return a message without the texts that `hide` was given."""
    for text, shown in _hidden.items():
        message = message.replace(text, shown)
    return message


def with_secrets(text: str) -> str:
    """Undo `without_secrets`, with the texts that `hide` has been given in this process."""
    for secret, shown in _hidden.items():
        text = text.replace(shown, secret)
    return text


def describe(error: BaseException) -> str:
    """Word an exception for the user: its message, after its type unless it is one of ours."""
    if isinstance(error, BerthError | Stopped):
        return without_secrets(str(error))
    return without_secrets(f"{type(error).__name__}: {error}")


def last_line(text: object) -> str:
    """Return the last line of an error's text, which in a traceback names the exception."""
    return str(text or "").strip().rpartition("\n")[2]
