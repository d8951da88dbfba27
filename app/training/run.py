"""Carry out a run in its folder: give this process its mask, and train each stretch."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from .. import terminal
from ..config.schema import Config
from ..config.variables import variables_in
from ..devices.device_plan import Plan
from ..devices.inventory import Inventory
from ..errors import Paused, Stopped
from ..process.output import detach
from ..process.parent import set_planned_variables
from ..process.signals import GracePeriod
from ..snapshots.choice import CodeInUse
from ..stored.checkpoints import Checkpoints, State
from ..stored.folder import RunFolder
from ..stored.lock import asked_to_stop
from ..stored.metrics import cut_metrics
from .repeating import compare_with_original
from .stages import Start, find_starts
from .stretch import Stretch, diagnosing
from .team import started_team

log = logging.getLogger(__name__)


def run_training(
    config: Config, inventory: Inventory, plan: Plan, path: Path, until: int | None = None
) -> float | None:
    """Train in the folder `path`, from its last checkpoint if it has one.

    With `until` it evaluates, saves and returns at that timestep. Returns the last evaluation's
    `eval.metric`.
    """
    log.info("Run folder: %s\n", path)
    starts = find_starts(config, path)
    if late := [stage for stage in config.schedule if stage.timesteps >= config.total_timesteps]:
        log.warning(
            "The run ends before its schedule's entry at %s steps.", f"{late[0].timesteps:,}"
        )
    Checkpoints(path).write_config(config.written)
    set_planned_variables(plan.learner.variables)
    code = CodeInUse(path, variables_in(config.written | {"tracker": None}))
    folder = RunFolder.open(path, config.total_timesteps, code.history)
    folder.record = replace(folder.record, metric=config.eval.metric)

    def last_words(stopped: Stopped) -> None:
        folder.abandon()
        terminal.out.show_cursor()
        log.info("%s The last save is at %s steps.", stopped, f"{folder.record.timesteps:,}")

    stop = GracePeriod(last_words, asked_to_stop.is_set)

    stretch = Stretch(inventory, plan, folder, code, stop, config.written)

    def train_from(starts: list[Start], pause_at: int | None) -> None:
        own, *others = starts
        with (
            started_team(stretch, others, pause_at) if others else contextlib.nullcontext() as team
        ):
            stretch.train(own, pause_at, team)

    try:
        with (
            stop.watching(),
            _undoing_a_failed_extension(folder, config, starts[0].checkpoint),
            folder.running(list(map(str, plan.allocation.gpus))),
            diagnosing(plan, inventory),
        ):
            folder.write_json("plan.json", plan.as_json(plan.expected))
            detach(path)
            while (change := starts[0].next_change) and change < (until or config.total_timesteps):
                try:
                    train_from(starts, change)
                    break  # a callback has ended the run, or its last rollout has
                except Paused:
                    starts = find_starts(config, folder.path)
            else:
                train_from(starts, until)
    except Paused:
        log.info("Saved at %s steps, for its next turn.", f"{folder.record.timesteps:,}")
    else:
        steps = f"{folder.record.timesteps:,}"
        log.info("Finished %s steps. Saved %s", steps, folder.path / "model.zip")
        compare_with_original(folder)
    return folder.record.eval_score


@contextlib.contextmanager
def _undoing_a_failed_extension(
    folder: RunFolder, config: Config, saved: State | None
) -> Iterator[None]:
    """The record of such a run says that it has finished, so its config and metrics must too."""
    try:
        yield
    except Exception:
        if saved and folder.record.status == "finished":
            with contextlib.suppress(OSError):
                total = {"total_timesteps": folder.record.total_timesteps}
                Checkpoints(folder.path).write_config(config.written | total)
                cut_metrics(folder.path, saved["metrics_size"])
            log.info("The run stays finished, at %s steps.", f"{folder.record.timesteps:,}")
        raise
