"""The ranks that a process starts on its own machine. They end with it."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass

from ..errors import BerthError, RequestError, Stopped, describe
from ..process.child import ChildError
from ..process.parent import Child, ChildLost, Variables, close_all

_AFTER_A_FAILURE = 5.0  # seconds in which they may still close their envs


class RankFailed(ChildLost):
    """Another rank has raised, died or hung."""


@dataclass(frozen=True)
class Ending:
    """Why a run's ranks are to end. The first rank that knows tells the others."""

    message: str = ""  # none, if rank 0 is done or has been stopped
    is_refusal: bool = False
    exit_status: int | None = None  # of a rank that has died

    @classmethod
    def of(cls, who: str, error: BaseException) -> "Ending":
        """Describe what a rank has raised."""
        if isinstance(error, Stopped):
            return cls()
        trace = error.trace if isinstance(error, ChildError) else ChildError.of(error).trace
        original = error.original() if isinstance(error, ChildError) else error
        cause = f" {describe(original)}" if isinstance(original, BerthError) else f"\n{trace}"
        return cls(f"{who} failed:{cause}", isinstance(original, RequestError))

    def as_error(self) -> BaseException:
        """Return what the other ranks raise."""
        if not self.message:
            return Stopped(0)
        if self.is_refusal:
            return RequestError(self.message)
        error = RankFailed(self.message)
        error.exit_status = self.exit_status
        return error


class Peers:
    """Each runs one function, and then waits to be closed."""

    def __init__(self) -> None:
        self._children: dict[int, Child] = {}
        self._running: set[int] = set()

    @property
    def pids(self) -> list[int]:
        """Those of their processes."""
        return [child.pid for child in self._children.values()]

    def start(
        self, rank: int, variables: Variables, function: Callable[..., None], *arguments: object
    ) -> None:
        """Start a rank, which is born with these variables."""
        self._children[rank] = Child(f"rank {rank}", variables, _Done, function, arguments)
        self._running.add(rank)

    def are_running(self) -> bool:
        """Say whether any has yet to be seen to end, by `failure`."""
        return bool(self._running)

    def failure(self) -> Ending | None:
        """Look for a rank that has raised or died since the last call. It does not wait."""
        for rank in sorted(self._running):
            child = self._children[rank]
            if not child.channel.ready(0) and child.wait(0) is None:
                continue
            self._running.remove(rank)
            try:
                child.result()
            except ChildError as error:
                return Ending.of(f"Rank {rank} (pid {child.pid})", error)
            except ChildLost as loss:
                message = str(loss).replace("The rank", "Rank", 1)
                return Ending(message, exit_status=loss.exit_status)
        return None

    def stack(self, rank: int) -> str | None:
        """Return where a rank is, if it is one of these. It works in native code too."""
        return self._children[rank].stack() if rank in self._running else None

    def close(self, seconds: float | None) -> None:
        """Give them that long to close their envs, or with None a moment, and then kill them."""
        deadline = time.monotonic() + (seconds or _AFTER_A_FAILURE)
        with contextlib.ExitStack() as killing:
            for child in self._children.values():
                killing.callback(child.kill)
            while self._running and time.monotonic() < deadline:
                self.failure()
                time.sleep(0.01)
            done = [child for rank, child in self._children.items() if rank not in self._running]
            close_all(done if seconds else [])


class _Done:
    """What a rank's process holds, once its function has returned."""

    def __init__(self, function: Callable[..., None], arguments: tuple[object, ...]) -> None:
        function(*arguments)

    def close(self) -> None:
        """Let the process end."""
