"""The bare command: train, or answer one of Hydra's own flags."""

import argparse
from pathlib import Path

from hydra._internal.callbacks import Callbacks
from hydra._internal.hydra import Hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobStatus, run_job
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig

from app import terminal
from app.commands import job
from app.commands.request import check_request
from app.config.compose import argument_parser, plain, start_hydra
from app.devices.inventory import take_inventory
from app.devices.planner import make_plan
from app.devices.resolve import with_rendering
from app.errors import RequestError
from app.runs.folder import check_unused


def main(arguments: list[str]) -> None:
    parser = argument_parser()
    args = parser.parse_intermixed_args(arguments)
    hydra = start_hydra(args)
    name, overrides = args.config_name, args.overrides
    if args.help:
        hydra.app_help(name, parser, args)
    elif args.hydra_help:
        hydra.hydra_help(name, parser, args)
    elif args.cfg:
        hydra.show_cfg(name, overrides, args.cfg, args.package, args.resolve)
    elif args.info:
        hydra.show_info(args.info, name, overrides)
    elif args.shell_completion:
        hydra.shell_completion(name, overrides)
    elif args.multirun:
        raise RequestError("Sweeps are not available yet. Start each run by itself.")
    else:
        _single_run(hydra, args)


def _single_run(hydra: Hydra, args: argparse.Namespace) -> None:
    """As `Hydra.run`, but a request that cannot be met is refused before a folder is written."""
    composed = hydra.compose_config(args.config_name, args.overrides, RunMode.RUN)
    composed.hydra.mode = RunMode.RUN
    HydraConfig.instance().set_config(composed)
    config = check_request(composed)
    inventory = with_rendering(config, take_inventory())
    make_plan(config, inventory)
    check_unused(Path(composed.hydra.run.dir))

    def task(values: DictConfig) -> float | None:
        terminal.show_logs()
        return job.run(config, plain(values), inventory, Path(HydraConfig.get().runtime.output_dir))

    callbacks = Callbacks(composed)
    callbacks.on_run_start(config=composed, config_name=args.config_name)
    context = HydraContext(hydra.config_loader, callbacks)
    result = run_job(task, composed, "hydra.run.dir", None, context)
    callbacks.on_run_end(config=composed, config_name=args.config_name, job_return=result)
    if result.status == JobStatus.FAILED:
        raise result._return_value
