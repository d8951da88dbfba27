"""Say whether torchrun or Slurm has started this process as one rank of a run."""

import os
from dataclasses import dataclass

_OF_TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_AT_START = dict(os.environ)


@dataclass(frozen=True)
class Launch:
    """This process's place among those that were started together, perhaps on several machines."""

    rank: int
    count: int
    local_rank: int  # among those of this machine
    local_count: int
    host: str  # of the store through which they meet
    port: int
    attempt: str = ""  # which tells them from those of an earlier start on the same store
    has_store: bool = False  # whether the launcher keeps that store. If not, rank 0 does.
    scheduled: bool = False  # whether a scheduler has granted it its cores and GPUs


_current: Launch | None = None


def current_launch() -> Launch | None:
    """Return what `adopt_torchruns` has found, if it has been called."""
    return _current


def adopt_torchruns() -> Launch | None:
    """Take the place that torchrun gives this process. What it starts has no such place."""
    global _current
    environ = os.environ
    if "TORCHELASTIC_RUN_ID" not in environ or environ.get("WORLD_SIZE", "1") == "1":
        return None
    rank, count, local_rank, local_count = (int(environ.pop(name)) for name in _OF_TORCHRUN)
    _current = Launch(
        rank,
        count,
        local_rank,
        local_count,
        host=environ["MASTER_ADDR"],
        port=int(environ["MASTER_PORT"]),
        attempt=environ.get("TORCHELASTIC_RESTART_COUNT", ""),
        has_store=environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
    )
    return _current


def changed_since_start(environ: dict[str, str]) -> dict[str, str]:
    """Return those of some variables that this process was not started with."""
    return {name: value for name, value in environ.items() if _AT_START.get(name) != value}
