"""`fork`: start a new run that goes on from a checkpoint, with other values.

It keeps the optimiser, the buffer and the step count, and runs the folder's code.
"""

import argparse

from ..hydra_adapter.branches import Forks
from .rerun import branch_out


def main(arguments: list[str]) -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(prog="berth fork", description=__doc__, allow_abbrev=False)
    examples = "such as model=STEPS, algo.learning_rate=1e-4 or total_timesteps=2e6"
    branch_out(Forks, parser, examples, arguments)
