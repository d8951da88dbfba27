"""Berth's own command line, with a clock on each rollout's end.

Usage: python -m benchmarks.clocked FOLDER OVERRIDES...
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

from berth.__init__ import cli
from berth.training import run as job


def main() -> None:
    folder = Path(sys.argv.pop(1))
    marks: dict[int, float] = {}
    models: list[Any] = []

    def mark(callback: Any) -> Any:
        marks[callback.model.num_timesteps] = time.perf_counter()
        models[:] = [callback.model]

    def train_with_clock(*arguments: Any) -> None:
        # Here rather than at the top, since torch must wait for the mask.
        from berth.training import assemble as run
        from berth.training import trainer as supervisor

        watched: Any = supervisor.Trainer
        watched.on_rollout_end = lambda callback: (mark(callback), callback._on_rollout_end())
        run.train(*arguments)

    job.import_and_train = train_with_clock
    code = cli.main()
    if models:
        (folder / "marks.json").write_text(json.dumps([models[0]._n_updates, marks]))
    sys.exit(code)


if __name__ == "__main__":
    main()
