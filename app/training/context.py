"""What a run's start hands to the parts that train."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..config.schema import Config, Values
from ..devices.device_plan import Plan
from ..devices.inventory import Inventory
from ..envs.own_files import OwnFiles
from ..envs.protocols import Pool
from ..process.signals import GracePeriod
from ..ranks.meeting import Meeting
from ..ranks.peers import Peers
from ..snapshots.choice import CodeInUse
from ..stored.checkpoints import State
from ..stored.folder import RunFolder
from .stages import Start

if TYPE_CHECKING:
    from ..ranks.group import Ranks


class Team(logging.Handler):
    """A rank's way to the others. It hears this process's warnings, so that each is shown once."""

    def __init__(
        self, meeting: Meeting, peers: Peers, on_stuck: Callable[[BaseException], None]
    ) -> None:
        """`peers` are the ranks that this one has started. See `Watch` for `on_stuck`."""
        super().__init__(logging.WARNING)
        self.meeting, self.peers, self.on_stuck = meeting, peers, on_stuck
        self.warnings: dict[str, None] = {}
        logging.getLogger().addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self.warnings[record.getMessage()] = None

    def close(self) -> None:
        """Stop hearing warnings."""
        logging.getLogger().removeHandler(self)
        super().close()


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
    team: Team | None = None  # if it has several ranks
    ranks: "Ranks | None" = None  # once they have met

    @property
    def checkpoint(self) -> State | None:
        """The one to go on from."""
        return self.start.checkpoint

    def earlier_files(self) -> OwnFiles:
        """Return the files that the user's code may have written before this resume, if any."""
        return OwnFiles.of(self.config) if self.checkpoint else OwnFiles()
