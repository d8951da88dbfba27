"""Put the state of users' objects into a checkpoint's form, without pickle, and back again.

An object's state is its `state_dict()`. For the stateful classes of Gymnasium and SB3, which have
none, it is the attributes that are listed here.
"""

import functools
import importlib
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import numpy as np

from ..errors import RequestError, describe
from .checkpoints import State

_KIND = "berth.kind"
_CONTAINERS: dict[str, Any] = {kind.__name__: kind for kind in (set, frozenset, bytes)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, Counter, OrderedDict)}
_DEFAULTS: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_MOMENTS = ("mean", "var", "count")
_KNOWN = {
    "NormalizeObservation": (*(f"obs_rms.{name}" for name in _MOMENTS), "_update_running_mean"),
    "NormalizeReward": (
        *(f"return_rms.{name}" for name in _MOMENTS),
        *("discounted_reward", "accumulated_reward", "_update_running_mean"),
    ),
    "VecMonitor": ("episode_returns", "episode_lengths", "episode_count"),
    "BaseCallback": ("n_calls", "num_timesteps"),
    "EvalCallback": (
        *("best_mean_reward", "last_mean_reward", "_is_success_buffer"),
        *(f"evaluations_{name}" for name in ("results", "timesteps", "length", "successes")),
    ),
    "EveryNTimesteps": ("last_time_trigger",),
    "StopTrainingOnMaxEpisodes": ("n_episodes",),
    "StopTrainingOnNoModelImprovement": ("last_best_mean_reward", "no_improvement_evals"),
}


def has_state_dict(thing: object) -> bool:
    """Say whether an object's own class has `state_dict`. A wrapper may forward other names."""
    return callable(getattr(type(thing), "state_dict", None))


@functools.cache
def known_attributes(kind: type) -> tuple[str, ...]:
    """Name the attributes that hold the state of a class of Gymnasium's or SB3's."""
    theirs = (b for b in kind.__mro__ if b.__module__.startswith(("gymnasium.", "stable_base")))
    return tuple(name for base in theirs for name in _KNOWN.get(base.__name__, ()))


def snapshot(thing: Any, attributes: Iterable[str] = ()) -> State:
    """Copy an object's state, with any further `attributes` that are plain.

    It never raises, so that no object can cost a run its checkpoint. A `problem` says what failed.
    """
    saved: State = {"attributes": {}}
    for name in (*known_attributes(type(thing)), *attributes):  # type: ignore[arg-type]
        try:  # noqa: SIM105 (`suppress` is slow for every reset)
            saved["attributes"][name] = stored(attrgetter(name)(thing))
        except (AttributeError, TypeError, RecursionError):
            pass  # the fingerprints will show whether it mattered
    if has_state_dict(thing):
        try:
            if not hasattr(type(thing), "load_state_dict"):
                raise TypeError("there is no load_state_dict(state) to go with it")
            saved["state"] = stored(thing.state_dict())
        except Exception as error:
            name = type(thing).__name__
            saved["problem"] = f"{name}.state_dict() could not be saved ({describe(error)})"
    return saved


def restore(thing: Any, saved: State) -> None:
    """Put back what `snapshot` copied, unless the object is in that state already."""
    if is_same(snapshot(thing, saved["attributes"]), saved):
        return
    for name, value in saved["attributes"].items():
        path, _, last = name.rpartition(".")
        setattr(attrgetter(path)(thing) if path else thing, last, revived(value))
    if "state" in saved:
        try:
            thing.load_state_dict(revived(saved["state"]))
        except Exception as error:
            raise RequestError(
                f"{type(thing).__name__}.load_state_dict cannot take the checkpoint's state "
                f"({describe(error)}). Make it take what its state_dict() returned then."
            ) from None


def stored(value: Any) -> Any:
    """Copy plain values, arrays and tensors into what a checkpoint holds, or raise `TypeError`."""
    kind, torch = type(value), sys.modules.get("torch")
    if kind in (str, int, float, bool, type(None)):
        return value
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufU":
        return value.copy()
    if kind in (list, tuple):
        return kind(map(stored, value))
    if kind is dict and all(type(key) in (str, int) and key != _KIND for key in value):
        return {key: stored(part) for key, part in value.items()}
    if kind in _MAPPINGS.values() or getattr(value, "default_factory", 0) in _DEFAULTS.values():
        name = f"default {value.default_factory.__name__}" if kind is defaultdict else kind.__name__
        return {_KIND: name, "items": stored(list(value.items()))}
    if kind in _CONTAINERS.values() or kind is deque:
        return {
            _KIND: kind.__name__,
            "items": stored([*value]),
            "most": getattr(value, "maxlen", 0),
        }
    if torch and isinstance(value, torch.Tensor):
        tensor = value.detach().cpu()
        array = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
        dtype = str(value.dtype).removeprefix("torch.")
        return {_KIND: "tensor", "array": stored(array), "dtype": dtype, "gpu": value.is_cuda}
    raise TypeError(f"it holds a {kind.__name__}, which is not a plain value, an array or a tensor")


def revived(value: Any) -> Any:
    """Undo `stored`, into a fresh copy. A tensor goes back to a GPU if there is one."""
    if isinstance(value, list | tuple):
        return type(value)(map(revived, value))
    if not isinstance(value, dict):
        return value.copy() if isinstance(value, np.ndarray) else value
    if (kind := value.get(_KIND)) is None:
        return {key: revived(part) for key, part in value.items()}
    if kind == "tensor":
        torch = importlib.import_module("torch")
        device = "cuda" if value["gpu"] and torch.cuda.is_available() else "cpu"
        return torch.tensor(value["array"], dtype=getattr(torch, value["dtype"]), device=device)
    items = revived(value["items"])
    if kind == "deque":
        return deque(items, value["most"])
    if kind.startswith("default "):
        return defaultdict(_DEFAULTS[kind.removeprefix("default ")], items)
    return _MAPPINGS[kind](dict(items)) if kind in _MAPPINGS else _CONTAINERS[kind](items)


def is_same(a: Any, b: Any) -> bool:
    """Compare two stored values, bit for bit."""
    if type(a) is not type(b):
        return False
    if isinstance(a, dict):
        return list(a) == list(b) and all(is_same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(is_same, a, b))
    if isinstance(a, np.ndarray | np.generic):
        return (a.shape, a.dtype, a.tobytes()) == (b.shape, b.dtype, b.tobytes())
    return bool(a == b or (a != a and b != b))


def problems(snapshots: Iterable[State]) -> list[str]:
    """List what could not be saved in these snapshots."""
    return list(dict.fromkeys(each["problem"] for each in snapshots if "problem" in each))
