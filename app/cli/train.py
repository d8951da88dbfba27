"""The bare command: train one run, or with -m a sweep."""

from collections.abc import Callable
from pathlib import Path

from ..config.files import holding_files
from ..hydra_adapter.origins import naming_files
from ..hydra_adapter.request import CommandLine, check_request, output_folder
from ..hydra_adapter.resuming import resume_same_run, resume_same_sweep
from ..hydra_adapter.sweeps import (
    ANOTHER_FOLDER,
    check_new_sweep,
    holds_sweep,
    start_grid,
    tuner_of,
)
from ..hydra_adapter.tasks import run_single
from ..snapshots.choice import submitted_code
from ..stored.folder import check_unused, holds_run
from ..stored.replacing import check_replaceable

OnFolder = Callable[[Path, bool], None]


def main(arguments: list[str], on_folder: OnFolder = lambda folder, is_sweep: None) -> None:
    """Run the command. `on_folder` is told its folder, and whether that is a sweep's."""
    command = CommandLine(arguments)
    if command.answer_flags():
        return
    if (composed := command.compose_single()) is None:
        with holding_files():
            _sweep(command, on_folder)
        return
    config, folder = check_request(composed), output_folder(composed, "run")
    on_folder(folder, False)
    if config.resume and holds_run(folder):
        resume_same_run(folder, composed, config.written)
    else:
        check_unused(folder)
        run_single(composed, config, folder, submitted_code(bool(config.snapshot)))


def _sweep(command: CommandLine, on_folder: OnFolder) -> None:
    master = command.compose_sweep()
    folder = Path(master.hydra.sweep.dir)
    on_folder(folder.absolute(), True)
    with naming_files(master):
        if holds_sweep(folder) and str(master.get("resume")).lower() == "true":
            resume_same_sweep(folder.absolute(), master)
            return
        check_new_sweep(folder)
        if (tuner := tuner_of(master)) is None:
            start_grid(command, master)
            return
        check_replaceable(folder / "best.yaml", ANOTHER_FOLDER)
        # These need an extra.
        from ..hydra_adapter.populations import start_population
        from ..hydra_adapter.searches import start_search

        (start_population if tuner == "pbt" else start_search)(command, master)
