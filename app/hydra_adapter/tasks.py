"""What Hydra's jobs do: train, alone or in a sweep, or run another application's function."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import cast

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn
from hydra.types import TaskFunction
from omegaconf import DictConfig

from .. import terminal
from ..config.resume_overrides import overridden
from ..config.rules import checked_config
from ..config.schema import Config
from ..devices.allocation import Allocation, Needs, allocate, lease_gpus
from ..devices.device_plan import Plan
from ..devices.gpu import MASK
from ..devices.inventory import Inventory, take_inventory
from ..devices.planner import checked_request, make_plan, variables_for
from ..devices.rendering import probe_rendering
from ..devices.verification import opened_no_context
from ..errors import RequestError
from ..process.output import OUTPUT, detach, kept_in
from ..process.parent import Variables
from ..snapshots.choice import Code, submitted_version
from ..snapshots.warm_start import copy_warm_start, give_to_job, keep_for_sweep
from ..stored.checkpoints import Checkpoints
from ..stored.folder import check_unused, holds_run, queued, read_record
from ..stored.lock import locked
from ..stored.origin import ORIGIN, Gift, forget_origin
from ..stored.sb3_file import WARM_START_COPY
from ..sweeps.job import Task
from ..tracking.wandb import check_own_ids
from .job_settings import (
    HydraSettings,
    enter_folder,
    keep_settings,
    make_callbacks,
    settings_of,
    with_env_set,
)
from .jobs import HydraJob, raise_if_failed, run_as_job
from .origins import naming_files


def run_single(
    composed: DictConfig, config: Config, folder: Path, code: Code, gift: Gift | None = None
) -> None:
    """Lease GPUs and train, outside any sweep. The caller locks the folder of a resume."""
    enter_folder(composed, folder)
    callbacks, name = make_callbacks(composed), composed.hydra.job.config_name
    inventory = with_env_set(take_inventory())
    if inventory.launch:
        config = _with_ranks(config, inventory.launch.count)
    with contextlib.ExitStack() as held:

        @functools.cache
        def claim_folder() -> None:
            if code.fresh:
                held.enter_context(locked(folder))
                check_unused(folder)  # again, now that no other run can take it
                forget_origin(folder)
                if gift:
                    gift.give(folder)
                if config.init_from and not _has_inherited_model(folder):
                    copy_warm_start(config, folder)
            if (folder / OUTPUT).exists():  # or `berth logs` would stop where that file does
                held.enter_context(kept_in(folder))
            keep_settings(settings_of(composed), folder)
            code.freeze(folder)

        def on_wait() -> None:
            """Leave a run that can be seen, stopped and resumed, unless it would be refused."""
            make_plan(config, inventory, allocate(request, inventory))
            claim_folder()
            Checkpoints(folder).write_config(config.written)
            waiting.enter_context(queued(folder, config.total_timesteps, submitted_version()))
            detach(folder)

        with contextlib.ExitStack() as waiting:
            with naming_files(composed):
                request = checked_request(config, inventory)
                allocation = lease_gpus(request, inventory, folder, on_wait)
                plan = make_plan(config, inventory, allocation, probe_rendering)
            callbacks.on_run_start(config=composed, config_name=name)
        claim_folder()
        result = run_as_job(lambda _: _train(config, inventory, plan, folder), composed, callbacks)
    callbacks.on_run_end(config=composed, config_name=name, job_return=result)
    raise_if_failed(result)


def _with_ranks(config: Config, count: int) -> Config:
    if config.device.count not in (None, count):
        raise RequestError(
            f"torchrun has started {count} ranks, and device.count is {config.device.count}. Give "
            "device.count=auto."
        )
    return checked_config(overridden(config.written, {"device.count": count}), config.folder)


class _HydraTask(Task):
    def score(self, result: object) -> object:
        return cast(JobReturn, result).return_value


class ApplicationTask(_HydraTask):
    """A job of any other Hydra application. It gets one GPU if the node has any."""

    def __init__(self, job: HydraJob, function: TaskFunction, inventory: Inventory) -> None:
        self.job, self._function = job, function
        self.needs = Needs(any_gpu=bool(inventory.usable))

    def prepare(
        self, inventory: Inventory, allocation: Allocation, grace: float
    ) -> tuple[Variables, Callable[[], object]]:
        gpu = next(iter(allocation.chosen), None)
        variables = variables_for(gpu, allocation.cores, inventory.environ, {})
        return variables, self.job.bind(self._function)


class TrainingTask(_HydraTask):
    """A training run as a job of a sweep."""

    config: Config

    def __init__(
        self,
        job: HydraJob,
        config: Config,
        inventory: Inventory,
        settings: HydraSettings | None = None,
        *,
        is_new: bool = False,
        gift: Gift | None = None,
        until: int | None = None,
    ) -> None:
        """`settings` are Hydra's for the job, if they are still to be kept for a resume.

        A job that `is_new` takes nothing from its folder. With `until` it has only a turn.
        """
        self.job, self.config, self._settings = job, config, settings
        self._is_new, self._gift, self.until = is_new, gift, until
        self.needs, self.grace = checked_request(config, inventory).needs, config.checkpoint.grace
        check_own_ids(config.tracker)

    def preview(self, inventory: Inventory, allocation: Allocation) -> Plan:
        """Return the plan that the job would make of an allocation, but for how it renders."""
        return make_plan(self.config, inventory, allocation)

    def advice(self, folder: Path) -> str | None:
        devices = self.config.device
        asked = {devices.spec, devices.learner, devices.envs, devices.eval} - {None, "cpu"}
        if asked == {"auto"} and read_record(folder).get("timesteps") and opened_no_context(folder):
            return (
                f"Nothing in job {self.job.number} has opened a CUDA context. device=auto holds a "
                f"GPU for each job only because {self.config.env.id} might use one."
            )
        return None

    def accept(self, sweep: Path) -> None:
        folder = self.job.folder
        if self._settings:
            keep_settings(self._settings, folder)
        if self._is_new:
            forget_origin(folder)
        if self._gift:
            self._gift.give(folder)
            self._gift = None  # or each job's process would be sent it
        has_its_own = holds_run(folder) and (folder / WARM_START_COPY).exists()
        if has_its_own or _has_inherited_model(folder):
            return
        if kept := self.keep_warm_start(sweep):
            give_to_job(kept, folder)

    def keep_warm_start(self, sweep: Path) -> Path | None:
        """Have the sweep keep a copy of the job's `init_from`, if it has one."""
        if self.config.init_from is None:
            return None
        return keep_for_sweep(self.config, sweep)

    def prepare(
        self, inventory: Inventory, allocation: Allocation, grace: float
    ) -> tuple[Variables, Callable[[], object]]:
        mask = self.preview(inventory, allocation).learner.variables[MASK]
        run = functools.partial(self._run, inventory, allocation, grace)
        return {MASK: mask}, self.job.bind(run)

    def _run(
        self, inventory: Inventory, allocation: Allocation, grace: float, _: DictConfig
    ) -> float | None:
        inventory = with_env_set(inventory)
        with locked(self.job.folder), naming_files(cast(DictConfig, HydraConfig.instance().cfg)):
            plan = make_plan(self.config, inventory, allocation, probe_rendering)
            return _train(self.config, inventory, plan, self.job.folder, grace, self.until)


def _has_inherited_model(folder: Path) -> bool:
    return (folder / ORIGIN).exists() and (folder / WARM_START_COPY).exists()


def _train(
    config: Config,
    inventory: Inventory,
    plan: Plan,
    folder: Path,
    grace: float | None = None,
    until: int | None = None,
) -> float | None:
    """Inside Hydra's job, where the run's folder and variables are in force."""
    from ..training.run import run_training  # a sweep's own process has no use for it

    terminal.show_logs()
    with naming_files(cast(DictConfig, HydraConfig.instance().cfg)):
        config = checked_config(config.written, folder)
        typed_in = Path(HydraConfig.get().runtime.cwd)
        if config.init_from and typed_in != Path.cwd():  # as under hydra.job.chdir
            config = replace(config, init_from=str(typed_in / Path(config.init_from).expanduser()))
        if grace is not None:
            config = replace(config, checkpoint=replace(config.checkpoint, grace=grace))
        return run_training(config, inventory, plan, folder, until)
