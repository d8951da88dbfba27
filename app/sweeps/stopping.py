"""Stop a run, one job or a sweep from another process. No process id is ever told to stop."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from ..errors import RequestError, check_extra
from ..stored.journal import JOURNAL, append_event, find_job, read_jobs
from ..stored.lock import Heartbeat, heartbeats, in_use, locked

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_PATIENCE_SECONDS = 5.0
_EXIT_SECONDS = 10.0
_UNDER_WAY = ("queued", "running")


def stop(folder: Path) -> bool:
    """Have what is under way in the folder save and stop, and wait. Say whether there was any."""
    try:
        if (folder / JOURNAL).exists():
            stopped = [_stop_writers(folder), _cancel_on_slurm(folder)]
            # A job may have been resumed by itself.
            jobs = [folder / job["folder"] for job in read_jobs(folder) if "folder" in job]
            return any([*stopped, _stop_writers(*jobs)])
        found = find_job(folder)
        in_sweep = found and (
            _stop_job(folder, found[0]) or _cancel_on_slurm(found[0], found[1]["job"])
        )
        return _stop_writers(folder) or bool(in_sweep)
    except PermissionError:
        raise RequestError(
            f"You may not write to {folder}, so only its owner can stop it."
        ) from None


def _stop_writers(*folders: Path) -> bool:
    writers = {folder: _writers(folder) for folder in folders if in_use(folder)}
    everyone = [writer for each in writers.values() for writer in each]
    processes = list(filter(None, map(Heartbeat.process, everyone)))
    for writer in everyone:
        writer.stop_request().touch()
    for folder, each in writers.items():
        _wait(folder, functools.partial(_still_writing, folder, each))
    for writer in everyone:
        writer.stop_request().unlink(missing_ok=True)
    deadline = time.monotonic() + _EXIT_SECONDS  # a GPU is free only once they have exited
    while any(map(_is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return bool(writers)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _still_writing(folder: Path, writers: list[Heartbeat]) -> bool:
    return in_use(folder) and any(writer.path.exists() for writer in writers)


def _stop_job(folder: Path, sweep: Path) -> bool:
    def under_way() -> int | None:
        found = find_job(folder) if in_use(sweep) else None
        return found[1]["job"] if found and found[1].get("status") in _UNDER_WAY else None

    number = under_way()
    launchers = [] if number is None else _writers(sweep)
    if not launchers:
        return False
    for launcher in launchers:
        launcher.stop_request(number).touch()
    _wait(sweep, lambda: under_way() is not None)
    return True


def _writers(folder: Path) -> list[Heartbeat]:
    """The heartbeats in a folder that is in use. The lock comes a moment before the first beat."""
    while not (living := [w for w in heartbeats(folder) if w.seems_alive()]) and in_use(folder):
        time.sleep(_POLL_SECONDS)
    return living


def _wait(folder: Path, under_way: Callable[[], bool]) -> None:
    tell_at = time.monotonic() + _PATIENCE_SECONDS
    while under_way():
        writers = heartbeats(folder)
        for process in filter(None, map(Heartbeat.process, writers)):
            with contextlib.suppress(psutil.Error):
                if process.status() == psutil.STATUS_STOPPED:  # as by Ctrl-Z
                    process.resume()
        if time.monotonic() > tell_at:
            tell_at, pids = float("inf"), ", ".join(str(writer.pid) for writer in writers)
            log.info("Waiting for %s (pid %s) to save.", folder, pids)
        time.sleep(_POLL_SECONDS)


def _cancel_on_slurm(sweep: Path, only: int | None = None) -> bool:
    """A launcher that was killed leaves its jobs in Slurm's queue."""
    jobs = (job for job in read_jobs(sweep) if only in (None, job["job"]))
    left = {
        j["slurm_id"]: j["job"] for j in jobs if j.get("slurm_id") and j["status"] in _UNDER_WAY
    }
    if not left or in_use(sweep):
        return False
    check_extra("Stopping a sweep on Slurm", "slurm", "submitit")
    from .executors.slurm import cancel_left_behind

    cancelled = cancel_left_behind(sweep, left)
    with contextlib.suppress(RequestError), locked(sweep):
        for name in cancelled:
            append_event(sweep, left[name], status="stopped")
    return bool(cancelled)
