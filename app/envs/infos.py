"""Handle envs' info dicts: make the keys that SB3 and Berth read usable, and pass on the rest."""

import contextlib
import functools
import logging
import math
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..trees import Tree
from .arrays import as_number

log = logging.getLogger(__name__)

INFO = "info/"
SUCCESS = "is_success"
Info = dict[str, Any]
# Every env's info, and by index the reset info of each env that began a new episode.
StepInfos = tuple[list[Info], dict[int, Info]]
Packed = object  # those, or a reset's, with each value pickled by itself


def episode_metrics(info: Info, keys: tuple[str, ...]) -> dict[str, float]:
    """Return the finite numbers under `keys` in an episode's last info, named as metrics.

    Its `is_success` is among them, if it has one.
    """
    metrics = {}
    success = None if isinstance(info.get(SUCCESS, ""), str | bytes) else _finite(info[SUCCESS])
    if success is not None:
        metrics[SUCCESS] = success
    for key in keys:
        if key in info:
            if (number := _finite(info[key])) is not None:
                metrics[f"{INFO}{key}"] = number
            else:
                _warn_once(
                    f"env.info_keys: an episode ended with a {type(info[key]).__name__} in "
                    f"info[{key!r}] that is not one finite number. The mean leaves it out."
                )
    return metrics


def clean_episode_key(info: Info) -> None:
    """Move an env's own `info["episode"]` aside, unless it holds a return and a length.

    SB3 takes anything under that key for the statistics of a finished episode.
    """
    value = info.pop("episode")
    if isinstance(value, Mapping):
        numbers = {key: _finite(item) for key, item in value.items() if isinstance(key, str)}
        kept = {key: number for key, number in numbers.items() if number is not None}
        if "r" in kept and "l" in kept:
            info["episode"] = kept | {"l": int(kept["l"])}
            return
    info["env_episode"] = value


def clean_last_info(info: Info) -> None:
    """Make an episode's last info safe for SB3, which averages its `is_success`."""
    if "episode" in info:
        clean_episode_key(info)
    if "is_success" not in info or isinstance(info["is_success"], bool | np.bool_):
        return
    value = info.pop("is_success")
    if not isinstance(value, str | bytes) and (number := _finite(value)) is not None:
        info["is_success"] = number
        return
    info["env_is_success"] = value
    if value is not None:
        _warn_once(
            f"An episode ended with a {type(value).__name__} in info['is_success'] that is not "
            "one flag or number. It counts as no verdict."
        )


def split_by_env(info: Info, count: int) -> list[Info]:
    """Split a vector env's info into one for each env.

    A value has a row for each env, and a mask under `_key` may say which envs it is for. Any other
    value is about the whole batch, and each env gets all of it.
    """
    infos: list[Info] = [{} for _ in range(count)]
    masks = {key: info[f"_{key}"] for key in info if _is_mask(info.get(f"_{key}"), count)}
    mask_keys = {f"_{key}" for key in masks}
    for key, value in info.items():
        if key in mask_keys:
            continue
        rows: Tree = split_by_env(value, count) if isinstance(value, dict) else value
        if isinstance(rows, np.ndarray):
            rows = rows if rows.shape[:1] == (count,) else [rows if rows.ndim else rows[()]] * count
        elif not isinstance(rows, list) or len(rows) != count:
            rows = [value] * count
        for index in np.flatnonzero(masks[key]).tolist() if key in masks else range(count):
            infos[index][key] = rows[index]
    return infos


def pack(answer: StepInfos | dict[int, Info]) -> Packed:
    """Pickle each value in a step's or a reset's infos by itself, so that one can fail alone."""
    return _each_info(answer, lambda info: [_packed(*item) for item in info.items()])


def unpack(answer: Packed) -> Tree:
    """Undo `pack`, leaving out with a warning the values that could not be pickled."""
    return _each_info(answer, _unpacked)


def _each_info(answer: Tree, change: Callable[[Tree], object]) -> Tree:
    if isinstance(answer, dict):
        return {index: change(info) for index, info in answer.items()}
    infos, reset_infos = answer
    return list(map(change, infos)), _each_info(reset_infos, change)


def _packed(key: object, value: object) -> tuple[str, bytes]:
    from ..process.pickling import dumps  # which most workers never need

    with contextlib.suppress(Exception):
        return repr(key), dumps((key, value))
    return repr(key), b""


def _unpacked(items: list[tuple[str, bytes]]) -> Info:
    info = {}
    for name, pickled in items:
        try:
            key, value = pickle.loads(pickled)
            info[key] = value
        except Exception:
            _warn_once(
                f"info[{name}] cannot be pickled, so it is left out of the infos that come from "
                "worker processes, and each step is slower. Take it out of the info, or use "
                "vecenv=dummy."
            )
    return info


def _is_mask(value: object, count: int) -> bool:
    if isinstance(value, list):
        return len(value) == count and all(isinstance(each, int | np.bool_) for each in value)
    return isinstance(value, np.ndarray) and value.shape == (count,) and value.dtype.kind in "biu"


def _finite(value: object) -> float | None:
    with contextlib.suppress(Exception):
        number = float(value) if isinstance(value, str) else as_number(value, "")
        return number if math.isfinite(number) else None
    return None


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
