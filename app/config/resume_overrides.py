"""Apply overrides to a stored config. Where and how long it runs may change; the rest may not."""

import copy
from collections.abc import Iterable

from ..errors import RequestError
from .fields import Mark, field_for, is_under, names_a_gpu
from .rules import checked_config
from .schema import Config, Values


def overridden(stored: Values, changes: Values) -> Values:
    """Return a copy of the nested values in which each dotted key of `changes` is set."""
    values = copy.deepcopy(stored)
    for key, value in changes.items():
        *parents, last = key.split(".")
        node = values
        for parent in parents:
            if not isinstance(node.get(parent), dict):
                node[parent] = {}
            node = node[parent]
        node[last] = copy.deepcopy(value)
    return values


def with_resume_overrides(stored: Values, changes: Values) -> Values:
    """Apply a resume's dotted `changes`, unless they would make it another experiment."""
    values = with_overrides(stored, changes)
    check_same_experiment(stored, values, changes)
    return values


def with_overrides(stored: Values, changes: Values) -> Values:
    """Apply what the user has typed for a stored run."""
    moved: Values = {}
    if "device.spec" in changes:  # the roles move with it, except one that was kept off GPUs
        for role in ("learner", "envs", "eval"):
            if stored["device"][role] not in (None, "auto", "cpu"):
                moved[f"device.{role}"] = None
    spec = str(changes.get("device.spec", "auto")).lower()
    if names_a_gpu(spec) and "count" in stored["device"]:  # the GPUs say how many ranks there are
        moved["device.count"] = "auto"
    if "device.count" in changes and "device.spec" not in changes:
        earlier = checked_config(stored).device
        if names_a_gpu(earlier.spec) and str(earlier.ranks) != str(changes["device.count"]):
            moved["device.spec"] = "cuda"
    return overridden(stored, moved | changes)


def check_same_experiment(stored: Values, values: Values, keys: Iterable[str]) -> None:
    """Refuse `values` if they change one of `keys` in a way that a resume may not."""
    free = Config.keys_with(Mark.RESUMABLE)
    for key in keys:
        if not is_under(key, free) and not _changes_nothing(stored, values, key):
            raise RequestError(
                f"{key} would change the experiment, so start a new run for it, or `berth fork`. "
                f"A resume may change: {', '.join(free).replace('vecenv.name', 'vecenv')}."
            )
    check_same_envs(checked_config(stored), checked_config(values))


def check_same_envs(before: Config, after: Config) -> None:
    """Refuse a `vecenv` that has other envs than those of a checkpoint."""
    if after.vecenv.name != before.vecenv.name and (before.vecenv.batched or after.vecenv.batched):
        raise RequestError(
            f"vecenv={after.vecenv.name} would train on other envs than "
            f"vecenv={before.vecenv.name} did, so start a new run for it."
        )


def _changes_nothing(stored: Values, values: Values, key: str) -> bool:
    """Say whether the key keeps its value, so that a run's own overrides can be given again."""
    try:
        configs: list[object] = [checked_config(stored), checked_config(values)]
    except RequestError:
        return False
    for name in key.split(".")[:2]:
        configs = [getattr(config, field_for(name), None) for config in configs]
    return configs[0] == configs[1]
