"""Berth's own command line, with a clock on each rollout's end.

Usage: python -m benchmarks.clocked FOLDER OVERRIDES...
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

from berth.cli import main as command_line
from berth.training import run
from berth.training.context import RunContext


def main() -> None:
    folder = Path(sys.argv.pop(1))
    marks: dict[int, float] = {}
    models: list[Any] = []

    def train_with_clock(context: RunContext) -> None:
        # Here rather than at the top, since torch must wait for the mask.
        from berth.training.assemble import assemble_trainer

        with assemble_trainer(context) as trainer:
            after_rollout = trainer._after_rollout

            def clocked() -> None:
                marks[trainer.model.num_timesteps] = time.perf_counter()
                after_rollout()

            trainer._after_rollout = clocked
            models.append(trainer.model)
            trainer.train()

    run.import_and_train = train_with_clock
    code = command_line()
    if models:
        (folder / "marks.json").write_text(json.dumps([models[0]._n_updates, marks]))
    sys.exit(code)


if __name__ == "__main__":
    main()
