"""A config from overrides, as the command line makes it."""

from hydra.types import RunMode

from app.commands.request import check_request
from app.config.compose import argument_parser, start_hydra
from app.config.schema import Config


def config_for(*overrides: str) -> Config:
    hydra = start_hydra(argument_parser().parse_args([]))
    return check_request(hydra.compose_config("config", list(overrides), RunMode.RUN))
