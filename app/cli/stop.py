"""`stop`: save and stop a run, one job or a whole sweep, and return once it has stopped."""

import argparse
import logging
import shlex

from ..stored.latest import resolve_folder
from ..stored.run_status import check_run_or_sweep, overall_status
from ..sweeps.stopping import stop

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(prog="berth stop", description=__doc__)
    parser.add_argument("folder", type=resolve_folder, metavar="DIR")
    folder = parser.parse_args(arguments).folder.resolve()
    check_run_or_sweep(folder)
    if not stop(folder):
        log.info("%s is not running. Its state is: %s.", folder, overall_status(folder))
    elif overall_status(folder) == "finished":
        log.info("%s had just finished.", folder)
    else:
        log.info("Stopped. To go on: berth resume %s", shlex.quote(str(folder)))
