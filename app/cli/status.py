"""`status`: the runs and sweeps under a folder, and who holds each GPU."""

import argparse
import json
import logging
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..devices.inventory import take_inventory
from ..errors import RequestError, last_line
from ..runs.folder import progress_cells
from ..runs.journal import job_names
from ..runs.run_status import find_runs_and_sweeps
from ..terminal import columns

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(prog="berth status", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, metavar="DIR", help="default: outputs")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args(arguments)
    if args.folder and not args.folder.is_dir():
        raise RequestError(f"There is no folder {args.folder}. Check the path.")
    top = args.folder or Path("outputs")
    runs, sweeps = find_runs_and_sweeps(top)
    inventory = take_inventory()
    gpus = [gpu for gpu in inventory.gpus if inventory.pieces(gpu) == [gpu]]
    if args.json:
        held = [{**asdict(g), "holders": list(map(asdict, inventory.holders_of(g)))} for g in gpus]
        print(json.dumps({"format": 1, "runs": runs, "sweeps": sweeps, "gpus": held}, indent=2))
        return
    rows = [_row(run["folder"], run) for run in runs]
    for sweep in sweeps:
        rows.append((sweep["folder"], sweep["status"], f"{len(sweep['jobs'])} job(s)", "", ""))
        names = job_names([job["overrides"] or () for job in sweep["jobs"]])
        rows += [
            _row(f"  {j['job']} {name}", j) for j, name in zip(sweep["jobs"], names, strict=True)
        ]
    header = ("run", "state", "progress", "return", "error")
    log.info("%s\n", columns([header, *rows]) if rows else f"No runs under {top}.")
    log.info("%s", inventory.who_has(gpus) if gpus else f"No GPUs: {inventory.why_no_gpu()}.")


def _row(name: str, run: dict[str, Any]) -> tuple[str, str, str, str, str]:
    error = last_line(run["error"])
    return (name, str(run["status"]), *progress_cells(run), textwrap.shorten(error, 100))
