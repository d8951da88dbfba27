"""A single run's claim on its GPUs."""

import logging
import time
from dataclasses import replace
from pathlib import Path

from ..config.schema import Config
from ..process.parent import keep_open
from .inventory import Inventory, refreshed, who_has
from .leases import LeaseError, take_lease, taking_turn
from .planner import make_plan

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25


def claim(config: Config, inventory: Inventory, folder: Path) -> Inventory:
    """Lease the run's GPUs for the life of this process, waiting if it asked for any free one.

    Returns the inventory that gives the plan which was leased.
    """
    said = None
    while make_plan(config, inventory).gpus:
        try:
            with taking_turn() as holders:
                inventory = replace(inventory, holders=holders)
                plan = make_plan(config, inventory)
                if not plan.waits:
                    keep_open([take_lease(gpu, folder) for gpu in plan.gpus])
                    break
        except LeaseError as error:
            log.warning("%s This run goes on without a lease.", error)
            break
        if said != (said := who_has(inventory.usable, inventory)):
            log.info("Waiting for a free GPU:\n%s", said)
        time.sleep(_POLL_SECONDS)
        inventory = refreshed(inventory)
    return inventory
