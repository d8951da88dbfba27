"""What the process of a `--detach` command runs: the same command, without that flag."""

import sys

from .. import cli
from ..process.output import become_detached


def main() -> None:
    """Run the command, and exit with its code."""
    sys.argv[:] = ["berth", *become_detached()]
    sys.exit(cli.main())
