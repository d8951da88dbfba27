"""Run a command on a simulated node."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.simgpu import Node, build

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--gpus", type=int, default=4)
parser.add_argument("--mixed", action="store_true", help="card 0 is slow: CUDA lists it last")
parser.add_argument("--busy", type=int, action="append", default=[], metavar="CARD")
parser.add_argument("--exclusive", type=int, action="append", default=[], metavar="CARD")
parser.add_argument("--mig", type=int, default=0, metavar="N", help="slices of the last card")
parser.add_argument("--compute", action="store_true", help="let torch compute on the cards")
parser.add_argument("--dir", type=Path, help="keep the node's state here")
parser.add_argument("command", nargs="+")
options = vars(parser.parse_args())
command, kept = options.pop("command"), options.pop("dir")
with tempfile.TemporaryDirectory() as scratch:
    node = Node((kept or Path(scratch)).resolve(), build(Path(scratch)), **options)
    sys.exit(subprocess.run(command, env=os.environ | node.env).returncode)
