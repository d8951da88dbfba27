"""`resume`: continue a run, or what is unfinished in a sweep."""

import argparse
from pathlib import Path

from ..hydra_adapter.resuming import resume


def main(arguments: list[str]) -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(prog="berth resume", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("overrides", nargs="*", help="such as device=cuda:0 or total_timesteps=2e6")
    args = parser.parse_args(arguments)
    resume(args.folder.absolute(), args.overrides)
