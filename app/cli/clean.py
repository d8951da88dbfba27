"""`clean`: free the checkpoints of finished runs. Their models, metrics and config stay."""

import argparse
import logging

from rich.filesize import decimal

from ..errors import BerthError, RequestError
from ..stored.cleaning import clean
from ..stored.latest import resolve_folder
from ..terminal import columns

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(prog="berth clean", description=__doc__)
    parser.add_argument("folder", type=resolve_folder, metavar="DIR")
    parser.add_argument("--dry-run", action="store_true", help="only say what it would free")
    args = parser.parse_args(arguments)
    if not args.folder.is_dir():
        raise RequestError(f"There is no folder {args.folder}. Check the path.")
    runs = list(clean(args.folder, dry_run=args.dry_run))
    done = "would be freed" if args.dry_run else "freed"
    rows = [
        (
            str(run.folder),
            decimal(run.size),
            f"kept: {run.kept_because}" if run.kept_because else done,
        )
        for run in runs
    ]
    sizes = [run.size for run in runs if not run.kept_because]
    verb = "Would free" if args.dry_run else "Freed"
    total = f"{verb} {decimal(sum(sizes))}, the checkpoints of {len(sizes)} finished run(s)."
    log.info("%s", f"{columns(rows)}\n{total}".lstrip())
    if failed := sum(run.failed for run in runs):
        raise BerthError(f"{failed} run(s) could not be cleaned, for the reasons above.")
