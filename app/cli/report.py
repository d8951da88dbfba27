"""`report`: compare runs. It writes report.html and report.csv into the first folder."""

import argparse
import logging
from pathlib import Path

from ..errors import RequestError
from ..reports.groups import sections
from ..reports.page import as_html
from ..reports.reading import find_runs
from ..reports.tables import as_csv, for_terminal
from ..runs.atomic import atomic_files

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(prog="berth report", description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR")
    folders = parser.parse_args(arguments).folders
    for folder in folders:
        if not folder.is_dir():
            raise RequestError(f"There is no folder {folder}. Check the path.")
    if not (found := sections(find_runs(folders))):
        raise RequestError(
            f"There are no runs under {', '.join(map(str, folders))}. Check the path."
        )
    for section in found:
        log.info("%s\n", for_terminal(section))
    title = ", ".join(folder.resolve().name for folder in folders[:5])
    paths = [folders[0] / "report.html", folders[0] / "report.csv"]
    try:
        with atomic_files(*paths) as [page, table]:
            page.write(as_html(title, found).encode())
            table.write(as_csv(found).encode())
    except OSError as error:
        raise RequestError(
            f"Cannot write the report to {folders[0]}: {error.strerror}. It goes into the first "
            "folder that you name, so name first one that is yours and has room."
        ) from None
    log.info("Wrote %s and %s", *paths)
