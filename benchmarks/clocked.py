"""Berth's own command line, with a clock on each rollout's end.

Usage: python -m benchmarks.clocked FOLDER OVERRIDES...
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

from app import cli
from app.commands import job


def main() -> None:
    folder = Path(sys.argv.pop(1))
    marks: dict[int, float] = {}
    models: list[Any] = []

    def mark(callback: Any) -> Any:
        marks[callback.model.num_timesteps] = time.perf_counter()
        models[:] = [callback.model]

    def train_with_clock(*arguments: Any) -> None:
        # Here rather than at the top, since torch must wait for the mask.
        from app.training import run, supervisor

        watched: Any = supervisor.Supervisor
        watched.on_rollout_end = lambda callback: (mark(callback), callback._on_rollout_end())
        run.train(*arguments)

    job.import_and_train = train_with_clock
    code = cli.main()
    if models:
        (folder / "marks.json").write_text(json.dumps([models[0]._n_updates, marks]))
    sys.exit(code)


if __name__ == "__main__":
    main()
