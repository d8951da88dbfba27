"""`evaluate SWEEP`: score each run in a process of its own, all on the same unseen episodes."""

import io
import json
import logging
import os
import shlex
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from ..devices.inventory import take_inventory
from ..errors import BerthError, RequestError, last_line
from ..hydra_adapter.overrides import parse_overrides
from ..process.parent import Child, describe_exit
from ..reports.tables import number, percent, span
from ..stored.journal import job_names, read_jobs
from ..terminal import columns
from . import main
from .saved_policy import UNSEEN_SEED

log = logging.getLogger(__name__)


def evaluate_sweep(sweep: Path, overrides: list[str], as_json: TextIO | None) -> None:
    """Evaluate every job that has saved a model, and print a table or JSON."""
    jobs = read_jobs(sweep)
    names = job_names([job.get("overrides") or () for job in jobs])
    saved = [job for job in jobs if (sweep / job["folder"] / "model.zip").exists()]
    if not saved:
        raise RequestError(f"No job of {sweep} has saved a model yet. `berth status` shows them.")
    seeds = {str((job.get("config") or {}).get("seed")) for job in jobs}
    seed = next(n for n in range(UNSEEN_SEED, 2**32) if str(n) not in seeds)
    typed = parse_overrides(overrides)
    given = ["device.threads=1", *([] if "seed" in typed else [f"seed={seed}"]), *overrides]
    results: dict[int, dict[str, Any]] = {}
    warned: set[str] = set()
    for place, code, result, said in _each([sweep / job["folder"] for job in saved], given):
        job = saved[place]
        if code:
            cause = (
                said.rpartition("error: ")[2].strip() if "error: " in said else describe_exit(code)
            )
            result = {"error": cause, "refused": code == RequestError.exit_code}
        results[job["job"]] = result
        for line in said.replace(str((sweep / job["folder"]).absolute()), "a job").splitlines():
            if line.startswith("warning: ") and line not in warned:
                warned.add(line)
                log.warning("%s", line.removeprefix("warning: "))
        log.info(
            "Job %d %s (%d of %d)",
            job["job"],
            "failed" if code else "is scored",
            len(results),
            len(saved),
        )
    rows = [
        {"job": job["job"], "name": name, "folder": str(sweep / job["folder"])}
        | results.get(job["job"], {"skipped": "it has saved no model"})
        for job, name in zip(jobs, names, strict=True)
    ]
    if as_json:
        print(json.dumps({"format": 1, "runs": rows}, indent=2), file=as_json)
    else:
        log.info("\n%s", _table(rows))
    if failed := [row for row in rows if "error" in row]:
        refused = len(failed) == len(saved) and all(row["refused"] for row in failed)
        raise (RequestError if refused else BerthError)(
            f"{len(failed)} of {len(saved)} jobs were not scored. "
            f"Job {failed[0]['job']}: {failed[0]['error']}"
        )
    log.info("To rank by these scores: berth report %s --score unseen", shlex.quote(str(sweep)))


def _each(runs: Sequence[Path], overrides: list[str]) -> Iterator[tuple[int, int, Any, str]]:
    """Yield each run's place in the list, its exit code, its result and what it said."""
    inventory = take_inventory()
    at_once = min(inventory.cores, len(inventory.usable) or inventory.cores)
    waiting = deque(enumerate(runs))
    running: dict[int, tuple[Child, io.BufferedRandom, io.BufferedRandom]] = {}
    try:
        while waiting or running:
            if waiting and len(running) < at_once:
                place, run = waiting.popleft()
                out = tempfile.TemporaryFile()  # noqa: SIM115
                err = tempfile.TemporaryFile()  # noqa: SIM115
                command = ["evaluate", "--json", str(run.absolute()), *overrides]
                fd = out.fileno()
                child = Child(
                    f"job {place}'s evaluation", {}, _run, command, fd, fds=[fd], output=err
                )
                running[place] = child, out, err
            for place, (child, out, err) in list(running.items()):
                if (code := child.wait(0)) is None:
                    continue
                del running[place]
                child.kill()
                with out, err:
                    out.seek(0)
                    err.seek(0)
                    result = None if code else json.load(out)
                    yield place, code, result, err.read().decode(errors="replace")
            time.sleep(0.02)
    finally:
        for child, *_ in running.values():
            child.kill()


def _run(arguments: list[str], standard_output: int) -> None:
    """Be the `berth` command, in a child."""
    os.dup2(standard_output, 1)
    sys.argv[1:] = arguments
    sys.exit(main())


def _table(rows: Sequence[dict[str, Any]]) -> str:
    success = any(row.get("success_rate") is not None for row in rows)
    table = [["job", "overrides", "return", "95% interval", "success" if success else "", ""]]
    for row in rows:
        score = number(row.get("mean_return")), span(row.get("interval"))
        note = row.get("skipped") or last_line(row.get("error")) or cut_mark(row).strip()
        table.append([str(row["job"]), row["name"], *score, percent(row.get("success_rate")), note])
    return columns(table)


def cut_mark(result: dict[str, Any]) -> str:
    """Return what follows a score that holds episodes which did not end."""
    count = result.get("capped_episodes")
    return f" (with {count} of {len(result['returns'])} episodes cut short)" if count else ""
