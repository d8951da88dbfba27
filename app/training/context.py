"""What a run's start hands to the parts that train."""

from collections.abc import Callable
from dataclasses import dataclass

from ..config.schema import Config
from ..devices.device_plan import Plan
from ..devices.inventory import Inventory
from ..envs.own_files import OwnFiles
from ..envs.protocols import Pool
from ..process.signals import GracePeriod
from ..snapshots.choice import CodeInUse
from ..stored.checkpoints import State
from ..stored.folder import RunFolder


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
    checkpoint: State | None  # the one to resume from

    def earlier_files(self) -> OwnFiles:
        """Return the files that the user's code may have written before this resume, if any."""
        return OwnFiles.of(self.config) if self.checkpoint else OwnFiles()
