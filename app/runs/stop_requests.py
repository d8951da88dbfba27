"""How `berth stop` asks a sweep's launcher to stop one job: by a file in the sweep's folder."""

import contextlib
from pathlib import Path

_FOLDER = ".stop-jobs"


def ask_to_stop_job(sweep: Path, job: int) -> None:
    """Leave a request for the sweep's launcher."""
    (sweep / _FOLDER).mkdir(exist_ok=True)
    (sweep / _FOLDER / str(job)).touch()


def take_job_stops(sweep: Path) -> list[int]:
    """Remove the requests, and return the numbers of their jobs."""
    numbers = []
    with contextlib.suppress(OSError):
        for request in (sweep / _FOLDER).iterdir():
            request.unlink()
            numbers += [int(request.name)] if request.name.isdecimal() else []
    return numbers
