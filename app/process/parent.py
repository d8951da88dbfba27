"""The one module that writes process environments and starts children.

A child is a fresh interpreter, born with its variables and in a process group of its own. It
holds one object, whose methods its parent calls; child.py is that side.
"""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, BinaryIO, TypeVar

from ..errors import BerthError
from .child import CLOSING, STACK_SIGNAL, Channel, ChildError, encode

log = logging.getLogger(__name__)

# How many seconds a silent process gets before the user is shown where it is.
PATIENCE = float(os.environ.get("BERTH_PATIENCE", 60))
_LINES_WHILE_WAITING = 12  # of its stack, which is hundreds of frames deep in a compiler
# How many seconds each env has to close, and a child to finish what it is doing before that.
CLOSE_SECONDS = PATIENCE / 2
_BUSY_SECONDS = 5.0

T = TypeVar("T")
Variables = Mapping[str, str | None]  # None removes a variable

# The path is given, since a checkout need not be installed.
_START = "import sys; sys.path[0] = sys.argv[1]; from berth.{} import main; main()"
_PACKAGE_ROOT = str(Path(__file__).parents[2])

# A group rather than a session, which Linux would schedule as if it were another user's work.
_OWN_GROUP: dict[str, Any] = (
    {"process_group": 0} if sys.version_info >= (3, 11) else {"preexec_fn": os.setpgrp}
)

# The earlier values of the variables that were written into this process.
_replaced: dict[str, str | None] = {}
_kept_open: list[int] = []


def set_planned_variables(variables: Mapping[str, str]) -> None:
    """Give this process its planned variables. Call it before torch or user code is imported."""
    for name, value in variables.items():
        _replaced.setdefault(name, os.environ.get(name))
        os.environ[name] = value


def restore_variables(names: Iterable[str]) -> None:
    """Undo `set_planned_variables` for these names."""
    for name in _replaced.keys() & set(names):
        if (value := _replaced.pop(name)) is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def set_as_users(variables: Mapping[str, str]) -> None:
    """Give this process and its children variables, as if the user's shell had."""
    os.environ.update(variables)


def replace_inherited(variables: Variables) -> None:
    """Treat these values as the user's for later children, in place of what a scheduler set."""
    _replaced.update(variables)


def keep_open(fds: Sequence[int]) -> None:
    """Pass these file descriptors to every later child, so that a lease lasts until all end."""
    _kept_open.extend(fds)


def kept_open() -> list[int]:
    """Return the file descriptors that `keep_open` was given: this process's leases."""
    return list(_kept_open)


def inherited_environ(variables: Variables | None = None) -> dict[str, str]:
    """Return the environment as the user set it, with `variables` on top.

    The planned variables are left out, so that one process's settings never reach another.
    """
    merged = {**os.environ, **_replaced, **(variables or {})}
    return {name: value for name, value in merged.items() if value is not None}


def start_process(
    module: str,
    arguments: Iterable[object],
    environ: Mapping[str, str],
    *,
    fds: Sequence[int],
    output: IO[bytes] | None,
    stdin: int = subprocess.DEVNULL,
    own_session: bool = False,
) -> "subprocess.Popen[bytes]":
    """Call `main` of one of Berth's modules in a fresh interpreter. Every child starts here.

    Its `arguments` begin at `sys.argv[2]`. It leads a process group, or with `own_session` also
    leaves the terminal.
    """
    command = [sys.executable, "-c", _START.format(module), _PACKAGE_ROOT, *map(str, arguments)]
    apart: dict[str, Any] = {"start_new_session": True} if own_session else _OWN_GROUP
    return subprocess.Popen(
        command, env=environ, stdin=stdin, stdout=output, stderr=output, pass_fds=fds, **apart
    )


def call_in_child(function: Callable[..., T], *arguments: object, variables: Variables) -> T | None:
    """Call `function` in a throwaway process. Return None if it fails, crashes or hangs."""
    child = Child("probe", variables, function, *arguments)
    try:
        child.result(timeout=60)
        answer: T = child.call(None)
    except (BerthError, ChildError):
        return None
    finally:
        child.kill()
    return answer


class ChildLost(BerthError):
    """A child process died, or did not answer in time."""

    exit_status: int | None = None  # the child's, if it died


class Child:
    """A process that holds the object `build(*arguments)`, whose methods the parent calls.

    The first `result()` waits until the object has been built.
    """

    def __init__(
        self,
        name: str,
        variables: Variables,
        build: Callable[..., object],
        *arguments: object,
        fds: Sequence[int] = (),
        output: BinaryIO | None = None,
    ) -> None:
        """Start the process. It ignores stop signals, unless it is a job with its own `output`."""
        self.name = name
        (their_read, our_write), (our_read, their_write) = os.pipe(), os.pipe()
        their_lifeline, self._lifeline = os.pipe()
        self._stacks = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `kill`)
        theirs = (their_read, their_write, their_lifeline, os.dup(self._stacks.fileno()))
        self.channel = Channel(our_read, our_write)
        self._process = start_process(
            "process.child",
            [*theirs, f"berth {name}"],
            inherited_environ(variables),
            fds=(*theirs, *fds, *_kept_open),
            output=output,
        )
        self.pid = self._process.pid
        self._killed = False
        for fd in theirs:
            os.close(fd)
        with contextlib.suppress(BrokenPipeError):
            self.channel.send((sys.path, sys.argv, output is None))
            self.channel.send((build, arguments))

    def hold_to_core(self, core: int) -> None:
        """Pin the child to one core, with batch scheduling.

        On waking it then does not preempt its parent, which may have others still to wake.
        """
        with contextlib.suppress(OSError):
            os.sched_setaffinity(self.pid, {core})
            os.sched_setscheduler(self.pid, os.SCHED_BATCH, os.sched_param(0))

    def request(self, method: str | None, *arguments: object) -> None:
        """Start a call of the held object's method; None asks for the object itself."""
        self.repeat(encode((method, arguments)))

    def repeat(self, call: bytes) -> None:
        """Like `request`, but for a `(method, arguments)` that was encoded beforehand."""
        try:  # noqa: SIM105 (`suppress` is slow for the path of every step)
            self.channel.send_encoded(call)
        except BrokenPipeError:
            pass  # `result` will say how it died

    def result(self, timeout: float | None = None) -> Any:
        """Wait for the oldest unanswered call's result. What it raised becomes a `ChildError`."""
        if not self.channel.linger():
            self._wait_for_answer(timeout)
        try:
            answer = self.channel.receive()
        except EOFError:
            raise self._death() from None
        if isinstance(answer, ChildError):
            raise answer
        return answer

    def call(self, method: str | None, *arguments: object) -> Any:
        """Call a method of the held object, and wait for its result."""
        self.request(method, *arguments)
        return self.result()

    def skip_to(self, answer: object, timeout: float | None) -> None:
        """Read up to the end of this answer, though an interrupt has left half a message."""
        end, seen = encode(answer), b""
        while not seen.endswith(end):
            self._wait_for_answer(timeout)
            if not (more := self.channel.receive_bytes()):
                raise self._death()
            seen = seen[-len(end) :] + more

    def terminate(self) -> None:
        """Ask the child to stop, with SIGTERM."""
        self._process.terminate()

    def kill(self) -> None:
        """Kill the child and every process that it started, and close the pipes."""
        if self._killed:
            return
        self._killed = True
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.wait()
        self.channel.close()
        self._stacks.close()
        os.close(self._lifeline)

    def stack(self) -> str:
        """Return the child's current Python stack. This works while it is in native code too."""
        start = self._stacks.seek(0, os.SEEK_END)
        self._process.send_signal(STACK_SIGNAL)
        time.sleep(0.2)
        dump = os.pread(self._stacks.fileno(), 2**16, start).decode(errors="replace")
        return dump.rstrip() or "(it did not say)"

    def wait(self, seconds: float) -> int | None:
        """Wait up to `seconds` for the child to exit. Return its exit code, or None."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return self._process.returncode

    def _wait_for_answer(self, timeout: float | None) -> None:
        start, told = time.monotonic(), False
        while not self.channel.ready(0.1):
            # A process that it forked may hold the pipe open after its death.
            if self._process.poll() is not None and not self.channel.ready(0):
                raise self._death()
            waited = time.monotonic() - start
            if timeout is not None and waited > timeout:
                stack = self.stack()
                self.kill()
                raise ChildLost(f"The {self.name} did not answer in {timeout:g} s, at:\n{stack}")
            if timeout is None and waited > PATIENCE and not told:
                told = True
                log.warning(
                    "Still waiting for the %s after %g s. To give up on a stuck env, set "
                    "vecenv.step_timeout. It is at:\n%s",
                    self.name,
                    PATIENCE,
                    "\n".join(self.stack().splitlines()[:_LINES_WHILE_WAITING]),
                )

    def _death(self) -> ChildLost:
        status = self.wait(5)
        loss = ChildLost(f"The {self.name} (pid {self.pid}) {describe_exit(status)}.")
        loss.exit_status = status
        return loss


def close_all(children: Sequence[Child], seconds: float = CLOSE_SECONDS) -> None:
    """Have each child call its object's `close` and exit, and kill those that take too long.

    Each has `seconds` from when it begins to close.
    """
    try:
        living = [child for child in children if seconds and child.wait(0) is None]
        for child in living:
            child.request("close")
        closing = [_Closing(child, seconds) for child in living]
        while closing := [each for each in closing if not each.is_over()]:
            closing[0].child.wait(0.01)
    finally:
        for child in children:
            child.kill()


class _Closing:
    """Follows a child that has been told to close. It may first have answers to get rid of."""

    def __init__(self, child: Child, seconds: float) -> None:
        self.child, self._seconds = child, seconds
        self._deadline = time.monotonic() + _BUSY_SECONDS
        self._seen = b""

    def is_over(self) -> bool:
        child, sign = self.child, encode(CLOSING)
        while child.channel.ready(0) and (more := child.channel.receive_bytes()):
            self._seen = self._seen[-len(sign) :] + more
            if self._seen.endswith(sign):
                self._deadline = time.monotonic() + self._seconds + _BUSY_SECONDS
        if (code := child.wait(0)) is None and time.monotonic() < self._deadline:
            return False
        if code:
            log.warning("The %s %s as it closed.", child.name, describe_exit(code))
        elif code is None:
            log.warning("The %s did not close, and is killed at:\n%s", child.name, child.stack())
        return True


def describe_exit(code: int | None) -> str:
    """Say how a process ended, such as "exited with code 1"."""
    if code is None:
        return "closed its connection"
    if code >= 0:
        return f"exited with code {code}"
    if -code == signal.SIGKILL:
        return "was killed by SIGKILL, which usually means that the node ran out of memory"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-code, -code)} ({signal.strsignal(-code)})"
