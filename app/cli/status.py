"""`status`: what is live or waiting under a folder, who holds each GPU, and who waits for one."""

import argparse
import contextlib
import json
import logging
import os
import textwrap
import time
from collections import Counter
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich.live import Live
from rich.text import Text

from .. import terminal
from ..devices.fair_order import Waiter, serving_order
from ..devices.gpu import GIB, Gpu
from ..devices.inventory import Inventory, take_inventory
from ..devices.leases import lease_key
from ..devices.waiters import read_waiters
from ..errors import RequestError, Stopped, last_line
from ..stored.folder import RECORD, progress_cells
from ..stored.journal import job_names
from ..stored.latest import resolve_folder
from ..stored.metrics import CUT_NOTE
from ..stored.run_status import find_runs_and_sweeps, is_recorded

log = logging.getLogger(__name__)

_WATCH_SECONDS = 1.0
_MOST_WAITING = 20
_MOST_FAILED = 5
_RECENT_SECONDS = 86_400
Document = dict[str, Any]


def main(arguments: list[str]) -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(prog="berth status", description=__doc__)
    parser.add_argument(
        "folder", nargs="?", type=resolve_folder, metavar="DIR", help="default: outputs"
    )
    parser.add_argument("--all", action="store_true", help="also show the runs that have ended")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--watch", action="store_true", help="keep it up to date, until Ctrl-C")
    args = parser.parse_args(arguments)
    if args.folder and not args.folder.is_dir():
        raise RequestError(f"There is no folder {args.folder}. Check the path.")
    top = args.folder or Path("outputs")
    shows_all = args.all or is_recorded(top)
    if args.watch:
        with contextlib.suppress(Stopped, BrokenPipeError):
            _watch(top, args.json, shows_all)
        return
    status = _read(top, inventory := take_inventory())
    if args.json:
        print(_as_json(status, indent=2))
    else:
        log.info("%s\n\n%s", _runs(status, top, shows_all), _node(status, inventory))


def _watch(top: Path, as_json: bool, shows_all: bool) -> None:
    """Redraw a terminal. Anywhere else, print the status each time that it changes."""
    live = Live(console=terminal.out, auto_refresh=False)
    drawing, shown = terminal.out.is_terminal and not as_json, None
    with live if drawing else contextlib.nullcontext():
        while True:
            status = _read(top, inventory := take_inventory())
            # The node first, since the screen may not hold every run.
            text = terminal.printable(
                f"{_node(status, inventory)}\n\n{_runs(status, top, shows_all)}\n"
            )
            if drawing:
                live.update(Text(text, no_wrap=True, overflow="ellipsis"), refresh=True)
            elif shown != (shown := _as_json(status) if as_json else text):
                print(shown, flush=True)
            time.sleep(_WATCH_SECONDS)


def _read(top: Path, inventory: Inventory) -> Document:
    runs, sweeps = find_runs_and_sweeps(top)
    gpus = [gpu for gpu in inventory.gpus if inventory.pieces(gpu) == [gpu]]
    held = [{**asdict(g), "holders": list(map(asdict, inventory.holders_of(g)))} for g in gpus]
    waiters = [waiter for waiter in read_waiters() if waiter.jobs]
    order = serving_order([w for w in waiters if not w.suspended], inventory.holders)
    aside = {"waiting": order, "suspended": [waiter for waiter in waiters if waiter.suspended]}
    queue = {key: [_waiter(waiter, gpus) for waiter in each] for key, each in aside.items()}
    return {"format": 1, "runs": runs, "sweeps": sweeps, "gpus": held, **queue}


def _as_json(status: Document, indent: int | None = None) -> str:
    """JSON has no NaN or infinity, so a return that is one becomes null."""
    plain = json.loads(json.dumps(status), parse_constant=lambda _: None)
    return json.dumps(plain, indent=indent)


def _waiter(waiter: Waiter, gpus: list[Gpu]) -> Document:
    uuids = {lease_key(gpu): gpu.uuid for gpu in gpus}
    shown = ("user", "uid", "pid", "host", "folder", "jobs", "count", "preemptible", "since")
    wants = {"all_of": waiter.named, "one_of": waiter.pool}
    cards = {name: [uuids.get(key, key) for key in keys] for name, keys in wants.items()}
    return {key: getattr(waiter, key) for key in shown} | cards


def _runs(status: Document, top: Path, shows_all: bool) -> str:
    everything = [*status["runs"], *(job for sweep in status["sweeps"] for job in sweep["jobs"])]
    shown = {run["folder"] for run in (everything if shows_all else _worth_showing(everything))}
    rows = [_run(run["folder"], run) for run in status["runs"] if run["folder"] in shown]
    for sweep in status["sweeps"]:
        names = job_names([job["overrides"] or () for job in sweep["jobs"]])
        jobs = [
            pair for pair in zip(sweep["jobs"], names, strict=True) if pair[0]["folder"] in shown
        ]
        if jobs:
            rows.append((sweep["folder"], sweep["status"], f"{len(sweep['jobs'])} job(s)", "", ""))
            rows += [_run(f"  {job['job']} {name}", job) for job, name in jobs]
    if not everything:
        return f"No runs under {top}."
    header = ("run", "state", "progress", "return", "error")
    lines = [terminal.columns([header, *rows]) if rows else f"Nothing is live under {top}."]
    if hidden := Counter(run["status"] for run in everything if run["folder"] not in shown):
        counts = ", ".join(f"{count:,} {state}" for state, count in hidden.most_common())
        lines.append(f"Not shown: {counts}. `berth ls` lists them.")
    return "\n".join(lines)


def _worth_showing(runs: list[Document]) -> list[Document]:
    """Choose those that are running, the next that wait, and the latest that have gone wrong."""
    running = [run for run in runs if run["status"] == "running"]
    waiting = [run for run in runs if run["status"] == "queued"]
    wrong = {_ended_at(run): run for run in runs if run["status"] in ("failed", "dead")}
    recent = [wrong[end] for end in sorted(wrong) if time.time() - end[0] < _RECENT_SECONDS]
    return [*running, *waiting[:_MOST_WAITING], *recent[-_MOST_FAILED:]]


def _ended_at(run: Document) -> tuple[float, str]:
    folder = Path(run["folder"])
    written = filter(os.path.exists, (folder / RECORD, folder, folder.parent))
    return next(map(os.path.getmtime, written), 0.0), run["folder"]


def _run(name: str, run: Document) -> tuple[str, str, str, str, str]:
    error = last_line(run["error"])
    progress, score = progress_cells(run)
    if run["capped_episodes"]:
        score += f" ({CUT_NOTE})"
    return (name, str(run["status"]), progress, score, textwrap.shorten(error, 100))


def _node(status: Document, inventory: Inventory) -> str:
    if not status["gpus"]:
        return f"No GPUs: {inventory.why_no_gpu()}."
    gpus = {gpu.uuid: gpu for gpu in inventory.gpus}
    labels = {uuid: inventory.label(gpu)[:12] for uuid, gpu in gpus.items()}
    rows = [("GPU", "name", "memory", "holder", "progress", "time left", "job")]
    for card in status["gpus"]:
        gpu = gpus[card["uuid"]]
        memory = f"{gpu.used_memory / GIB:.1f} of {gpu.total_memory / GIB:.0f} GiB"
        idle = "another program (see nvidia-smi)" if inventory.is_filled(gpu) else "free"
        for cells in list(map(_holder, card["holders"])) or [(idle, "", "", "")]:
            rows.append((labels[gpu.uuid], gpu.name, memory if gpu.total_memory else "", *cells))
    queue = [("waiting", "user", "jobs", "for", "so far", "next job")]
    places = [*enumerate(status["waiting"], 1), *(("suspended", w) for w in status["suspended"])]
    for place, waiter in places:
        named, pool = ([labels.get(u, u) for u in waiter[key]] for key in ("all_of", "one_of"))
        choice = "any GPU" if len(pool) >= len(status["gpus"]) else " or ".join(pool)
        if pool and waiter["count"] > 1:
            choice = f"{waiter['count']} of {', '.join(pool)}"
        wants = " and ".join(filter(None, [*named, choice]))
        waited = _duration(time.time() - waiter["since"])
        queue.append(
            (str(place), _who(waiter), f"{waiter['jobs']:,}", wants, waited, waiter["folder"])
        )
    # What other users' files say must not add lines of its own.
    tables = ([[" ".join(cell.splitlines()) for cell in row] for row in t] for t in (rows, queue))
    return "\n\n".join(terminal.columns(table) for table in tables if len(table) > 1)


def _holder(holder: Document) -> tuple[str, str, str, str]:
    left = "" if holder["seconds_left"] is None else _duration(holder["seconds_left"])
    return _who(holder), progress_cells(holder)[0], left, holder["folder"]


def _who(entry: Document) -> str:
    return f"{entry['user']} (pid {entry['pid']}{', preemptible' if entry['preemptible'] else ''})"


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(min(max(seconds, 0), 1e10))))
