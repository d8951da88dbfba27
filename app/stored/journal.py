"""sweep.jsonl: what happened to a sweep's jobs, one event a line.

The first line is `{"format": 2}`. Each other line has a job's number, the time, and the fields of
that job that changed then.
"""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .folder import now
from .typed_json import from_json, to_json
from .upgrade import upgrade_config

JOURNAL = "sweep.jsonl"
STUDY = "study.jsonl"  # beside it, in a search
POPULATION = "population.json"  # and in a population
FORMAT = 2


def append_event(sweep: Path, job: int, **changes: Any) -> None:
    """Add a line to the sweep's journal, with the fields of a job that have changed."""
    with (sweep / JOURNAL).open("a+") as file:
        if file.tell() == 0:
            file.write(to_json({"format": FORMAT}) + "\n")
        elif os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":  # its last writer was killed
            file.write("\n")
        file.write(to_json({"job": job, "time": now(), **changes}) + "\n")


def job_names(overrides: Sequence[Sequence[str]]) -> list[str]:
    """Name each job by the overrides that tell it from the others, as they were typed."""
    shared = set.intersection(*map(set, overrides)) if len(overrides) > 1 else set()
    own = (
        [o for o in each if o not in shared and not o.startswith("hydra.")] for each in overrides
    )
    return [" ".join(o.removeprefix("++").replace("\\", "") for o in each) for each in own]


def read_jobs(sweep: Path) -> list[dict[str, Any]]:
    """Replay the journal, and return the latest fields of each job, in the jobs' order."""
    jobs: dict[int, dict[str, Any]] = {}
    version = FORMAT
    with (sweep / JOURNAL).open("rb") as file:
        for line in file:
            # The header has no job, and a launcher that was killed may leave half a line.
            with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
                event = from_json(line)
                version = event.get("format", version)
                if event.get("config"):
                    event["config"] = upgrade_config(event["config"], version)
                jobs.setdefault(event["job"], {}).update(event)
    return [jobs[number] for number in sorted(jobs)]


def find_job(folder: Path) -> tuple[Path, dict[str, Any]] | None:
    """Find the sweep that an absolute folder is a job of, and its entry in that sweep's journal."""
    for sweep in (parent for parent in folder.parents if (parent / JOURNAL).exists()):
        for job in read_jobs(sweep):
            if os.path.normpath(sweep / job.get("folder", "")) == os.path.normpath(folder):
                return sweep, job
    return None
