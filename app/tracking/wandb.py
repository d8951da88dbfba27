"""Weights & Biases. It goes offline rather than prompt for a key or wait for a network."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from app.config.schema import TrackerConfig
from app.devices.gpu import Gpu
from app.runs.folder import RunFolder
from app.tracking.base import Row, Tracker

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 20.0


class WeightsAndBiases(Tracker):
    def __init__(
        self, config: TrackerConfig, described: dict[str, Any], gpus: Sequence[Gpu], run: RunFolder
    ) -> None:
        import wandb  # takes most of a second

        folder = run.path

        def start(mode: Any) -> Any:
            settings = wandb.Settings(
                # An empty list would mean every GPU of the node.
                x_stats_gpu_device_ids=sorted({gpu.index for gpu in gpus}) or [-1],
                init_timeout=float(os.environ.get("WANDB_INIT_TIMEOUT", _CONNECT_SECONDS)),
                console="off",  # it would capture the progress bar; the run has its own log
                quiet=True,
            )
            return wandb.init(
                project=config.project,
                entity=config.entity,
                group=config.group,
                tags=config.tags or None,
                id=run.record.id,
                resume="allow" if mode == "online" else None,
                name=f"{config.group}/{folder.name}" if config.group else folder.name,
                config=described,
                allow_val_change=True,
                dir=folder,
                mode=mode,
                settings=settings,
            )

        mode = config.mode or wandb.setup().settings.mode
        obstacle = None
        if mode == "online" and not has_key():
            obstacle = "has no API key (run `wandb login`)"
        else:
            try:
                self._run = start(mode)
            except wandb.Error as error:
                if mode != "online":
                    raise
                obstacle = f"cannot be reached ({str(error).splitlines()[0]})"
                wandb.teardown()
        if obstacle:
            log.warning(
                "W&B %s, so this run is logged offline. Upload it later: wandb sync %s",
                obstacle,
                folder / "wandb" / "latest-run",
            )
            self._run = start("offline")
        self._wandb, self._folder, self._save_model = wandb, folder, config.save_model
        # As a metric rather than as W&B's step, which drops rows that do not advance it.
        self._run.define_metric("*", step_metric="timesteps")

    def log(self, row: Row) -> None:
        self._run.log(dict(row))

    def video(self, timesteps: int, path: Path) -> None:
        clip = self._wandb.Video(str(path), format="mp4")
        self._run.log({"timesteps": timesteps, "eval/video": clip})

    def close(self, failed: bool) -> None:
        try:
            if self._save_model and not failed:
                artifact = self._wandb.Artifact(f"model-{self._run.id}", type="model")
                for name in ("model.zip", "vecnormalize.pkl"):
                    for path in filter(
                        Path.exists, (self._folder / name, self._folder / "best" / name)
                    ):
                        artifact.add_file(str(path), str(path.relative_to(self._folder)))
                self._run.log_artifact(artifact)
            self._run.finish(exit_code=int(failed))
        finally:
            self._wandb.teardown()  # ends its service process


def has_key() -> bool:
    import wandb
    from requests.utils import get_netrc_auth

    settings = wandb.setup().settings
    return bool(
        settings.api_key or settings.identity_token_file or get_netrc_auth(settings.base_url)
    )
