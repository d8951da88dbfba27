"""`report`: compare runs, on each env and over all envs. It writes report.html and report.csv."""

import argparse
import contextlib
import json
import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .. import terminal
from ..errors import RequestError, Stopped, check_extra
from ..reports.latex import aggregate_table, scores_table
from ..reports.page import as_html
from ..reports.report import Report, make_report
from ..reports.scoring import SECONDS, STEPS, Scoring
from ..reports.tables import as_csv, curves_as_csv, for_terminal
from ..stored.atomic import atomic_files
from ..stored.folder import read_record
from ..stored.journal import find_job
from ..stored.latest import resolve_folder
from ..stored.replacing import check_replaceable
from ..stored.run_status import find_runs_and_sweeps, is_recorded, is_under_way

log = logging.getLogger(__name__)

_PAGE = "report.html"
_WATCH_SECONDS = 3
_WATCH_BUDGET = 4  # it rests this many times as long as it has worked


def main(arguments: list[str]) -> None:
    """Run the command."""
    args = _parser().parse_intermixed_args(arguments)
    for folder in args.folders:
        if not folder.is_dir():
            raise RequestError(f"There is no folder {folder}. Check the path.")
    if args.watch:
        with contextlib.suppress(Stopped):
            _watch(args)
        return
    _show(_make(args), args)


def _make(args: argparse.Namespace) -> Report:
    axis = SECONDS if args.by == "time" else STEPS
    return make_report(
        args.folders,
        Scoring(args.metric, args.score, args.lower_is_better, axis),
        baselines=args.baselines,
        merge=args.merge,
        per_env=args.per_env,
        labels=_labels(args.label),
    )


def _show(report: Report, args: argparse.Namespace) -> None:
    with terminal.reserved_output(args.json) as output:
        if args.json:
            print(json.dumps(report.as_json(), indent=2), file=output)
        else:
            log.info("%s\n", for_terminal(report))
        for notice in report.notices:
            log.warning("%s", notice)
        _write_all(report, args.folders, args.out)


def _watch(args: argparse.Namespace) -> None:
    """Keep a page that reloads itself current, until the runs and sweeps that were named end."""
    home = args.out or _home(args.folders, None) or Path()
    log.info("Keeping %s current. Ctrl-C ends this.", home / _PAGE)
    shown: object = None
    said = ""
    while not all(map(_has_ended, args.folders)):
        began = time.monotonic()
        try:
            if shown != (shown := [find_runs_and_sweeps(folder) for folder in args.folders]):
                page = as_html(_title(args.folders), _make(args), reloads_after=_WATCH_SECONDS)
                _write(home, {_PAGE: page.encode()}, quietly=True)
        except RequestError as error:  # what it lacks may be yet to come
            if said != (said := str(error)):
                log.warning("%s Still watching.", said)
        # The runs may share this machine, so a large report is made less often.
        time.sleep(max(_WATCH_SECONDS, _WATCH_BUDGET * (time.monotonic() - began)))
    _show(_make(args), args)


def _has_ended(folder: Path) -> bool:
    """Any other folder than a run's or a sweep's may always get more runs."""
    return is_recorded(folder) and not is_under_way(folder.absolute())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="berth report", description=__doc__)
    add = parser.add_argument
    add("folders", nargs="+", type=resolve_folder, metavar="DIR")
    add("--metric", metavar="KEY", help="any key of metrics.jsonl; default: eval/mean_reward")
    add("--lower-is-better", action="store_true", help="for a cost or a loss")
    scores = "a run's last or best value, or what `berth evaluate SWEEP` kept"
    add("--score", choices=("last", "best", "unseen"), default="last", help=scores)
    add("--by", choices=("steps", "time"), default="steps", help="the figures' x axis")
    add("--baselines", type=Path, metavar="FILE", help="a CSV of env,low,high to normalise by")
    merged = "pool runs whose code differs, EnvPool's too, and those that a callback ended early"
    add("--merge", action="store_true", help=merged)
    listing: dict[str, Any] = {"action": "append", "default": []}
    add("--per-env", metavar="KEY", help="a key that may differ from env to env", **listing)
    add(
        "--label", nargs=2, metavar=("OLD", "NEW"), help="rename a method, env or metric", **listing
    )
    add("--out", type=Path, metavar="DIR", help="also write figures, LaTeX tables and curves there")
    add("--watch", action="store_true", help="keep the page current while the runs go on")
    add("--json", action="store_true")
    return parser


def _labels(pairs: list[list[str]]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for old, new in pairs:
        if labels.setdefault(old, new) != new:
            raise RequestError(f"--label gives '{old}' two names. Keep one.")
    return labels


def _home(folders: list[Path], out: Path | None) -> Path | None:
    """The folder for the page and the CSV, beside `out`. A run's takes only a report on itself."""
    first = folders[0].resolve()
    if not _is_in_a_run(first) or all(folder.resolve() == first for folder in folders):
        return folders[0]
    if out is not None:
        return None
    here = Path.cwd()
    return next(folder for folder in (here, *here.parents) if not _is_in_a_run(folder))


def _is_in_a_run(folder: Path) -> bool:
    if any("status" in read_record(each) for each in (folder, *folder.parents)):
        return True
    return find_job(folder) is not None  # one that has not begun


def _title(folders: list[Path]) -> str:
    return ", ".join(folder.resolve().name for folder in folders[:5])


def _write_all(report: Report, folders: list[Path], out: Path | None) -> None:
    texts = {_PAGE: as_html(_title(folders), report), "report.csv": as_csv(report.sections)}
    home = _home(folders, out)
    try:
        if home is not None:
            _write(home, {name: text.encode() for name, text in texts.items()})
    except RequestError:
        if out is None:  # with it, the runs may well be another's
            raise
    if out is not None:
        texts |= {"table.tex": scores_table(report), "aggregate.tex": aggregate_table(report)}
        texts["curves.csv"] = curves_as_csv(report)
        _write(out, {name: text.encode() for name, text in texts.items()})
        check_extra("Drawing the figures", "figures", "matplotlib")
        from ..reports.figures import FIGURE_NAME, figures

        notices: list[str] = []
        drawn = figures(report, notices)
        _write(out, drawn)
        for notice in notices:
            log.warning("%s", notice)
        there = (p.name for p in out.iterdir() if FIGURE_NAME.fullmatch(p.name))
        if stale := ", ".join(sorted(set(there) - drawn.keys())):
            log.warning("%s also holds an earlier report's figures: %s. Remove them.", out, stale)


def _write(folder: Path, files: Mapping[str, bytes], *, quietly: bool = False) -> None:
    for name in files:
        check_replaceable(folder / name, "Move it away, or name another folder with --out")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            with atomic_files(folder / name) as [file]:
                file.write(content)
    except OSError as error:
        raise RequestError(
            f"Cannot write the report to {folder}: {error.strerror}. With --out, name a folder "
            "that is yours and has room."
        ) from None
    if not quietly:
        log.info("Wrote %s", ", ".join(str(folder / name) for name in files) or "no figure")
