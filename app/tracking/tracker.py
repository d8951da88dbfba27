"""The trackers of a run, behind one object."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from app.config.schema import Config
from app.devices.plan import Plan
from app.errors import describe
from app.runs.checkpoints import State
from app.runs.folder import RunFolder
from app.tracking.base import Row, Tracker
from app.tracking.console import console_tracker
from app.tracking.files import MetricsFile, RunProgress
from app.tracking.tensorboard import TensorBoard
from app.tracking.wandb import WeightsAndBiases

__all__ = ["Tracker", "open_trackers"]

log = logging.getLogger(__name__)


@contextlib.contextmanager
def open_trackers(
    config: Config,
    values: dict[str, Any],
    plan: Plan,
    placement: dict[str, Any],
    run: RunFolder,
    saved: State | None,
) -> Iterator[Tracker]:
    folder = run.path
    start = saved["model"]["counters"]["num_timesteps"] if saved else 0
    trackers: list[Tracker] = [
        MetricsFile(folder, saved["metrics_size"] if saved else 0),
        RunProgress(run),
    ]
    if config.tracker.name == "tensorboard":
        trackers.append(_Optional("TensorBoard", lambda: TensorBoard(folder, start)))
    elif config.tracker.name == "wandb":
        described = {**values, "plan": placement}
        trackers.append(
            _Optional("W&B", lambda: WeightsAndBiases(config.tracker, described, plan.gpus, run))
        )
    trackers.append(_Optional("The console", lambda: console_tracker(config.rounded_timesteps)))
    failed = True
    try:
        yield _All(trackers)
        failed = False
    finally:
        for tracker in reversed(trackers):
            tracker.close(failed)


class _All(Tracker):
    def __init__(self, trackers: list[Tracker]) -> None:
        self._trackers = trackers

    def log(self, row: Row) -> None:
        for tracker in self._trackers:
            tracker.log(row)

    def progress(self, timesteps: int) -> None:
        for tracker in self._trackers:
            tracker.progress(timesteps)

    def video(self, timesteps: int, path: Path) -> None:
        for tracker in self._trackers:
            tracker.video(timesteps, path)


class _Optional(Tracker):
    """A tracker whose failure is reported once, and never stops training."""

    def __init__(self, name: str, start: Callable[[], Tracker]) -> None:
        self._name, self._broken, self._tracker = name, False, Tracker()
        with self._shield():
            self._tracker = start()

    def log(self, row: Row) -> None:
        if not self._broken:
            with self._shield():
                self._tracker.log(row)

    def progress(self, timesteps: int) -> None:
        if not self._broken:
            with self._shield():
                self._tracker.progress(timesteps)

    def video(self, timesteps: int, path: Path) -> None:
        if not self._broken:
            with self._shield():
                self._tracker.video(timesteps, path)

    def close(self, failed: bool) -> None:
        with self._shield():
            self._tracker.close(failed)

    @contextlib.contextmanager
    def _shield(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._broken:
                log.warning(
                    "%s failed (%s). Training goes on, and metrics.jsonl has every figure.",
                    self._name,
                    describe(error),
                )
            self._broken = True
