"""A config from overrides, as the command line makes it."""

from hydra.types import RunMode

from berth.config.schema import Config
from berth.hydra_adapter.compose import argument_parser, start_hydra
from berth.hydra_adapter.request import check_request


def config_for(*overrides: str) -> Config:
    hydra = start_hydra(argument_parser().parse_args([]))
    return check_request(hydra.compose_config("config", list(overrides), RunMode.RUN))
