"""`ls`: one line for each run under a folder, the newest first, with what tells it apart."""

import argparse
import json
import os
from datetime import datetime
from pathlib import Path
from typing import Any

from ..metric_names import EVAL_RETURN
from ..reports.listing import ListedRun, list_runs, telling_apart
from ..stored.latest import resolve_folder, usual_folder
from ..stored.metrics import CUT_NOTE
from ..terminal import columns, print_whole


def main(arguments: list[str]) -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(prog="berth ls", description=__doc__)
    add = parser.add_argument
    where = "a folder (default: outputs), and filters such as algo=sac seed=1,2 'name=lr*'"
    add("words", nargs="*", metavar="DIR KEY=VALUE", help=where)
    add("--tag", action="append", default=[], help="only runs with this tag; may be repeated")
    add("--status", action="append", default=[], help="such as finished, or failed,dead")
    add("--sort", default="started", metavar="KEY", help="return, score, steps, or a config key")
    add("--json", action="store_true")
    args = parser.parse_intermixed_args(arguments)
    top, filters = usual_folder(), args.words
    if filters and ("=" not in filters[0] or os.path.isdir(filters[0])):
        top, filters = resolve_folder(filters[0]), filters[1:]
    statuses = [status for each in args.status for status in each.lower().split(",")]
    runs = list_runs(top, filters, tags=args.tag, statuses=statuses, sort=args.sort)
    if args.json:
        text = json.dumps([run.columns | {"overrides": run.overrides()} for run in runs], indent=2)
    elif runs:
        text = _table(runs)
    else:
        text = f"No {'such runs' if filters or args.tag or statuses else 'runs'} under {top}."
    print_whole(text)


def _table(runs: list[ListedRun]) -> str:
    header = ("run", "started", "name", "tags", "status", "env", "algo", "steps", "return", "score")
    rows = [[*header, "differs in"]]
    for run, differing in zip(runs, telling_apart(runs), strict=True):
        cells = [*_cells(run.columns), " ".join([*_descent(run.columns), *differing])]
        rows.append([" ".join(cell.splitlines()) for cell in cells])
    used = [any(cells[1:]) for cells in zip(*rows, strict=True)]
    return columns([cell for cell, keep in zip(row, used, strict=True) if keep] for row in rows)


def _cells(run: dict[str, Any]) -> list[str]:
    score = ""
    if run["metric"] != EVAL_RETURN and run["eval_score"] is not None:
        score = f"{run['eval_score']:.4g} {run['metric'].removeprefix('eval/')}"
    result = "" if run["eval_return"] is None else f"{run['eval_return']:.6g}"
    if run["capped_episodes"]:
        result += f" ({CUT_NOTE})"
    steps = f"{run['timesteps']:,}" if isinstance(run["timesteps"], int) else ""
    labels = run["name"] or "", ",".join(run["tags"])
    kind = run["status"], str(run["env"] or ""), str(run["algo"] or "")
    return [run["path"], _local_time(run["started"]), *labels, *kind, steps, result, score]


def _descent(run: dict[str, Any]) -> list[str]:
    if not (parent := run["parent"]):
        return []
    return [f"(fork of {Path(parent['path']).name} at {parent['timesteps']:,})"]


def _local_time(time: str) -> str:
    try:
        return f"{datetime.fromisoformat(time).astimezone():%Y-%m-%d %H:%M}"
    except ValueError:
        return ""
