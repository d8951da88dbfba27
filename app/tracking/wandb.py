"""Weights & Biases. It goes offline rather than prompt for a key or wait for a network."""

import contextlib
import glob
import io
import json
import logging
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ..config.schema import Config, TrackerConfig
from ..config.variables import variables_in, with_references, with_variables
from ..devices.gpu import Gpu
from ..errors import RequestError, Stopped
from ..stored.code_version import digest_of
from ..stored.folder import RunFolder
from ..stored.journal import JOURNAL
from .tracker import Clip, Ending, Histogram, Hyperparameters, Media, Picture, Row, Tracker

log = logging.getLogger(__name__)

# Each gives way to W&B's variable of its name, such as WANDB_INIT_TIMEOUT.
_DEFAULTS: dict[str, Any] = {
    "init_timeout": 20.0,
    "finish_timeout": 60.0,  # W&B's own is for ever, and the run holds its GPU meanwhile
    "console": "off",  # it would capture the progress bar; the run has its own log
    "quiet": True,
}
_NOT_ONLINE = ("offline", "dryrun", "disabled")
_IDENTITY_FILE = "wandb.json"
_SENT_FILE = ".wandb-sent"
_VARIABLES = {"project": "WANDB_PROJECT", "entity": "WANDB_ENTITY", "group": "WANDB_RUN_GROUP"}


class WeightsAndBiases(Tracker):
    """Logs to a W&B run, which a resume continues."""

    format = "wandb"
    shows_media = True

    def __init__(
        self,
        asked: Config,
        described: dict[str, Any],
        gpus: Sequence[Gpu],
        run: RunFolder,
        resumed_at: int = 0,
    ) -> None:
        import wandb  # takes most of a second

        config, own = asked.tracker, wandb.setup().settings
        identity = Identity.of(config, own, run)
        if asked.name:  # the jobs of a sweep share theirs
            in_sweep = any((parent / JOURNAL).exists() for parent in run.path.parents)
            identity = replace(
                identity, name=f"{asked.name}/{run.path.name}" if in_sweep else asked.name
            )
        tags = tuple(dict.fromkeys([*(config.tags or own.run_tags or ()), *asked.tags]))
        mode = config.mode or own.mode
        # Under its agent, W&B takes these three from the agent, and warns if it is given them.
        named: dict[str, Any] = {
            key: getattr(identity, key) for key in ("id", "project", "entity") if not own.sweep_id
        }

        def start(mode: Any) -> Any:
            settings = wandb.Settings(
                # An empty list would mean every GPU of the node.
                x_stats_gpu_device_ids=sorted({gpu.index for gpu in gpus}) or [-1],
                finish_timeout_raises=True,
                **{k: v for k, v in _DEFAULTS.items() if f"WANDB_{k.upper()}" not in os.environ},
            )
            return wandb.init(
                **named,
                group=identity.group,
                name=identity.name,
                tags=tags or None,
                resume="allow",  # offline too, or `wandb sync` would not join the pieces
                config=described,
                allow_val_change=True,
                dir=identity.dir or run.path,
                mode=mode,
                settings=settings,
            )

        reason = None
        if mode not in _NOT_ONLINE and not has_key():
            reason = "has no API key (run `wandb login`)"
        else:
            try:
                self._run = start(mode)
            except wandb.Error as error:
                if mode in _NOT_ONLINE:
                    raise
                reason = f"cannot be reached ({str(error).splitlines()[0]})"
                _end_service(0)
        if reason:
            self._run = start("offline")
        self._wandb, self._folder, self._save_model = wandb, run, config.save_model
        self._sent = _Sent(run, identity, resumed_at)
        self._hyperparameters: dict[str, Any] = {}
        if reason:
            log.warning("W&B %s, so this run is logged offline. %s", reason, self._how_to_sync())
        if mode != "disabled":
            # The server has named the entity by now, if no one else did.
            named_by_server = replace(identity, entity=self._run.entity or identity.entity)
            named_by_server.save(run, variables_in(described.get("tracker")))
        # As a metric rather than as W&B's step, which drops rows that do not advance it.
        self._run.define_metric("*", step_metric="timesteps")

    def log(self, row: Row) -> None:
        self._log(dict(row))

    def _log(self, row: dict[str, Any]) -> None:
        if new := self._sent.unsent(row):
            self._run.log(new)
            self._sent.note(new)

    def show(self, timesteps: int, name: str, media: Media) -> None:
        shown: Any = media
        match media:
            case Hyperparameters(values):
                self._hyperparameters |= values
                self._run.config.update({"hparams": self._hyperparameters}, allow_val_change=True)
                return
            case Histogram(values):
                shown = self._wandb.Histogram(values)  # type: ignore[arg-type]
            case Picture(pixels):
                import PIL.Image

                shown = self._wandb.Image(PIL.Image.fromarray(pixels))
            case Clip(gif):
                shown = self._wandb.Video(io.BytesIO(gif), format="gif")
        self._log({"timesteps": timesteps, name: shown})

    def video(self, timesteps: int, path: Path) -> None:
        clip = self._wandb.Video(str(path), format="mp4")
        self._log({"timesteps": timesteps, "eval/video": clip})

    def close(self, ending: Ending) -> None:
        sync_dir = shlex.quote(self._run.settings.sync_dir)
        code = 0 if ending == "finished" else 1
        try:
            if self._save_model and ending == "finished":
                self._log_model()
            if ending == "stopped":
                self._run.mark_preempting()  # with an exit code of 0 it would show as Finished
            self._run.finish(exit_code=code)
        except TimeoutError:
            log.warning(
                "W&B did not take the end of this run in time (WANDB_FINISH_TIMEOUT). "
                "Upload it later: wandb sync --include-online %s",
                sync_dir,
            )
        finally:
            _end_service(code)
        if hint := self._how_to_sync():
            log.info("%s", hint)

    def _log_model(self) -> None:
        artifact = self._wandb.Artifact(f"model-{self._run.id}", type="model")
        folder = self._folder.path
        for name in ("model.zip", "vecnormalize.pkl"):
            for path in filter(Path.exists, (folder / name, folder / "best" / name)):
                artifact.add_file(str(path), str(path.relative_to(folder)))
        try:
            self._run.log_artifact(artifact)
        except self._wandb.Error as error:  # it asks the server first
            log.warning("W&B did not take the model (%s). It is in the run's folder.", error)

    def _how_to_sync(self) -> str:
        """Say how to upload what was logged offline, if anything: each process leaves a piece."""
        settings = self._run.settings
        folder, id_ = Path(settings.wandb_dir), settings.run_id
        pieces = folder.glob(f"offline-run-*/run-{glob.escape(id_)}.wandb")
        if not self._run.offline and all(p.with_suffix(".wandb.synced").exists() for p in pieces):
            return ""
        pattern = f"{shlex.quote(str(folder))}/offline-run-*-{shlex.quote(id_)}*"
        return f"To upload all that was logged offline: wandb sync {pattern}"


class _Sent:
    """The last timestep at which W&B got each metric. A resume trains some steps a second time."""

    def __init__(self, run: RunFolder, identity: "Identity", resumed_at: int) -> None:
        self._run, self._resumed_at = run, resumed_at
        self._id = digest_of(f"{identity.project}/{identity.id}".encode())
        self._earlier: dict[str, int] = {}
        with contextlib.suppress(OSError, ValueError, KeyError):
            self._earlier = json.loads((run.path / _SENT_FILE).read_bytes())[self._id]
        self._latest = dict(self._earlier)

    def unsent(self, row: dict[str, Any]) -> dict[str, Any]:
        """Return what no earlier process has sent of a row. It is empty if that is nothing."""
        step = row["timesteps"]
        repeated = {
            name for name, last in self._earlier.items() if self._resumed_at <= step <= last
        }
        new = {name: value for name, value in row.items() if name not in repeated}
        return {} if len(new) == 1 < len(row) else new

    def note(self, row: dict[str, Any]) -> None:
        """Note that a row has been sent. It is not synced, as W&B's own file is not."""
        step = int(row["timesteps"])
        for name in row.keys() - {"timesteps"}:
            self._latest[name] = max(step, self._latest.get(name, step))
        folder = self._run.path
        (folder / f"{_SENT_FILE}.partial").write_text(json.dumps({self._id: self._latest}))
        (folder / f"{_SENT_FILE}.partial").replace(folder / _SENT_FILE)


def _end_service(code: int) -> None:
    import wandb

    try:
        wandb.teardown(code)
    except SystemExit as error:  # which is how it says that its service process had died
        if isinstance(error, Stopped):
            raise
        log.warning("W&B's service ended with status %s, so its data may be cut short.", error.code)


def has_key() -> bool:
    """Return whether W&B has credentials, without asking a server."""
    import wandb
    from wandb.sdk.lib.wbauth import read_netrc_auth

    settings = wandb.setup().settings
    if settings.api_key or settings.identity_token_file:
        return True
    try:
        return bool(read_netrc_auth(host=settings.base_url))
    except wandb.errors.AuthenticationError:  # what is stored is not a key
        return False


@dataclass(frozen=True)
class Identity:
    """What identifies a W&B run.

    It is kept in the run's folder, so that a resume from another shell continues the same W&B run.
    """

    id: str
    project: str
    entity: str | None
    group: str | None
    name: str
    dir: str | None  # None for the run's folder, which may move

    @classmethod
    def of(cls, config: TrackerConfig, settings: Any, run: RunFolder) -> "Identity":
        """Return the stored identity or a new one, with the config's names on top.

        `settings` are W&B's own, from its variables and its settings file.
        """
        group = config.group or settings.run_group
        identity = _stored_identity(run) or cls(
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

    def save(self, run: RunFolder, variables: Mapping[str, str]) -> None:
        """Store the identity in the run's folder, with references for these variables' text."""
        names = {key: getattr(self, key) for key in (*_VARIABLES, "name")}
        stored = asdict(self) | with_references(names, variables)
        run.write_json(_IDENTITY_FILE, {"run": run.record.id, "wandb": stored})


def _stored_identity(run: RunFolder) -> Identity | None:
    with contextlib.suppress(FileNotFoundError):
        stored = json.loads((run.path / _IDENTITY_FILE).read_bytes())
        if stored["run"] == run.record.id:  # not that of an attempt that never trained
            return Identity(**with_variables(stored["wandb"]))
    return None


def check_settings(config: TrackerConfig, tags: tuple[str, ...] = ()) -> None:
    """Refuse now what W&B would refuse once the run has started."""
    import wandb  # takes most of a second

    with _explaining_refusal("tracker.project", "Choose another name."):
        wandb.Settings(project=config.project)
    with _explaining_refusal("tracker.tags", "Give each tag 1 to 64 characters."):
        wandb.Settings(run_tags=config.tags)
    with _explaining_refusal("tags", "Give each tag 1 to 64 characters."):
        wandb.Settings(run_tags=tags)
    for name, value in os.environ.items():
        if name.startswith("WANDB_"):
            with _explaining_refusal(name, "Change the variable, or unset it."):
                wandb.Settings().update_from_env_vars({name: value})


@contextlib.contextmanager
def _explaining_refusal(subject: str, remedy: str) -> Iterator[None]:
    import wandb
    from pydantic import ValidationError

    try:
        yield
    except (wandb.Error, ValidationError) as error:
        # pydantic's whole message would show the value, which may be a secret.
        cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error)
        raise RequestError(f"W&B refuses {subject}: {cause.rstrip('.')}. {remedy}") from None


def for_sweep(tracker: dict[str, Any], sweep: str) -> dict[str, Any]:
    """Fill in a job's `tracker` keys from W&B's variables, grouping it under the sweep.

    The job may start on another node, or from a later shell, where the variables are not set.
    """
    filled = {key: tracker.get(key) or os.environ.get(name) for key, name in _VARIABLES.items()}
    tags = tracker.get("tags") or list(filter(None, os.environ.get("WANDB_TAGS", "").split(",")))
    return tracker | filled | {"group": filled["group"] or sweep, "tags": tags}


def check_own_ids(config: TrackerConfig) -> None:
    """Refuse a sweep whose jobs would all log to one W&B run."""
    if "wandb" in config.name and os.environ.get("WANDB_RUN_ID"):
        raise RequestError(
            "WANDB_RUN_ID is set, so every job of the sweep would log to one W&B run. "
            "Unset it; under `wandb agent`, start a single run, without -m."
        )


def open_silent_run() -> None:
    """Give the user's code on any rank but 0 a run, which drops all that it is given."""
    import wandb

    wandb.init(mode="disabled")


@contextlib.contextmanager
def needing_wandb(config: TrackerConfig) -> Iterator[None]:
    """Explain the error of a callback that uses W&B in a run without `tracker=wandb`."""
    try:
        yield
    except Exception as error:
        if "wandb" in config.name or "call wandb.init()" not in str(error):
            raise
        raise RequestError(f"A callback needs a W&B run ({error}). Add tracker=wandb.") from None
