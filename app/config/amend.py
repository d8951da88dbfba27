"""Overrides for a stored config: where and how long it runs may change, but not the experiment."""

import copy
from collections.abc import Iterable
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from app.config.fields import field_for
from app.config.overrides import GROUPS, normalise
from app.config.rules import checked_config
from app.errors import RequestError

_FREE = (
    "total_timesteps",
    "device",
    "vecenv.name",
    "vecenv.workers",
    "vecenv.step_timeout",
    "vecenv.restarts",
    "engine.backend",
    "engine.cuda_graphs",
    "eval.every",
    "eval.background",
    "eval.video",
    "checkpoint",
    "tracker",
    "resume",
)


def is_under(key: str, groups: Iterable[str]) -> bool:
    return f"{key}.".startswith(tuple(f"{group}." for group in groups))


def parse_overrides(overrides: list[str]) -> dict[str, Any]:
    return dict(map(_parse, overrides))


def overridden(stored: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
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


def amended(stored: dict[str, Any], overrides: list[str]) -> dict[str, Any]:
    changes = parse_overrides(overrides)
    moved: dict[str, Any] = {}
    if "device.spec" in changes:  # the roles move with it, except one that was kept off GPUs
        for role in ("learner", "envs", "eval"):
            if stored["device"][role] not in (None, "auto", "cpu"):
                moved[f"device.{role}"] = None
    values = overridden(stored, moved | changes)
    check_same_experiment(stored, values, changes)
    return values


def check_same_experiment(
    stored: dict[str, Any], values: dict[str, Any], keys: Iterable[str]
) -> None:
    """`keys` are those in which the two may differ."""
    for key in keys:
        if not is_under(key, _FREE) and not _changes_nothing(stored, values, key):
            raise RequestError(
                f"{key} would change the experiment, so start a new run for it. "
                f"A resume may change: {', '.join(_FREE).replace('vecenv.name', 'vecenv')}."
            )
    before, after = checked_config(stored), checked_config(values)
    if after.vecenv.name != before.vecenv.name and (before.vecenv.batched or after.vecenv.batched):
        raise RequestError(
            f"vecenv={after.vecenv.name} would train on other envs than "
            f"vecenv={before.vecenv.name} did, so start a new run for it."
        )


def _parse(override: str) -> tuple[str, Any]:
    try:
        parsed = OverridesParser.create().parse_override(normalise(override))
    except HydraException as error:
        raise RequestError(f"Cannot read {override}: {str(error).splitlines()[0]}") from None
    if parsed.is_sweep_override() or parsed.is_delete():
        raise RequestError(f"Give one value for a key here, not {override}.")
    key, value = parsed.key_or_group, parsed.value()
    if key.startswith(("hydra.", "hydra/")):
        raise RequestError(f"Leave {key} out: Hydra's keys do not apply to a stored run.")
    if key in GROUPS and not isinstance(value, dict):
        key = f"{key}.{GROUPS[key]}"
    return key, value


def _changes_nothing(stored: dict[str, Any], values: dict[str, Any], key: str) -> bool:
    """So that the overrides which started a run can be given again."""
    try:
        configs: list[Any] = [checked_config(stored), checked_config(values)]
    except RequestError:
        return False
    for name in key.split(".")[:2]:
        configs = [getattr(config, field_for(name), None) for config in configs]
    return bool(configs[0] == configs[1])
