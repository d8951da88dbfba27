"""An info may hold anything. Keep what SB3 and Berth read from it usable, and carry the rest."""

import contextlib
import functools
import logging
import math
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np

from .arrays import as_number

log = logging.getLogger(__name__)

INFO = "info/"
Info = dict[str, Any]
# Every env's info, and by index the reset info of each env that began a new episode.
StepInfos = tuple[list[Info], dict[int, Info]]


def episode_metrics(info: Info, keys: tuple[str, ...]) -> dict[str, float]:
    """The chosen numbers of an episode's last info, as they are kept beside its return."""
    metrics = {}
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


def settle_episode(info: Info) -> None:
    """SB3 takes any `info["episode"]` for a finished episode's return and length."""
    theirs = info.pop("episode")
    if isinstance(theirs, Mapping):
        numbers = {key: _finite(value) for key, value in theirs.items() if isinstance(key, str)}
        kept = {key: number for key, number in numbers.items() if number is not None}
        if "r" in kept and "l" in kept:
            info["episode"] = kept | {"l": int(kept["l"])}
            return
    info["env_episode"] = theirs


def settle_success(info: Info) -> None:
    """SB3 averages the `is_success` of episodes' last infos."""
    if "is_success" not in info or isinstance(info["is_success"], bool | np.bool_):
        return
    theirs = info.pop("is_success")
    if not isinstance(theirs, str | bytes) and (number := _finite(theirs)) is not None:
        info["is_success"] = number
        return
    info["env_is_success"] = theirs
    if theirs is not None:
        _warn_once(
            f"An episode ended with a {type(theirs).__name__} in info['is_success'] that is not "
            "one flag or number. It counts as no verdict."
        )


def split_by_env(info: Mapping[Any, Any], count: int) -> list[Info]:
    """A vector env's info has a row for each env, and under `_key` the envs that a key is for.

    Any other value is about the whole batch, and each env gets all of it.
    """
    infos: list[Info] = [{} for _ in range(count)]
    masks = {key: info[f"_{key}"] for key in info if _is_mask(info.get(f"_{key}"), count)}
    mask_keys = {f"_{key}" for key in masks}
    for key, value in info.items():
        if key in mask_keys:
            continue
        rows: Any = split_by_env(value, count) if isinstance(value, dict) else value
        if isinstance(rows, np.ndarray):
            rows = rows if rows.shape[:1] == (count,) else [rows if rows.ndim else rows[()]] * count
        elif not isinstance(rows, list) or len(rows) != count:
            rows = [value] * count
        for index in np.flatnonzero(masks[key]).tolist() if key in masks else range(count):
            infos[index][key] = rows[index]
    return infos


def pack(answer: Any) -> Any:
    """In a worker: the infos of a step or a reset, with each value pickled by itself."""
    return _each_info(answer, lambda info: [_packed(*item) for item in info.items()])


def unpack(answer: Any) -> Any:
    """In the learner: what `pack` was given, less the values that could not make the trip."""
    return _each_info(answer, _unpacked)


def _each_info(answer: Any, change: Any) -> Any:
    if isinstance(answer, dict):
        return {index: change(info) for index, info in answer.items()}
    infos, reset_infos = answer
    return list(map(change, infos)), _each_info(reset_infos, change)


def _packed(key: Any, value: Any) -> tuple[str, bytes]:
    import cloudpickle  # as the channel would, for lambdas and local classes

    with contextlib.suppress(Exception):
        return repr(key), cloudpickle.dumps((key, value))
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


def _is_mask(value: Any, count: int) -> bool:
    if isinstance(value, list):
        return len(value) == count and all(isinstance(each, int | np.bool_) for each in value)
    return isinstance(value, np.ndarray) and value.shape == (count,) and value.dtype.kind in "biu"


def _finite(value: Any) -> float | None:
    with contextlib.suppress(Exception):
        number = float(value) if isinstance(value, str) else as_number(value, "")
        return number if math.isfinite(number) else None
    return None


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
