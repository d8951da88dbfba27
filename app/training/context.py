"""What a run's start hands to the parts that train."""

from collections.abc import Callable
from dataclasses import dataclass

from ..config.schema import Config, Values
from ..devices.device_plan import Plan
from ..devices.inventory import Inventory
from ..envs.own_files import OwnFiles
from ..envs.protocols import Pool
from ..process.signals import GracePeriod
from ..snapshots.choice import CodeInUse
from ..stored.checkpoints import State
from ..stored.folder import RunFolder
from .stages import Start


@dataclass(frozen=True)
class RunContext:
    """What a run has once its processes are started, and before torch is imported."""

    config: Config
    inventory: Inventory
    plan: Plan
    folder: RunFolder
    code: CodeInUse
    stop: GracePeriod
    pool: Pool
    eval_pool: Callable[[], Pool]  # starts it, unless it has been started
    start: Start
    pause_at: int | None  # the timestep from which it saves, and raises `Paused`
    stored: Values  # the config as the folder has it, with its whole schedule

    @property
    def checkpoint(self) -> State | None:
        """The one to go on from."""
        return self.start.checkpoint

    def earlier_files(self) -> OwnFiles:
        """Return the files that the user's code may have written before this resume, if any."""
        return OwnFiles.of(self.config) if self.checkpoint else OwnFiles()
