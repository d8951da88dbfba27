"""Find the running means and variances that wrappers keep, and pool them over envs."""

import copy
import re
from collections.abc import Mapping, Sequence

import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd

from ..state.keeper import copy_value
from ..state.users_code import is_installed, package_of
from ..stored.checkpoints import State
from .layers import named_wrappers

# By wrapper: `attributes` (as `copy_value` has them), `moments` (by path), the names of those that
# are `frozen` in play, and whether the wrapper could be `tried` to find them.
Statistics = dict[str, State]

MOMENTS = ("mean", "var", "count")
MEAN = re.compile(r"(^|_)(mean|avg|mu)($|_)")
SPREAD = re.compile(r"(^|_)(var|variance|std|sigma|m2)($|_)", re.IGNORECASE)
_NORMALISER = re.compile(r"(^|_)(rms|norm|normali[sz]er)($|_)")


def moments_of(wrapper: object) -> dict[tuple[str, ...], RunningMeanStd]:
    """Find a wrapper's `RunningMeanStd`s and their like: by attribute, and by key in a dict."""
    found: dict[tuple[str, ...], RunningMeanStd] = {}
    for name, value in vars(wrapper).items():
        found[(name,)] = value
        if isinstance(value, dict):
            found |= {(name, str(key)): part for key, part in value.items()}
    return {
        path: value
        for path, value in found.items()
        if set(MOMENTS) <= set(getattr(value, "__dict__", ())) and hasattr(value, "update")
    }


def moments_by_name(task: object) -> list[str]:
    """Name the attributes with which a task of the user's seems to normalise its observations."""
    if is_installed(package_of(type(task).__module__)):
        return []
    attributes = getattr(task, "__dict__", {})
    names = [path[0] for path in moments_of(task)] if attributes else []
    for name, value in attributes.items():
        if _NORMALISER.search(name) and hasattr(type(value), "named_buffers"):
            names.append(name)
    if any(map(MEAN.search, attributes)) and any(map(SPREAD.search, attributes)):
        names += [name for name in attributes if MEAN.search(name) or SPREAD.search(name)]
        names += [name for name in attributes if name == "n" or name.endswith("count")]
    return names


def moments_in(running: object) -> State:
    """Copy the mean, the variance and the count of a `RunningMeanStd`."""
    return {name: copy.deepcopy(vars(running)[name]) for name in MOMENTS}


def read_moments(env: object, names: Sequence[str]) -> dict[tuple[str, str], State]:
    """Return the running moments of the named wrappers, by wrapper and path."""
    found = {}
    for name, wrapper in named_wrappers(env).items():
        for path, running in moments_of(wrapper).items() if name in names else ():
            if isinstance(running.mean, np.ndarray):
                found[name, "/".join(path)] = moments_in(running)
    return found


def pooled(each: Sequence[State]) -> State:
    """Return the moments of all the envs' observations together, with the count of one env."""
    counts = [float(moments["count"]) for moments in each]
    if len(each) == 1 or not sum(counts):
        return each[0]
    means = np.array([moments["mean"] for moments in each], float)
    variances = np.array([moments["var"] for moments in each], float)
    mean = np.average(means, 0, counts)
    var = np.average(variances + (means - mean) ** 2, 0, counts)
    dtype = each[0]["mean"].dtype
    count = sum(counts) / len(counts)
    return {"mean": np.asarray(mean, dtype), "var": np.asarray(var, dtype), "count": count}


def of_normalize_observation(moments: Mapping[str, Sequence[State]]) -> Statistics:
    """Return the statistics of Gymnasium's wrappers, by name, from each env's moments."""
    fresh = {"obs_rms": copy_value(RunningMeanStd())}  # type: ignore[no-untyped-call]
    return {
        name: {
            "attributes": fresh,
            "moments": {"obs_rms": pooled(each)},
            "frozen": ["obs_rms"],
            "tried": True,
        }
        for name, each in moments.items()
    }
