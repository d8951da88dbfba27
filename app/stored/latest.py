"""`latest`, which a command takes in the place of a run's folder."""

import os
from pathlib import Path

from .. import terminal
from ..errors import RequestError
from .run_status import find_runs_and_sweeps, started

LATEST = "latest"


def usual_folder() -> Path:
    """Return where runs are looked for unless the user says: outputs/, or else here."""
    return Path("outputs") if os.path.isdir("outputs") else Path()


def resolve_run(typed: str | os.PathLike[str]) -> Path:
    """Return the path, with the run that was started last in the place of `latest`."""
    return _resolved(Path(typed), takes_sweep=False)


def resolve_folder(typed: str | os.PathLike[str]) -> Path:
    """Do as `resolve_run` does, but if that run is a sweep's job, take the whole sweep."""
    path = Path(typed)
    names_job = len(path.parts) > 1 and path.parts[1].isdecimal()
    return _resolved(path, takes_sweep=len(path.parts) == 1 or names_job)


def _resolved(path: Path, *, takes_sweep: bool) -> Path:
    if path.parts[:1] != (LATEST,) or os.path.lexists(LATEST):
        return path
    runs, sweeps = find_runs_and_sweeps(top := usual_folder(), details=True)
    found = [(started(run), run["folder"]) for run in runs]
    for sweep in (sweep for sweep in sweeps if sweep["jobs"]):
        jobs = [(started(job), job["folder"]) for job in sweep["jobs"]]
        found += [(min(jobs)[0], sweep["folder"])] if takes_sweep else _begun(jobs)
    if not found:
        raise RequestError(f"latest: there is no run under {top.absolute()}. Name a run's folder.")
    # In a folder that a lab shares, `stop latest` must not reach a colleague's run.
    _, folder = max([each for each in found if _is_own(each[1])] or found)
    terminal.err.print(terminal.printable(f"latest is {folder}"))
    return Path(folder, *path.parts[1:])


def _begun(jobs: list[tuple[str, str]]) -> list[tuple[str, str]]:
    return [job for job in jobs if os.path.isdir(job[1])]


def _is_own(folder: str) -> bool:
    return os.stat(folder).st_uid == os.getuid()
