"""Compose a sweep's jobs: each once, with progress shown, and only if there are not too many."""

import itertools
import math
import pickle
import time
import zlib
from pathlib import Path
from typing import Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.types import TaskFunction
from omegaconf import DictConfig, open_dict

from .. import terminal
from ..config.fields import leaves
from ..devices.inventory import Inventory
from ..errors import RequestError
from ..sweep.job import Job, Task
from .compose import as_written, resolved, resolving
from .origins import naming_files

MAX_JOBS = 10_000
_PROGRESS_SECONDS = 2.0


def grid(loader: ConfigLoader, master: DictConfig) -> list[list[str]]:
    """Each job's overrides under Hydra's basic sweeper; under any other, none."""
    sweeper = master.hydra.sweeper
    if not sweeper._target_.endswith(".BasicSweeper"):
        return []
    listed = [f"{key}={value}" for key, value in (sweeper.params or {}).items()]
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
        hint = ". To search a range, add hydra/sweeper=optuna." * ("INTERVAL" in str(error))
        raise RequestError(f"{error}{hint}") from None


def freeze(config: DictConfig) -> bytes:
    return zlib.compress(pickle.dumps(config), 1)


def thaw(frozen: bytes) -> DictConfig:
    config: DictConfig = pickle.loads(zlib.decompress(frozen))
    return config


def _shared(config: DictConfig) -> dict[str, Any]:
    nodes = {name: as_written(config.hydra.get(name)) or {} for name in ("sweeper", "callbacks")}
    nodes["launcher"] = resolved(config.hydra.launcher)
    return {key: value for key, value in leaves(nodes, "hydra.") if value != {}}


class Composer:
    def __init__(self, loader: ConfigLoader, master: DictConfig, task: TaskFunction) -> None:
        self.grid = grid(loader, master)
        self._master, self._task = master, task
        self._shared = _shared(master)
        self._load = loader.load_sweep_config
        self._frozen: dict[tuple[str, ...], bytes] = {}
        self._count, self._said_at = 0, time.monotonic()
        # A sweeper composes every job to check it before it calls the launcher, in silence, and
        # throws the configs away. Standing in for that call halves the wait and shows it.
        loader.load_sweep_config = self._compose  # type: ignore[method-assign]

    def job(self, number: int, overrides: list[str], inventory: Inventory) -> Job:
        """Composed, checked and frozen."""
        if tuple(overrides) not in self._frozen:
            self._compose(self._master, overrides)
        frozen = self._frozen.pop(tuple(overrides))
        config = thaw(frozen)
        with open_dict(config):
            config.hydra.job.id = config.hydra.job.num = number
        before = HydraConfig.instance().cfg
        HydraConfig.instance().set_config(config)  # for ${hydra:...}
        try:
            with naming_files(config), resolving():
                self._check_shared(config)
                sweep = config.hydra.sweep
                folder = Path(str(sweep.dir), str(sweep.subdir)).absolute()
            work_for = getattr(self._task, "work_for", None)
            work = work_for(config, inventory, folder) if work_for else Task(self._task, inventory)
        except RequestError as error:
            raise RequestError(f"Job {number} ({' '.join(overrides)}): {error}") from None
        finally:
            HydraConfig.instance().cfg = before
        self._show(f"Checked {number + 1:,}")
        return Job(number, overrides, folder, frozen, work)

    def _check_shared(self, config: DictConfig) -> None:
        """Hydra reads these once, before it composes any job, and would ignore a job's own."""
        ours, theirs = _shared(config), self._shared
        for key in ours | theirs:
            if ours.get(key) != theirs.get(key):
                raise RequestError(
                    f"{key} is the whole sweep's, so a swept file or key cannot set it. "
                    "Give it one value on the command line, or start a sweep for each."
                )

    def _compose(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        config = self._load(master_config, sweep_overrides)
        self._frozen[tuple(sweep_overrides)] = freeze(config)
        self._count += 1
        self._show(f"Composed {self._count:,}")
        return config

    def _show(self, done: str) -> None:
        if time.monotonic() - self._said_at >= _PROGRESS_SECONDS:
            self._said_at = time.monotonic()
            terminal.err.print(f"{done}{f' of {len(self.grid):,}' if self.grid else ''} jobs")
