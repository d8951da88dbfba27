"""Open a run's trackers, and pass what SB3 logs on to them."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import KVWriter, Logger, SeqWriter, TensorBoardOutputFormat

from app.config.schema import Config
from app.devices.plan import Plan
from app.envs.infos import INFO
from app.errors import describe
from app.evaluation.episodes import mean_figures
from app.runs.checkpoints import State
from app.runs.folder import RunFolder
from app.runs.metrics import TRAIN_RETURN
from app.tracking.console import console_tracker
from app.tracking.files import MetricsFile, RunProgress
from app.tracking.tracker import Shielded, Tracker, Trackers
from app.tracking.wandb import WeightsAndBiases
from app.training.logged import as_media, as_number, as_text, formats_in, release
from app.training.tensorboard import TensorBoard

log = logging.getLogger(__name__)

# The x axis, and what W&B keeps for itself.
_RESERVED = ("", "timesteps", "_step", "_runtime", "_timestamp", "_wandb")
# SB3 keeps these out of TensorBoard, but people chart against them in W&B.
_COUNTERS = (
    *("time/episodes", "time/iterations", "time/time_elapsed", "time/total_timesteps"),
    *("train/iterations", "train/n_updates"),
)
_EVALUATIONS = (
    *("eval/mean_reward", "eval/std_reward", "eval/mean_ep_length"),
    *("eval/capped_episodes", "eval/success_rate"),
)


@contextlib.contextmanager
def tracking(
    model: BaseAlgorithm,
    config: Config,
    described: dict[str, Any],
    plan: Plan,
    run: RunFolder,
    saved: State | None,
) -> Iterator[Tracker]:
    """Give the model its logger. `described` is the run's config in W&B."""
    start = saved["model"]["counters"]["num_timesteps"] if saved else 0
    each: list[Tracker] = [MetricsFile(run.path, saved["metrics_size"] if saved else 0)]
    each.append(RunProgress(run))
    folder, board = run.path / "logs", None
    if config.tracker.name == "tensorboard":
        shielded = Shielded("TensorBoard", lambda: TensorBoard(run.path / "tensorboard", start))
        each.append(shielded)
        if isinstance(shielded.inner, TensorBoard):
            folder, board = run.path / "tensorboard", shielded.inner
    elif config.tracker.name == "wandb":
        each.append(
            Shielded("W&B", lambda: WeightsAndBiases(config.tracker, described, plan.gpus, run))
        )
    each.append(Shielded("The console", lambda: console_tracker(config.rounded_timesteps)))
    trackers = Trackers(each)
    with trackers.closing():
        if model.tensorboard_log:
            log.warning(
                "tensorboard_log=%s is not used. tracker=tensorboard writes to the run's folder.",
                model.tensorboard_log,
            )
        writer = _Writer(trackers, model, config)
        if board:
            writer = _TensorBoardWriter(trackers, model, config)
            writer.writer = board.writer
        model.tensorboard_log = str(folder) if board else None
        if config.callbacks or config.algo.class_:  # no other code asks for it
            folder.mkdir(exist_ok=True)
        model.set_logger(Logger(str(folder), [writer]))
        yield trackers


class _Writer(KVWriter, SeqWriter):
    """Takes each value by itself, so that one that cannot be logged costs no other."""

    def __init__(self, trackers: Trackers, model: BaseAlgorithm, config: Config) -> None:
        self._trackers, self._model, self._unseen = trackers, model, config.env.info_keys
        self._taken = _RESERVED + (_EVALUATIONS if config.eval.every else ())
        self._warned: set[tuple[str, str]] = set()

    def write(self, key_values: dict[Any, Any], key_excluded: Any, step: int = 0) -> None:
        step = self._model.num_timesteps if step is None else int(step)
        row: dict[str, float] = {"timesteps": step}
        if TRAIN_RETURN in key_values:
            row |= self._info_figures()
        excluded: dict[str, set[str]] = {}
        for key, value in key_values.items():
            name = f"A key of type {type(key).__name__}"
            try:
                name = self._name(key)
                excluded[name] = _formats(name, key_excluded.get(key))
                if (number := as_number(value)) is not None:
                    row[name] = number
                elif value is not None:
                    self._show(step, name, value, excluded[name])
            except Exception as error:
                self._warn("%s cannot be logged, and is left out (%s).", name, describe(error))
        self._trackers.log(row, excluded)

    def write_sequence(self, sequence: list[str]) -> None:
        """From `logger.info` and its like."""
        log.info("%s", " ".join(sequence))

    def close(self) -> None:
        """The trackers are closed when the run ends."""

    def _info_figures(self) -> dict[str, float]:
        figures = mean_figures("rollout", self._model.ep_info_buffer or ())
        for key in self._unseen:
            if f"rollout/{INFO}{key}" not in figures:
                log.warning("env.info_keys: no training episode has ended with %s yet.", key)
        self._unseen = ()
        return figures

    def _name(self, key: object) -> str:
        name = as_text(key)
        if name not in self._taken:
            return name
        self._warn("The name %r is taken, so the logger's value goes under user/%s.", name, name)
        return f"user/{name}"

    def _show(self, step: int, name: str, value: object, excluded: set[str]) -> None:
        try:
            if "tensorboard" in excluded:
                return
            media = as_media(value) if self._trackers.shows_media else None
        finally:
            release(value)
        if media is None:
            self._warn("%s is not a number, so it needs tracker=tensorboard or wandb.", name)
        else:
            self._trackers.show(step, name, media, excluded)

    def _warn(self, message: str, name: str, *more: str) -> None:
        if (message, name) not in self._warned:
            self._warned.add((message, name))
            log.warning(message, name, *more)


class _TensorBoardWriter(_Writer, TensorBoardOutputFormat):
    """SB3's manual has callbacks look for this class, and use its `writer`."""


def _formats(name: str, exclude: Any) -> set[str]:
    """Those that are not to get a value. Stock SB3 reaches W&B through TensorBoard."""
    formats = set(formats_in(exclude))
    if "tensorboard" in formats and name not in _COUNTERS:
        formats.add("wandb")
    return formats
