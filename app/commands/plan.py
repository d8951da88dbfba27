"""`plan`: check the request and print the device plan. It trains nothing and writes nothing."""

import json
import logging

from hydra.types import RunMode

from app.commands.request import check_request
from app.config.compose import argument_parser, start_hydra
from app.devices.inventory import take_inventory
from app.devices.planner import make_plan
from app.devices.resolve import with_rendering

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    parser = argument_parser()
    parser.add_argument("--json", action="store_true")
    args = parser.parse_intermixed_args(arguments)
    hydra = start_hydra(args)
    if args.help:
        hydra.app_help(args.config_name, parser, args)
        return
    config = check_request(hydra.compose_config(args.config_name, args.overrides, RunMode.RUN))
    plan = make_plan(config, with_rendering(config, take_inventory()))
    if args.json:
        print(json.dumps(plan.as_json(), indent=2))
    else:
        log.info("%s", plan.table())
    for warning in plan.warnings:
        log.warning("%s", warning)
