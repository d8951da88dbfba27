"""Pass whatever is given to SB3's logger on to the trackers, as a number or as media."""

import contextlib
import io
import logging
import math
import numbers
import time
from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any

import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import (
    Figure,
    HParam,
    Image,
    KVWriter,
    Logger,
    SeqWriter,
    TensorBoardOutputFormat,
    Video,
)

from ..config.schema import Config
from ..envs.infos import INFO, SUCCESS
from ..errors import describe
from ..evaluation.episodes import mean_metrics
from ..metric_names import EVAL_METRICS, SCORE, TRAIN_RETURN
from ..tracking.local import MetricsFile, RunProgress, console_tracker
from ..tracking.tensorboard import TensorBoard
from ..tracking.tracker import (
    Clip,
    FailSafeTracker,
    Histogram,
    Hyperparameters,
    Media,
    Picture,
    Tracker,
    Trackers,
)
from ..tracking.wandb import WeightsAndBiases, open_silent_run
from .context import RunContext

log = logging.getLogger(__name__)

_ARRAYS = (np.generic, np.ndarray, torch.Tensor)
# The x axis, and what W&B keeps for itself.
_RESERVED = ("", "timesteps", "_step", "_runtime", "_timestamp", "_wandb")
# SB3 keeps these out of TensorBoard, but people chart against them in W&B.
_COUNTERS = (
    *("time/episodes", "time/iterations", "time/time_elapsed", "time/total_timesteps"),
    *("train/iterations", "train/n_updates"),
)
_SUCCESS_RATE = "rollout/success_rate"


@contextlib.contextmanager
def tracking(
    model: BaseAlgorithm,
    context: RunContext,
    metrics: MetricsFile | None,
    plan: Mapping[str, object],
) -> Iterator[Trackers]:
    """Open the run's trackers, and give the model a logger that writes to them.

    `plan` is what plan.json holds, which W&B shows beside the config. Any rank but 0 has no
    `metrics`, and its logger writes nowhere.
    """
    config, run = context.config, context.folder
    if metrics is None:
        model.tensorboard_log = None
        model.set_logger(Logger(str(run.path / "logs"), []))
        if "wandb" in config.tracker.name and (config.callbacks or config.algo.class_):
            open_silent_run()
        yield Trackers([])
        return
    described, gpus = {**config.written, "plan": plan}, context.plan.allocation.gpus
    start = context.start.timesteps
    each: list[Tracker] = [metrics, RunProgress(run)]
    folder, board = run.path / "logs", None
    if "tensorboard" in config.tracker.name:
        shielded = FailSafeTracker(
            "TensorBoard", lambda: TensorBoard(run.path / "tensorboard", start)
        )
        each.append(shielded)
        if isinstance(shielded.inner, TensorBoard):
            folder, board = run.path / "tensorboard", shielded.inner
            for label, text in (("name", config.name), ("tags", ", ".join(config.tags))):
                if text:
                    board.show(start, label, text)
    if "wandb" in config.tracker.name:
        settings = config, described, gpus, run, start
        each.append(FailSafeTracker("W&B", lambda: WeightsAndBiases(*settings)))
    each.append(FailSafeTracker("The console", lambda: console_tracker(config.rounded_timesteps)))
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


def has_dump_logs(model: BaseAlgorithm) -> bool:
    """Say whether the model's class writes its own logs. A direct subclass of SB3's need not."""
    return type(model).dump_logs is not BaseAlgorithm.dump_logs


def dump_logs(model: BaseAlgorithm) -> None:
    """Write what the model has recorded, with the recent episodes' means and the speed."""
    if has_dump_logs(model):
        model.dump_logs()
        return
    logger = model.logger
    if episodes := model.ep_info_buffer:
        logger.record(TRAIN_RETURN, fmean(episode["r"] for episode in episodes))
        logger.record("rollout/ep_len_mean", fmean(episode["l"] for episode in episodes))
    if model.ep_success_buffer:
        logger.record(_SUCCESS_RATE, fmean(model.ep_success_buffer))
    seconds = max(time.time_ns() - model.start_time, 1) / 1e9
    logger.record("time/fps", int(model.num_timesteps / seconds))
    logger.dump(model.num_timesteps)


class _Writer(KVWriter, SeqWriter):
    """Takes each value by itself, so that one that cannot be logged costs no other."""

    def __init__(self, trackers: Trackers, model: BaseAlgorithm, config: Config) -> None:
        self._trackers, self._model, self._unseen = trackers, model, config.env.info_keys
        self._taken = _RESERVED + ((*EVAL_METRICS, SCORE) if config.eval.every else ())
        self._warned: set[tuple[str, str]] = set()

    def write(self, key_values: dict[Any, Any], key_excluded: Any, step: int = 0) -> None:
        step = self._model.num_timesteps if step is None else int(step)
        row: dict[str, float] = {"timesteps": step}
        if TRAIN_RETURN in key_values:
            row |= self._info_metrics()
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
        if _SUCCESS_RATE in row and TRAIN_RETURN in row and self._model.ep_success_buffer:
            # SB3 leaves out the episodes that end without `is_success`, which have failed.
            episodes = self._model.ep_info_buffer or ()
            row[_SUCCESS_RATE] = fmean(episode.get(SUCCESS, 0) for episode in episodes)
        self._trackers.log(row, excluded)

    def write_sequence(self, sequence: list[str]) -> None:
        """From `logger.info` and its like."""
        log.info("%s", " ".join(sequence))

    def close(self) -> None:
        """The trackers are closed when the run ends."""

    def _info_metrics(self) -> dict[str, float]:
        metrics = mean_metrics("rollout", self._model.ep_info_buffer or ())
        for key in self._unseen:
            if f"rollout/{INFO}{key}" not in metrics:
                log.warning("env.info_keys: no training episode has ended with %s yet.", key)
        self._unseen = ()
        return metrics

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


def as_text(value: object) -> str:
    """Turn any value into text that UTF-8 can hold, which a file's name need not be."""
    return str(value).encode(errors="backslashreplace").decode()


def as_number(value: Any) -> float | None:
    """Return a logged value as a number, or None if it is not one."""
    if isinstance(value, _ARRAYS) and value.ndim == 0:
        value = value.item()
    if type(value) is float:  # asking the abstract classes takes five times as long
        return value
    if isinstance(value, numbers.Integral) and abs(int(value)) < 2**63:
        return int(value)
    return float(value) if isinstance(value, numbers.Real) else None


def as_media(value: Any) -> Media:
    """Turn a logged value into media that a tracker can show. Raises if there is no way to."""
    match value:
        case str():
            return as_text(value)
        case Image():
            return Picture(_image(value))
        case Figure():
            return Picture(_drawn(value.figure))
        case Video():
            return Clip(_gif(value))
        case HParam():
            values = {as_text(name): _setting(each) for name, each in value.hparam_dict.items()}
            return Hyperparameters(values, tuple(map(as_text, value.metric_dict)))
        case np.ndarray() | torch.Tensor() | list() | tuple():
            flat = _array(value).astype(np.float64, casting="same_kind").ravel()
            if not (finite := flat[np.isfinite(flat)]).size:
                raise ValueError("it holds no finite number")
            return Histogram(finite)
    raise TypeError(
        f"{type(value).__name__} is not a number, text, an array, "
        "or SB3's Image, Figure, Video or HParam"
    )


def formats_in(exclude: Any) -> list[str]:
    """List the formats in SB3's `exclude`, a tuple that may have the user's list inside it."""
    if not exclude or exclude == ("",):  # which is how SB3 keeps None
        return []
    groups = (each if isinstance(each, list | set) else [each] for each in exclude)
    return [as_text(name) for group in groups for name in group if name]


def exclusions(logger: Logger) -> dict[str, list[str]]:
    """Return the `exclude` of each value that is yet to be written, in a checkpoint's form."""
    found = {as_text(key): formats_in(each) for key, each in logger.name_to_excluded.items()}
    return {name: formats for name, formats in found.items() if formats}


def release(value: object) -> None:
    """Close a logged figure, which pyplot would keep whether or not it was shown."""
    if isinstance(value, Figure) and value.close:
        from matplotlib import pyplot

        pyplot.close(value.figure)


def _setting(value: object) -> bool | float | str | None:
    if value is None or isinstance(value, bool):
        return value
    number = as_number(value)
    return as_text(value) if number is None else number


def _array(value: Any) -> NDArray[Any]:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        value = value.float() if value.dtype == torch.bfloat16 else value  # NumPy lacks it
    return np.asarray(value)


def _image(image: Image) -> NDArray[np.uint8]:
    if isinstance(image.image, str):
        with PIL.Image.open(image.image) as file:
            return np.asarray(file.convert("RGB"))
    return _grid(_pixels(image.image, image.dataformats.upper(), "NHWC"))


def _drawn(figure: Any) -> NDArray[np.uint8]:
    png = io.BytesIO()
    figure.savefig(png, format="png")
    return np.asarray(PIL.Image.open(png).convert("RGB"))


def _gif(video: Video) -> bytes:
    frames = _array(video.frames)
    frames = _pixels(frames, "TCHW" if frames.ndim == 4 else "NTCHW", "TNHWC")
    first, *rest = (PIL.Image.fromarray(_grid(batch)) for batch in frames)
    gif = io.BytesIO()
    first.save(gif, "GIF", save_all=True, append_images=rest, duration=1000 / video.fps, loop=0)
    return gif.getvalue()


def _pixels(value: Any, given: str, wanted: str) -> NDArray[np.uint8]:
    """With the `wanted` axes. As in TensorBoard, all but bytes run from 0 to 1."""
    array = _array(value)
    if array.ndim != len(given) or not set("HW") <= set(given) <= set(wanted):
        raise ValueError(f"its shape {array.shape} is not {given}")
    missing = "".join(axis for axis in wanted if axis not in given)
    array = array.reshape(array.shape + (1,) * len(missing))
    array = array.transpose([(given + missing).index(axis) for axis in wanted])
    if (channels := np.size(array, axis=-1)) not in (1, 3, 4):
        raise ValueError(f"read as {given}, it has {channels} channels, not 1, 3 or 4")
    if array.dtype != np.uint8:
        array = (np.nan_to_num(array.astype(np.float32)).clip(0, 1) * 255).astype(np.uint8)
    return array.repeat(3, axis=-1) if channels == 1 else array


def _grid(batch: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Several pictures as one, eight to a row."""
    columns = min(len(batch), 8)
    rows = math.ceil(len(batch) / columns)
    blanks = np.zeros((rows * columns - len(batch), *batch.shape[1:]), np.uint8)
    cells = np.concatenate([batch, blanks]).reshape(rows, columns, *batch.shape[1:])
    return np.vstack([np.hstack(list(row)) for row in cells])
