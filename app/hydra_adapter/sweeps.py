"""`-m`: training runs as the jobs of a sweep."""

import argparse
import functools
import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from hydra._internal.hydra import Hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode, TaskFunction
from omegaconf import DictConfig

from .. import terminal
from ..config.rules import checked_config
from ..devices.gpu import MASK
from ..devices.inventory import Grant, Inventory
from ..devices.planner import make_plan
from ..devices.resolve import with_rendering
from ..devices.roles import assign_roles
from ..errors import RequestError, check_extra
from ..process.parent import Variables
from ..runs.folder import check_unused, record_death
from ..runs.journal import JOURNAL, STUDY
from ..runs.lock import locked
from ..sweep.job import Needs, Task
from ..tracking.wandb import check_own_ids, for_sweep
from ..training.run import run_training
from .compose import as_written, resolved
from .job_settings import (
    Settings,
    explaining_callbacks,
    keep_settings,
    runnable_config,
    settings_of,
    with_env_set,
)
from .origins import naming_files
from .request import check_request, output_folder

log = logging.getLogger(__name__)


def start_sweep(hydra: Hydra, master: DictConfig, args: argparse.Namespace) -> None:
    sweep = Path(master.hydra.sweep.dir)
    if holds_sweep(sweep):
        raise RequestError(
            f"{sweep} holds a sweep already. Continue it with `berth resume`, "
            "or choose another hydra.sweep.dir."
        )
    if is_search(master):
        from .searches import start  # needs an extra

        start(hydra, master, args)
        return
    overrides = list(args.overrides)
    if master.hydra.sweeper.get("max_batch_size"):
        log.warning(
            "hydra.sweeper.max_batch_size is ignored: batches would leave GPUs idle, "
            "and hide jobs from `resume`."
        )
        overrides.append("hydra.sweeper.max_batch_size=null")
    try:
        with explaining_callbacks():
            hydra.multirun(args.config_name, Training(), overrides, with_log_configuration=False)
    except OSError as error:
        # Hydra makes the folder and this one file. Any other failure has another cause.
        if Path(str(error.filename)) not in (sweep / "multirun.yaml", sweep, *sweep.parents):
            raise
        raise RequestError(f"Cannot write the sweep: {error}. Check hydra.sweep.dir.") from None


def holds_sweep(folder: Path) -> bool:
    return (folder / JOURNAL).exists() or (folder / STUDY).exists()


def is_search(master: DictConfig) -> bool:
    if searching := master.hydra.runtime.choices.get("hydra/sweeper") == "optuna":
        check_extra("hydra/sweeper=optuna", "search", "optuna")
    return bool(searching)


def compose_master(hydra: Hydra, args: argparse.Namespace) -> DictConfig:
    master = hydra.compose_config(args.config_name, args.overrides, RunMode.MULTIRUN)
    if not master.hydra.launcher._target_.startswith("hydra_plugins.berth_launcher."):
        raise RequestError(
            f"hydra/launcher={master.hydra.runtime.choices['hydra/launcher']} does not give each "
            "job a fresh process, so jobs would share the first one's GPU. Use hydra/launcher=gpu."
        )
    if master.hydra.mode == RunMode.RUN:
        log.warning("hydra.mode=RUN is overruled by -m.")
    output_folder(master, "sweep")
    with naming_files(master):
        _check_params(master)
    return master


def _check_params(master: DictConfig) -> None:
    """Hydra resolves hydra.sweeper.params once, so every job would get a swept key's default."""
    params = as_written(master.hydra.sweeper).get("params")
    if not isinstance(params, dict):
        return
    typed = [override.partition("=") for override in as_written(master.hydra.overrides.task)]
    swept = [*params, *(key for key, _, value in typed if re.search("^[^[{'\"]*[,(]", value))]
    for name, value in params.items():
        for key in (str(key).lstrip("+") for key in swept):
            if f"${{{key}}}" in str(value) or f"${{{key}." in str(value):
                raise RequestError(
                    f"hydra.sweeper.params refers to {key}, which has no value until a job is "
                    f"composed. Set {str(name).lstrip('+')} outside params, as an ordinary key."
                )


class Training:
    """The sweep's task, which tells the launcher what each job needs."""

    def __init__(self, fresh: bool = True) -> None:
        """`fresh` is whether each job must have a folder that no run has used."""
        self._fresh = fresh
        self._folders: set[Path] = set()

    def __call__(self, config: DictConfig) -> None:
        raise TypeError("Each job runs the function that its `TrainingWork` prepares.")

    def work_for(self, composed: DictConfig, inventory: Inventory, folder: Path) -> "TrainingTask":
        config = check_request(composed)
        if self._fresh:
            check_unused(folder)
            if folder in self._folders:
                raise RequestError(f"{folder} is another job's too. Check hydra.sweep.subdir.")
            self._folders.add(folder)
        values = resolved(composed)
        if config.tracker.name == "wandb":
            sweep = Path(composed.hydra.sweep.dir).absolute().name
            values["tracker"] = for_sweep(values["tracker"], sweep)
        with naming_files(composed):
            return TrainingTask(values, inventory, folder, settings_of(composed))


class TrainingTask(Task):
    values: dict[str, Any]
    may_exit = False

    def __init__(
        self,
        values: dict[str, Any],
        inventory: Inventory,
        folder: Path,
        settings: Settings | None = None,
    ) -> None:
        """`settings` are Hydra's for the job, if they are still to be kept for a resume."""
        self.values, self._folder, self._settings = values, folder, settings
        self.config = config = checked_config(values)
        check_own_ids(config.tracker)
        # Any card will do to see what the job would make of one.
        trial = replace(inventory, grant=Grant(next(iter(inventory.usable), None)))
        make_plan(config, trial)
        roles = assign_roles(config, trial)
        cores = max(config.device.threads or 1, config.vecenv.workers or 1)
        self.needs = Needs(roles.named, roles.takes_any, cores)
        self.grace = config.checkpoint.grace

    def accept(self) -> None:
        if self._settings:
            keep_settings(self._settings, self._folder)

    def prepare(self, slot: Inventory, grace: float) -> tuple[Variables, TaskFunction]:
        mask = make_plan(self.config, slot).learner.variables[MASK]
        return {MASK: mask}, functools.partial(_train, self.values, slot, self._folder, grace)

    def record_death(self, status: str, cause: str) -> None:
        record_death(self._folder, status, cause)


def _train(
    values: dict[str, Any], slot: Inventory, folder: Path, grace: float, _: DictConfig
) -> float | None:
    terminal.show_logs()
    config = runnable_config(values, folder)
    config = replace(config, checkpoint=replace(config.checkpoint, grace=grace))
    with locked(folder), naming_files(cast(DictConfig, HydraConfig.instance().cfg)):
        return run_training(config, values, with_rendering(config, with_env_set(slot)), folder)
