"""`resume`: continue a run, or what is unfinished in a sweep."""

import argparse

from ..hydra_adapter.resuming import resume
from ..stored.latest import resolve_folder


def main(arguments: list[str]) -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(prog="berth resume", description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=resolve_folder, metavar="DIR")
    parser.add_argument("overrides", nargs="*", help="such as device=cuda:0 or total_timesteps=2e6")
    # The command line takes it out before this is called, so it is here only for --help.
    parser.add_argument("--detach", action="store_true", help="go on in the background")
    args = parser.parse_args(arguments)
    resume(args.folder.absolute(), args.overrides)
