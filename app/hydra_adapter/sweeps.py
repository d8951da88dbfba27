"""Compose a sweep's jobs from Hydra's overrides, and run them with Hydra's callbacks."""

import contextlib
import itertools
import logging
import math
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from .. import terminal
from ..config.fields import leaves
from ..config.rules import checked_config
from ..config.schema import Config, parse_snapshot
from ..devices.inventory import Inventory
from ..errors import RequestError, check_extra
from ..snapshots.choice import Code, submitted_code
from ..stored.folder import check_unused
from ..stored.journal import JOURNAL, POPULATION, STUDY
from ..stored.lock import locked
from ..stored.replacing import check_replaceable
from ..sweeps.executors import Executor, open_executor
from ..sweeps.job import Job, Task
from ..sweeps.queue import JobSource, run_sweep
from ..tracking.wandb import for_sweep
from .compose import as_written, resolved, resolving
from .job_settings import explaining_callbacks, make_callbacks, make_current, settings_of
from .jobs import HydraJob, pickled_hydra
from .origins import naming_files
from .request import CommandLine, check_request
from .tasks import TrainingTask
from .templates import Template, Templates

log = logging.getLogger(__name__)

MAX_JOBS = 10_000
ANOTHER_FOLDER = "Move it away, or choose another hydra.sweep.dir"
_PROGRESS_SECONDS = 2.0
_ONCE_A_SWEEP = re.compile(r"\$\{(now:[^${}]*|unique:)\}")  # resolvers that keep their first value

# From a job's composed config, and the node that it is checked against, to its task.
MakeTask = Callable[[HydraJob, Template, Inventory], Task]


class JobRefused(RequestError):
    """One job of a sweep cannot be run. `cause` is the reason, without the job's name."""

    cause = ""


class Sweep:
    """A sweep's config, folder, executor and callbacks. Making one writes nothing."""

    def __init__(
        self,
        master: DictConfig,
        executor: Executor | None = None,
        callbacks: Callbacks | None = None,
        code: Code | None = None,
    ) -> None:
        """`callbacks` are by default those that `hydra.callbacks` names."""
        self.master, self.folder = master, Path(str(master.hydra.sweep.dir)).absolute()
        self.code = code or Code()
        self.executor = executor or open_executor(
            resolved(master.hydra.launcher), resuming=holds_sweep(self.folder)
        )
        self._callbacks = callbacks or make_callbacks(master)
        self.hydra = pickled_hydra(self._callbacks)

    def run(self, source: JobSource) -> None:
        """Run a source's jobs between Hydra's callbacks. Call it with the folder locked."""
        name = self.master.hydra.job.config_name
        self.code.freeze(self.folder)
        self._callbacks.on_multirun_start(config=self.master, config_name=name)
        if source.needs:
            run_sweep(source, self.executor, self.folder)
        source.check_finished()
        self._callbacks.on_multirun_end(config=self.master, config_name=name)

    def save_config(self) -> None:
        """Write multirun.yaml, as Hydra's own sweepers do."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            OmegaConf.save(self.master, self.folder / "multirun.yaml")
        except OSError as error:
            raise RequestError(f"Cannot write the sweep: {error}. Check hydra.sweep.dir.") from None


class Composer:
    """Composes and checks each job of a sweep, and shows how far it has got."""

    def __init__(self, loader: ConfigLoader, sweep: Sweep, make_task: MakeTask) -> None:
        self.grid = grid_of(loader, sweep.master)
        self._templates = Templates(loader, sweep.master, self.grid)
        self._sweep, self._make_task = sweep, make_task
        self._shared, self._dir = _shared(sweep.master), as_written(sweep.master.hydra.sweep)["dir"]
        self._said_at = time.monotonic()

    def job(self, number: int, overrides: list[str]) -> Job:
        """Compose one job, check it, and freeze its config."""
        template, frozen = self._templates.compose(overrides)
        config, before = template.config, HydraConfig.instance().cfg
        config.hydra.job.id = config.hydra.job.num = number
        make_current(config)
        try:
            with naming_files(config), resolving():
                template.read("hydra.launcher", lambda: self._check_shared(config))
                if isinstance(self._make_task, TrainingTasks):
                    _check_same_snapshot(config, self._sweep.master)
                folder = self._folder(config.hydra.sweep, number)
            job = HydraJob(self._sweep.hydra, frozen, number, folder)
            task = self._make_task(job, template, self._sweep.executor.inventory)
            self._sweep.executor.check_task(task)
        except RequestError as error:
            refusal = JobRefused(f"Job {number} ({' '.join(overrides)}): {error}")
            refusal.cause = str(error)
            raise refusal from None
        finally:
            HydraConfig.instance().cfg = before
        if time.monotonic() - self._said_at >= _PROGRESS_SECONDS:
            self._said_at, total = time.monotonic(), f" of {len(self.grid):,}" if self.grid else ""
            terminal.err.print(f"Checked {number + 1:,}{total} jobs")
        return Job(number, overrides, folder, task)

    def _folder(self, sweep: DictConfig, number: int) -> Path:
        """Resolving takes milliseconds, so it is left out for the usual names."""
        written = as_written(sweep)
        same = written["dir"] == self._dir and "${" not in _ONCE_A_SWEEP.sub("", str(self._dir))
        name = number if written["subdir"] == "${hydra.job.num}" else sweep.subdir
        return Path(self._sweep.folder if same else str(sweep.dir), str(name)).absolute()

    def _check_shared(self, config: DictConfig) -> None:
        """Hydra reads these once, before it composes any job, and would ignore a job's own."""
        ours, theirs = _shared(config), self._shared
        for key in ours | theirs:
            if ours.get(key) != theirs.get(key):
                raise RequestError(
                    f"{key} is the whole sweep's, so a swept file or key cannot set it. "
                    "Give it one value on the command line, or start a sweep for each."
                )


class TrainingTasks:
    """Makes a training run of each job. As a sweep's task function, it stands for them all."""

    def __init__(self, fresh: bool = True, code: Code | None = None) -> None:
        """`fresh` is whether each job must have a folder that no run has used.

        `code` is for the launcher, where another's sweeper calls that.
        """
        self._fresh, self.code = fresh, code
        self._folders: set[Path] = set()

    def __call__(self, job: HydraJob, template: Template, inventory: Inventory) -> TrainingTask:
        composed = template.config
        config = check_request(composed, template.values)
        if self._fresh:
            check_unused(job.folder)
            if job.folder in self._folders:
                raise RequestError(f"{job.folder} is another job's too. Check hydra.sweep.subdir.")
            self._folders.add(job.folder)
        if "wandb" in config.tracker.name:
            config = grouped(config, Path(composed.hydra.sweep.dir).absolute())
        with naming_files(composed):
            return TrainingTask(job, config, inventory, settings_of(composed), is_new=True)


def grouped(config: Config, sweep: Path) -> Config:
    """Put a job into its sweep's group in W&B."""
    tracker = for_sweep(config.written["tracker"], config.name or sweep.name)
    return checked_config(config.written | {"tracker": tracker})


def planned_sweep(master: DictConfig) -> Sweep:
    """Make a sweep that will not be run, and so leaves the user's Hydra callbacks unmade."""
    return Sweep(master, callbacks=Callbacks())


def grid_jobs(command: CommandLine, sweep: Sweep) -> list[Job]:
    """Compose and check a training job for each combination of the swept values."""
    composer = Composer(command.hydra.config_loader, sweep, TrainingTasks())
    return list(itertools.starmap(composer.job, enumerate(composer.grid)))


def start_grid(command: CommandLine, master: DictConfig) -> None:
    """Run a sweep whose jobs a sweeper of Hydra's chooses."""
    if not _is_basic(master):  # another's sweeper calls Berth's launcher for each of its batches
        task: Any = TrainingTasks(code=code_of(master))
        with explaining_callbacks():
            command.hydra.multirun(command.args.config_name, task, command.args.overrides, False)
        return
    if master.hydra.sweeper.get("max_batch_size"):
        log.warning(
            "hydra.sweeper.max_batch_size is ignored: batches would leave GPUs idle, "
            "and hide jobs from `resume`."
        )
    sweep = Sweep(master, code=code_of(master))
    jobs = grid_jobs(command, sweep)
    sweep.save_config()
    with locked(sweep.folder):
        sweep.run(JobSource(jobs))


def code_of(master: DictConfig) -> Code:
    """Read the user's code for a new sweep, unless it asks for no snapshot."""
    return submitted_code(wants_snapshot(master))


def wants_snapshot(master: DictConfig) -> bool:
    """Say whether a sweep runs from a copy of the user's code. Its jobs refuse a wrong value."""
    with contextlib.suppress(ValueError), resolving():
        return bool(parse_snapshot(master.get("snapshot", True)))
    return False


def holds_sweep(folder: Path) -> bool:
    """Say whether a sweep, a search or a population has been started in a folder."""
    return any((folder / name).exists() for name in (JOURNAL, STUDY, POPULATION))


def check_new_sweep(folder: Path) -> None:
    """Refuse a folder in which a new sweep would replace anything."""
    if holds_sweep(folder):
        raise RequestError(
            f"{folder} holds a sweep already. Continue it with `berth resume`, "
            "or choose another hydra.sweep.dir."
        )
    check_replaceable(folder / "multirun.yaml", ANOTHER_FOLDER)


def check_numbered(master: DictConfig) -> None:
    """Refuse names for the jobs' folders, in a sweep whose jobs Hydra does not name."""
    if as_written(master.hydra.sweep)["subdir"] != "${hydra.job.num}":
        raise RequestError("This sweep numbers its folders itself. Leave hydra.sweep.subdir out.")


def tuner_of(master: DictConfig) -> str | None:
    """Return "optuna" or "pbt" for such a sweep, and refuse it if its extra is not installed."""
    name = master.hydra.runtime.choices.get("hydra/sweeper")
    if name not in ("optuna", "pbt"):
        return None
    check_extra(f"hydra/sweeper={name}", "search", "optuna")
    return str(name)


def _check_same_snapshot(config: DictConfig, master: DictConfig) -> None:
    if config.get("snapshot") != master.get("snapshot"):
        raise RequestError("snapshot is the whole sweep's. Give it one value on the command line.")


def _is_basic(master: DictConfig) -> bool:
    return str(master.hydra.sweeper._target_).endswith(".BasicSweeper")


def grid_of(loader: ConfigLoader, master: DictConfig) -> list[list[str]]:
    """List each job's overrides under Hydra's basic sweeper; under any other, none."""
    if not _is_basic(master):
        return []
    listed = [f"{key}={value}" for key, value in (master.hydra.sweeper.params or {}).items()]
    try:
        parsed = OverridesParser.create(loader).parse_overrides(
            [*listed, *as_written(master.hydra.overrides.task)]
        )
        last = {override.get_key_element(): override for override in parsed}
        sizes = [
            sum(1 for _ in itertools.islice(override.sweep_string_iterator(), MAX_JOBS + 1))
            for override in last.values()
            if override.is_discrete_sweep()
        ]
        if not 0 < math.prod(sizes) <= MAX_JOBS:
            raise RequestError(
                f"A sweep has from 1 to {MAX_JOBS:,} jobs, and this one has "
                f"{'more. Split it' if all(sizes) else 'none. Check its ranges'}."
            )
        return BasicSweeper.split_arguments(parsed, None)[0]
    except HydraException as error:
        hint = ". To search a range, add hydra/sweeper=optuna." if "INTERVAL" in str(error) else ""
        raise RequestError(f"{error}{hint}") from None


def _shared(config: DictConfig) -> dict[str, Any]:
    nodes = {name: as_written(config.hydra.get(name)) or {} for name in ("sweeper", "callbacks")}
    nodes["launcher"] = resolved(config.hydra.launcher)
    return {key: value for key, value in leaves(nodes, "hydra.") if value != {}}
