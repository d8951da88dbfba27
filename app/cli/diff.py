"""`diff`: what differs between two runs, in their config, code, versions and hardware."""

import argparse
import json

from ..reports.comparing import ComparedRun, Pairs, compare, patch, shown
from ..stored.latest import resolve_run
from ..stored.typed_json import to_json
from ..terminal import columns, print_whole


def main(arguments: list[str]) -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(prog="berth diff", description=__doc__)
    parser.add_argument("runs", nargs=2, metavar="RUN")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args(arguments)
    one, other = (ComparedRun(resolve_run(run)) for run in args.runs)
    found = compare(one, other)
    if args.json:
        print_whole(to_json({"format": 1, **found}, indent=2))
        return
    rows = [("", "", str(one.folder), str(other.folder))]
    for heading, pairs in found.items():
        rows += _rows(heading, pairs)
    same = ", ".join(heading for heading, pairs in found.items() if not pairs)
    parts = [columns(rows) if len(rows) > 1 else "", same and f"The same: {same}."]
    parts += [patch(one, other, name) for name in found["code"]]
    print_whole("\n\n".join(filter(None, parts)))


def _rows(heading: str, pairs: Pairs) -> list[tuple[str, str, str, str]]:
    rows: list[tuple[str, str, str, str]] = []
    for name, values in pairs.items():
        ours, theirs = (shown(name, v) if heading == "config" else _fact(v) for v in values)
        rows.append(("" if rows else heading, name, ours, theirs))
    return rows


def _fact(value: object) -> str:
    if value is None:
        return "-"
    return value if isinstance(value, str) else json.dumps(value)
