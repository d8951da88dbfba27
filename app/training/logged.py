"""From whatever is given to SB3's logger to a number, or to media that a tracker can show."""

import io
import math
import numbers
from typing import Any

import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray
from stable_baselines3.common.logger import Figure, HParam, Image, Logger, Video

from app.tracking.media import Clip, Histogram, Hyperparameters, Media, Picture


def as_text(value: object) -> str:
    """Text that UTF-8 can hold, which a file's name need not be."""
    return str(value).encode(errors="backslashreplace").decode()


def as_number(value: Any) -> float | None:
    if isinstance(value, np.generic | np.ndarray | torch.Tensor) and value.ndim == 0:
        value = value.item()
    if isinstance(value, numbers.Integral) and abs(int(value)) < 2**63:
        return int(value)
    return float(value) if isinstance(value, numbers.Real) else None


def as_media(value: Any) -> Media:
    """Raises if there is no way to show it."""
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
    """From SB3's tuple. A list that was given for `exclude` is inside it."""
    groups = (each if isinstance(each, list | set) else [each] for each in exclude or ())
    return [as_text(name) for group in groups for name in group if name]


def exclusions(logger: Logger) -> dict[str, list[str]]:
    """For the values that have yet to be logged, in a form that a checkpoint can hold."""
    found = {as_text(key): formats_in(each) for key, each in logger.name_to_excluded.items()}
    return {name: formats for name, formats in found.items() if formats}


def release(value: object) -> None:
    """pyplot keeps a figure until it is closed, whether or not it was shown."""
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
