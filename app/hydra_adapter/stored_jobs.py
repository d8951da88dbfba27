"""Make a Hydra job of a config that is plain values already, as a stored one is."""

from dataclasses import dataclass
from pathlib import Path

from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from ..config.schema import Config, Values, escaped
from ..config.variables import map_texts
from ..errors import RequestError
from ..stored.checkpoints import Checkpoints
from ..stored.journal import find_job
from ..stored.origin import Gift
from ..sweeps.job import Job
from .job_settings import restore_settings, settings_of
from .jobs import HydraJob, freeze
from .sweeps import Sweep
from .tasks import TrainingTask


@dataclass(frozen=True)
class StoredJob:
    """A job of a sweep, with plain values."""

    number: int
    overrides: list[str]
    folder: Path
    values: Values
    like: Path  # the run whose Hydra settings it has: itself, unless it is new
    gift: Gift | None = None

    def in_sweep(
        self, sweep: Sweep, master: DictConfig, config: Config, until: int | None = None
    ) -> Job:
        """Make the job, with the `config` that its values have been checked into."""
        composed = composed_from(master, config.written, self.folder, self.like)
        composed.hydra.overrides.task = self.overrides
        settings = None if self.like == self.folder else settings_of(composed)
        hydras = HydraJob(sweep.hydra, freeze(composed), self.number, self.folder)
        inventory = sweep.executor.inventory
        task = TrainingTask(hydras, config, inventory, settings, gift=self.gift, until=until)
        sweep.executor.check_task(task)
        return Job(self.number, self.overrides, self.folder, task)


def stored_values(folder: Path) -> Values:
    """Read the config of a run, or of a job that has never started."""
    stored = Checkpoints(folder).read_config()
    if stored is None and (job := find_job(folder.resolve())):
        stored = job[1].get("config")
    if stored is None:
        raise RequestError(
            f"{folder} holds no run or sweep that got as far as starting. "
            "`berth ls` lists those under a folder."
        )
    return stored


def composed_from(master: DictConfig, values: Values, folder: Path, like: Path) -> DictConfig:
    """Return a stored config as Hydra's, with the Hydra settings of the job in `like`."""
    composed = OmegaConf.masked_copy(master, ["hydra"])
    with open_dict(composed):
        composed.merge_with(map_texts(values, escaped))
    restore_settings(composed, like)
    if (folder / ".hydra").exists():
        with read_write(composed.hydra):
            composed.hydra.output_subdir = None  # it goes on saying how the run was started
    return composed
