"""Find the runs under a folder, choose among them, and say what tells each from the others."""

import contextlib
import fnmatch
import functools
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ..config.fields import leaves
from ..config.presets import default_values
from ..config.schema import GROUPS, laid_over
from ..config.spelling import Settings, defining, flat, spelt
from ..errors import BerthError, RequestError, suggest
from ..stored.checkpoints import Checkpoints
from ..stored.folder import last_score
from ..stored.metrics import finite
from ..stored.run_status import STATUSES, find_runs_and_sweeps, started
from .usual import preset_values

_OWN_COLUMNS = ("env.id", "algo.name")
_HIGHEST_FIRST = ("started", "timesteps", "eval_return", "eval_score")
_COLUMNS = (*_HIGHEST_FIRST, "path", "name", "status", "env", "algo")
_SHORT_NAMES = {"return": "eval_return", "score": "eval_score", "steps": "timesteps"}

_Spellings = dict[tuple[str, str], tuple[dict[str, Any], Settings]]


@dataclass(frozen=True)
class ListedRun:
    """One line of `berth ls`."""

    columns: dict[str, Any]
    values: dict[str, Any]  # its config, by dotted key
    settings: Settings  # those of its values that define the experiment, and its seed
    chosen: list[str]  # the keys of those that were typed, or are not the preset's

    def overrides(self, keys: Iterable[str] | None = None) -> list[str]:
        """Write what its user has chosen, or these keys, as `key=value`."""
        return [f"{key}={self.settings[key]}" for key in (self.chosen if keys is None else keys)]


def list_runs(
    top: Path,
    filters: Sequence[str] = (),
    *,
    tags: Collection[str] = (),
    statuses: Collection[str] = (),
    sort: str = "started",
) -> list[ListedRun]:
    """List the runs that match every `key=value`, have every tag, and have one of the statuses."""
    if not top.is_dir():
        raise RequestError(f"There is no folder {top}. Check the path.")
    if unknown := sorted(set(statuses) - set(STATUSES)):
        raise RequestError(f"There is no status {unknown[0]}. Choose from {', '.join(STATUSES)}.")
    singles, sweeps = find_runs_and_sweeps(top, details=True)
    entries = *singles, *(job for sweep in sweeps for job in sweep["jobs"])
    spellings: _Spellings = {}
    runs = [_listed(entry, spellings) for entry in entries]
    known = set(dict(leaves(default_values()))).union(*(run.values for run in runs))
    order = _column_or_key(sort, known)
    for wanted in filters:
        key, equals, text = wanted.lstrip("+").partition("=")
        if not equals:
            raise RequestError(f"{wanted} is neither a folder nor a filter, such as algo=sac.")
        key = _column_or_key(key, known)
        runs = [run for run in runs if _matches(key, _value(run, key), text)]
    runs = [run for run in runs if set(tags) <= set(run.columns["tags"])]
    runs = [run for run in runs if not statuses or run.columns["status"] in statuses]
    return _sorted(_sorted(runs, "started"), order)


def telling_apart(runs: Sequence[ListedRun]) -> list[list[str]]:
    """List for each run the values that it was given, and that not all the others share."""
    if len(runs) == 1:
        return [runs[0].overrides()]
    keys = {key for run in runs for key in run.chosen}
    varying = {key for key in keys if len({run.settings.get(key) for run in runs}) > 1}
    return [run.overrides(key for key in run.chosen if key in varying) for run in runs]


def _listed(entry: Mapping[str, Any], spellings: _Spellings) -> ListedRun:
    folder, record = Path(entry["folder"]), entry["record"]
    config = entry.get("config") or {}
    with contextlib.suppress(BerthError):
        config = Checkpoints(folder).read_config() or config
    values, settings = _spelt(config, spellings)
    tags = values.get("tags", [])
    columns = {
        "path": str(folder),
        "name": None if values.get("name") is None else str(values["name"]),
        "tags": list(map(str, tags if isinstance(tags, list) else [tags])),
        "status": entry["status"],
        "env": values.get("env.id"),
        "algo": values.get("algo.name") and str(values["algo.name"]).lower(),
        "started": started(entry),
        "parent": record.get("parent") and {k: record["parent"][k] for k in ("path", "timesteps")},
        **{
            key: entry[key] for key in ("timesteps", "total_timesteps", "capped_episodes", "metric")
        },
        "eval_return": finite(entry["eval_return"]),
        "eval_score": finite(last_score(entry)),
        "lower_is_better": str(values.get("eval.lower_is_better")).lower() == "true",
    }
    return ListedRun(columns, values, settings, _chosen(entry, values, settings))


def _chosen(entry: Mapping[str, Any], values: Mapping[str, Any], settings: Settings) -> list[str]:
    record, preset = entry["record"], str(values.get("preset.name"))
    ran_in = "" if preset in ("tuned", "none") else str(record.get("working_dir", ""))
    algo, env = str(values.get("algo.name")), str(values.get("env.id"))
    usual = preset_values(preset, algo, env, ran_in) or preset_values("none", algo, env, "") or {}
    usual = usual | {"seed": "0", "preset.name": "tuned"}
    overrides = entry.get("overrides") or record.get("command", ())
    typed = {str(override).lstrip("+").partition("=")[0] for override in overrides}
    # An interpolation has another value for each env.
    own = {key for key, _ in settings.items() - usual.items() if "${" not in usual.get(key, "")}
    return sorted((own | (typed & settings.keys())) - set(_OWN_COLUMNS))


def _spelt(config: Mapping[str, Any], known: _Spellings) -> tuple[dict[str, Any], Settings]:
    """Runs have most of their groups in common, and each is spelt once."""
    values: dict[str, Any] = {}
    settings: Settings = {}
    defaults = default_values()  # a run of an earlier release trained as those of later keys would
    for group, node in (defaults | dict(config) if config else {}).items():
        if (key := (group, repr(node))) not in known:
            own = dict(flat(laid_over({group: defaults.get(group)}, {group: node})))
            extra = {k: spelt(k, v) for k, v in own.items() if k in ("seed", "preset.name")}
            known[key] = own, defining(own) | extra
        values |= known[key][0]
        settings |= known[key][1]
    return values, settings


def _column_or_key(typed: str, known: Collection[str]) -> str:
    key = _SHORT_NAMES.get(typed, typed)
    if key in _COLUMNS:
        return key
    key = f"{key}.{GROUPS[key]}" if key in GROUPS else key
    if key not in known:
        endings = [each for each in sorted(known) if each.endswith(f".{key}")]
        hint = f" Did you mean {endings[0]}?" if endings else suggest(key, [*known, *_COLUMNS])
        raise RequestError(
            f"No run has the key {key}.{hint} Use a key of the config, or {', '.join(_COLUMNS)}."
        )
    return key


def _value(run: ListedRun, key: str) -> Any:
    return run.columns[key] if key in _COLUMNS else run.values.get(key)


def _matches(key: str, value: object, typed: str) -> bool:
    """`typed` may list several values, and have `*` in a text."""
    if key == "tags" and isinstance(value, list) and typed in value:
        return True
    options = [typed] if typed.startswith(("[", "{")) else [typed, *typed.split(",")]
    if isinstance(listed := _parsed(typed), list):
        options += map(json.dumps, listed)
    return any(_is(value, option.strip()) for option in options)


def _is(value: object, typed: str) -> bool:
    if isinstance(value, str):
        text = typed.strip("'\"").lower()
        if value.lower() == text or ("*" in text and fnmatch.fnmatchcase(value.lower(), text)):
            return True
    return _plain(value) == _plain(_parsed(typed))


@functools.cache
def _parsed(typed: str) -> object:
    try:
        return yaml.safe_load(typed)
    except yaml.YAMLError:
        return typed


def _plain(value: object) -> object:
    """Make 1e5, "1e5" and 100000 equal, and true unequal to 1."""
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, dict):
        return {key: _plain(part) for key, part in value.items()}
    return spelt("", value)


def _sorted(runs: Sequence[ListedRun], key: str) -> list[ListedRun]:
    """Put the newest, the longest or the best first, and runs without a value last."""

    def order(run: ListedRun) -> tuple[bool, Any]:
        value = _value(run, key)
        if key == "eval_score" and run.columns["lower_is_better"]:
            return False, -value
        with contextlib.suppress(TypeError, ValueError):
            return False, float(value)
        return True, str(value)

    valued = [run for run in runs if _value(run, key) is not None]
    valued.sort(key=order, reverse=key in _HIGHEST_FIRST)
    return [*valued, *(run for run in runs if _value(run, key) is None)]
