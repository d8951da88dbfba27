"""Slurm's commands, run without the variables of the launcher's own shell or allocation."""

import contextlib
import os
import re
import subprocess
import time
from collections.abc import Iterator, Sequence

import submitit

_ARRAY_SIZE = 1000  # within Slurm's default limit
_ANSWER_SECONDS = 120.0
# These say which Slurm to talk to.
_CONNECTION = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


class SlurmError(Exception):
    """A command failed, and this is what it said."""


@contextlib.contextmanager
def clean_environment(keep: Sequence[str] = ()) -> Iterator[None]:
    """Hide the variables that would change what a command does, or that a job would inherit."""
    kept = {name: os.environ[name] for name in (*_CONNECTION, *keep) if name in os.environ}
    more = [name for name in os.environ if name.startswith(("SQUEUE_", "SCANCEL_", "SCONTROL_"))]
    with submitit.helpers.clean_env(more):
        os.environ.update(kept)
        yield


def run(*command: str) -> str:
    """The command's output. Raises `SlurmError` if it fails."""
    try:
        with clean_environment():
            answer = subprocess.run(
                command, capture_output=True, errors="replace", timeout=_ANSWER_SECONDS
            )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmError(str(error)) from None
    if answer.returncode:
        raise SlurmError(answer.stderr.strip() or f"{command[0]} exited with {answer.returncode}")
    return answer.stdout


def max_array_size() -> int:
    """How many jobs one array may have here. It is 1 where arrays are turned off."""
    try:
        config = run("scontrol", "show", "config")
    except SlurmError:
        return _ARRAY_SIZE  # an array that is refused is tried again at half the size
    limits = re.findall(r"\b(?:MaxArraySize|max_array_tasks) *= *(\d+)", config)
    return max(1, min([_ARRAY_SIZE, *map(int, limits)]))


class Listing:
    """The user's jobs, as squeue last listed them. sacct would need a site's accounting."""

    def __init__(self) -> None:
        self.jobs: set[str] = set()
        self.count = 0  # of the times that squeue has answered
        self.error: str | None = None  # why it did not, the last time
        self._asked_at = float("-inf")

    def refresh(self, older_than: float = 0) -> None:
        """Ask again. A failure changes only `error`: a restarting controller has lost no job."""
        if time.monotonic() - self._asked_at < older_than:
            return
        try:
            listed = run(
                "squeue", "--noheader", "--all", "--array", f"--user={os.getuid()}", "-o%i"
            )
            self.jobs, self.count, self.error = set(listed.split()), self.count + 1, None
        except SlurmError as error:
            self.error = str(error)
        self._asked_at = time.monotonic()
