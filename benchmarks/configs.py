"""A config and its plan from overrides, as the command line makes them."""

from berth.config.schema import Config
from berth.devices.allocation import allocate, request_devices
from berth.devices.device_plan import Plan
from berth.devices.inventory import take_inventory
from berth.devices.planner import make_plan
from berth.hydra_adapter.request import CommandLine, check_request


def config_for(*overrides: str) -> Config:
    return check_request(CommandLine(overrides).compose())


def plan_for(config: Config) -> Plan:
    inventory = take_inventory()
    return make_plan(config, inventory, allocate(request_devices(config, inventory), inventory))
