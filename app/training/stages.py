"""Choose the checkpoint that training goes on from, and fit it to values that have changed since.

That is what a fork does once, and a `schedule` at each of its entries.
"""

import itertools
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..config.changes import defining_differences, values_at
from ..config.fields import is_under
from ..config.resume_overrides import overridden
from ..config.rules import checked_config
from ..config.schema import Config
from ..models.model_file import class_name
from ..state.renewal import Renewal
from ..stored.checkpoints import Checkpoints, State, read_checkpoint
from ..stored.origin import PARENT_CHECKPOINT, read_origin
from .rank_states import by_rank

_OF_THE_ENVS = ("env.id", "env.kwargs", "env.wrappers", "env.atari")
SCORES = ("eval_return", "best_return", "eval_score", "best_score")


@dataclass(frozen=True)
class Start:
    """Where a stretch of training starts, and with which values."""

    config: Config
    checkpoint: State | None = None
    # The old and the new value of each key that has changed since the checkpoint was saved.
    changes: Mapping[str, tuple[Any, Any]] = field(default_factory=dict)
    is_fork: bool = False  # whether the checkpoint is another run's

    @property
    def timesteps(self) -> int:
        """The timestep that it starts at."""
        return timesteps_of(self.checkpoint) if self.checkpoint else 0

    @property
    def next_change(self) -> int | None:
        """The timestep at which its schedule has other values, if there is one."""
        return next((stage.timesteps for stage in self.config.schedule), None)

    @property
    def reason_for_new_episodes(self) -> str | None:
        """Why the envs are not to go on with the checkpoint's episodes, if they are not."""
        keys = [key for key in self.changes if is_under(key, ["seed", *_OF_THE_ENVS])]
        return f"{keys[0]} has changed" if keys else None


def timesteps_of(checkpoint: State) -> int:
    """Return the timestep at which a checkpoint was saved."""
    return int(checkpoint["model"]["counters"]["num_timesteps"])


def find_starts(config: Config, folder: Path) -> list[Start]:
    """Return where each rank of a run goes on: its last checkpoint, its parent's, or none."""
    saved, origin = Checkpoints(folder).latest(), read_origin(folder)
    fork = origin.forks[-1] if origin.forks else None
    if fork and (saved is None or timesteps_of(saved) <= fork.timesteps):
        saved = read_checkpoint(folder / PARENT_CHECKPOINT)
        saved |= dict.fromkeys([*SCORES, "logged_score"]) | {"metrics_size": origin.metrics_size}
        changes = {key: (fork.was.get(key), new) for key, new in fork.changes.items()}
        now, parent = _at(config, fork.timesteps), saved.get("folder", fork.path)
        starts = (Start(now, own, changes, is_fork=True) for own in by_rank(saved, config))
        return [_fitted(_with_own_paths(start, parent, folder)) for start in starts]
    if saved is None:
        return [Start(config)] * config.device.ranks
    now = _at(config, timesteps_of(saved))
    changes = {}
    if config.schedule:
        changes = defining_differences(values_at(config.written, saved["started_at"]), now.written)
    return [_fitted(Start(now, own, changes)) for own in by_rank(saved, config)]


def _at(config: Config, timesteps: int) -> Config:
    if not config.schedule:
        return config
    scheduled = checked_config(values_at(config.written, timesteps), config.folder)
    return replace(scheduled, init_from=config.init_from, checkpoint=config.checkpoint)


def _fitted(start: Start) -> Start:
    """Mark what of the checkpoint would undo the new values."""
    if not start.changes or start.checkpoint is None:
        return start
    saved, changes = dict(start.checkpoint), start.changes
    saved["model"] = saved["model"] | {"changed": dict(changes)}
    saved["cut_short"] = saved["cut_short"] or start.reason_for_new_episodes
    renewal = Renewal(all_but=_same_wrappers(changes, start.config))
    if any(is_under(key, _OF_THE_ENVS) for key in changes):
        saved["envs"] = _renewed(saved["envs"], renewal)
    if any(is_under(key, [*_OF_THE_ENVS, "eval.env", "eval.kwargs"]) for key in changes):
        saved["evaluation_envs"] = _renewed(saved.get("evaluation_envs") or {}, renewal)
    if "seed" in changes:
        saved["envs"] = {index: env | {"generators": None} for index, env in saved["envs"].items()}
    normalize = start.config.env.normalize
    if "algo.gamma" in changes and not (normalize and normalize.gamma):
        saved = _following_gamma(saved)
    return replace(start, checkpoint=saved)


def _same_wrappers(changes: Mapping[str, tuple[Any, Any]], config: Config) -> list[str]:
    """Name the classes of the env's wrappers whose arguments have not changed."""
    old, new = changes.get("env.wrappers", ((), ()))
    edited = {place for place, pair in enumerate(zip(old, new, strict=True)) if pair[0] != pair[1]}
    names = [class_name(name) for name, _ in config.env.wrappers]
    return sorted(set(names) - {names[place] for place in edited})


def _renewed(envs: Mapping[int, State], renewal: Renewal) -> dict[int, State]:
    return {
        index: env | {"state": env["state"] and env["state"] | {"renewal": renewal}}
        for index, env in envs.items()
    }


def _following_gamma(saved: State) -> State:
    """A run with `init_from` takes its normaliser's settings from the checkpoint."""
    if not saved.get("interface", {}).get("normalizer"):
        return saved
    interface = overridden(saved["interface"], {"normalizer.settings.gamma": None})
    return saved | {"interface": interface}


def _with_own_paths(start: Start, parent: str, own: Path) -> Start:
    """Point the paths that the user's objects have worked out at the fork's folder.

    They would otherwise write into the parent's.
    """
    parts = Path(parent).parts

    def moved(value: Any) -> Any:
        if isinstance(value, str) and f"{value}{os.sep}".startswith(f"{parent}{os.sep}"):
            return f"{own}{value.removeprefix(parent)}"
        if isinstance(value, tuple) and _begins_with(value, parts):  # as a `Path` is saved
            return (*own.parts, *value[len(parts) :])
        if isinstance(value, dict):
            return {key: moved(part) for key, part in value.items()}
        return type(value)(map(moved, value)) if isinstance(value, list | tuple) else value

    assert start.checkpoint is not None
    saved = dict(start.checkpoint)
    saved["model"] = saved["model"] | {"users": moved(saved["model"]["users"])}
    saved |= {key: moved(saved[key]) for key in ("envs", "evaluation_envs") if key in saved}
    return replace(start, checkpoint=saved)


def _begins_with(value: tuple[object, ...], parts: Collection[str]) -> bool:
    pairs = itertools.zip_longest(value[: len(parts)], parts)
    return all(isinstance(one, str) and one == other for one, other in pairs)
