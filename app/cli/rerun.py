"""`rerun`: train a run again from its folder alone, with its own config and code.

It runs the folder's code, so rerun only what you trust.
"""

import argparse

from ..hydra_adapter.branches import Branches, Reruns, start_branches
from ..stored.latest import resolve_run


def main(arguments: list[str]) -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(prog="berth rerun", description=__doc__, allow_abbrev=False)
    branch_out(Reruns, parser, "such as seed=4 or device=cuda:0", arguments)


def branch_out(
    kind: type[Branches], parser: argparse.ArgumentParser, examples: str, arguments: list[str]
) -> None:
    """Parse the arguments that `rerun` and `fork` share, and start the new runs."""
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("overrides", nargs="*", help=examples)
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep the values listed")
    # The command line takes it out before this is called, so it is here only for --help.
    parser.add_argument("--detach", action="store_true", help="train in the background")
    args = parser.parse_intermixed_args(arguments)
    branches = kind(resolve_run(args.run).absolute())
    start_branches(branches, args.overrides, sweeping=args.multirun)
