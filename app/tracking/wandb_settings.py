"""What a W&B run is called and where it goes: from `tracker.*`, and from W&B's own variables."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from app.config.schema import TrackerConfig
from app.errors import RequestError
from app.runs.folder import RunFolder

_REMEMBERED = "wandb.json"
_VARIABLES = {"project": "WANDB_PROJECT", "entity": "WANDB_ENTITY", "group": "WANDB_RUN_GROUP"}


@dataclass(frozen=True)
class Identity:
    """Kept in the run's folder, so that a resume from another shell continues the same W&B run."""

    id: str
    project: str
    entity: str | None
    group: str | None
    name: str
    dir: str | None  # None for the run's folder, which may move

    @classmethod
    def of(cls, config: TrackerConfig, settings: Any, run: RunFolder) -> "Identity":
        """`settings` are W&B's own, from its variables and its settings file."""
        group = config.group or settings.run_group
        identity = _remembered(run) or cls(
            id=settings.run_id or run.record.id,
            project=settings.project or "berth",
            entity=settings.entity,
            group=group,
            name=settings.run_name or "/".join(filter(None, [group, run.path.name])),
            dir=os.path.abspath(given) if (given := os.environ.get("WANDB_DIR")) else None,
        )
        if settings.sweep_id:  # W&B's agent has made the run already
            return identity
        asked = {key: getattr(config, key) for key in _VARIABLES}
        return replace(identity, **{key: value for key, value in asked.items() if value})

    def remember(self, run: RunFolder) -> None:
        run.write_json(_REMEMBERED, {"run": run.record.id, "wandb": asdict(self)})


def _remembered(run: RunFolder) -> Identity | None:
    with contextlib.suppress(FileNotFoundError):
        stored = json.loads((run.path / _REMEMBERED).read_bytes())
        if stored["run"] == run.record.id:  # not that of an attempt that never trained
            return Identity(**stored["wandb"])
    return None


def check_settings(config: TrackerConfig) -> None:
    """Refuse now what W&B would refuse once the run has started."""
    import wandb  # takes most of a second

    with _refusing("tracker.project", "Choose another name."):
        wandb.Settings(project=config.project)
    with _refusing("tracker.tags", "Give each tag 1 to 64 characters."):
        wandb.Settings(run_tags=config.tags)
    for name, value in os.environ.items():
        if name.startswith("WANDB_"):
            with _refusing(name, "Change the variable, or unset it."):
                wandb.Settings().update_from_env_vars({name: value})


@contextlib.contextmanager
def _refusing(subject: str, remedy: str) -> Iterator[None]:
    import wandb
    from pydantic import ValidationError

    try:
        yield
    except (wandb.Error, ValidationError) as error:
        # pydantic's whole message would show the value, which may be a secret.
        cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error)
        raise RequestError(f"W&B refuses {subject}: {cause.rstrip('.')}. {remedy}") from None


def for_sweep(tracker: dict[str, Any], sweep: str) -> dict[str, Any]:
    """A job's `tracker` keys. It may start on another node, or from a later shell."""
    filled = {key: tracker.get(key) or os.environ.get(name) for key, name in _VARIABLES.items()}
    tags = tracker.get("tags") or list(filter(None, os.environ.get("WANDB_TAGS", "").split(",")))
    return tracker | filled | {"group": filled["group"] or sweep, "tags": tags}


def check_own_ids(config: TrackerConfig) -> None:
    if config.name == "wandb" and os.environ.get("WANDB_RUN_ID"):
        raise RequestError(
            "WANDB_RUN_ID is set, so every job of the sweep would log to one W&B run. "
            "Unset it; under `wandb agent`, start a single run, without -m."
        )


@contextlib.contextmanager
def needing_wandb(config: TrackerConfig) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if config.name == "wandb" or "call wandb.init()" not in str(error):
            raise
        raise RequestError(f"A callback needs a W&B run ({error}). Add tracker=wandb.") from None
