"""One run on this node, outside any sweep."""

import contextlib
from pathlib import Path
from typing import Any

from hydra._internal.hydra import Hydra
from hydra.core.utils import JobStatus, run_job
from hydra.types import HydraContext
from omegaconf import DictConfig

from .. import terminal
from ..config.rules import checked_config
from ..devices.claim import claim
from ..devices.inventory import take_inventory
from ..devices.resolve import with_rendering
from ..runs.folder import check_unused
from ..runs.lock import locked
from ..training.run import run_training
from .compose import settle_env_set
from .job_settings import (
    enter_folder,
    keep_settings,
    make_callbacks,
    runnable_config,
    settings_of,
    with_env_set,
)
from .origins import naming_files


def run_composed(
    hydra: Hydra, composed: DictConfig, values: dict[str, Any], folder: Path, *, fresh: bool
) -> None:
    """A `fresh` run's folder is made and locked here; any other is locked by the caller."""
    enter_folder(composed, folder)
    callbacks, name = make_callbacks(composed), composed.hydra.job.config_name
    config = checked_config(values)
    with naming_files(composed):
        inventory = with_rendering(config, claim(config, with_env_set(take_inventory()), folder))

    def task(_: DictConfig) -> float | None:
        terminal.show_logs()
        with naming_files(composed):
            return run_training(runnable_config(values, folder), values, inventory, folder)

    callbacks.on_run_start(config=composed, config_name=name)
    context = HydraContext(hydra.config_loader, callbacks)
    with locked(folder) if fresh else contextlib.nullcontext():
        if fresh:
            check_unused(folder)  # again: another run may have used it while this one waited
        keep_settings(settings_of(composed), folder)
        settle_env_set(composed)
        result = run_job(task, composed, "hydra.runtime.output_dir", None, context)
    callbacks.on_run_end(config=composed, config_name=name, job_return=result)
    if result.status == JobStatus.FAILED:
        raise result._return_value
