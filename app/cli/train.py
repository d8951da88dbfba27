"""The bare command: train, or answer one of Hydra's own flags."""

import argparse
from pathlib import Path

from hydra._internal.hydra import Hydra
from omegaconf import DictConfig

from ..errors import RequestError
from ..hydra_adapter.compose import argument_parser, resolved, start_hydra
from ..hydra_adapter.origins import naming_files
from ..hydra_adapter.request import check_request, compose_single, output_folder
from ..hydra_adapter.single import run_composed
from ..hydra_adapter.sweeps import compose_master, holds_sweep, start_sweep
from ..runs.folder import check_unused, holds_run
from . import resume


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
    elif args.experimental_rerun:
        raise RequestError("--experimental-rerun is not supported. Use `berth resume`.")
    elif (composed := compose_single(hydra, args)) is None:
        _sweep(hydra, args)
    else:
        _single_run(hydra, composed)


def _sweep(hydra: Hydra, args: argparse.Namespace) -> None:
    master = compose_master(hydra, args)
    folder = Path(master.hydra.sweep.dir).absolute()
    with naming_files(master):
        if str(master.get("resume")).lower() == "true" and holds_sweep(folder):
            resume.same_sweep(hydra, folder, master)
        else:
            start_sweep(hydra, master, args)


def _single_run(hydra: Hydra, composed: DictConfig) -> None:
    """As `Hydra.run`, but a request that cannot be met is refused before a folder is written."""
    config = check_request(composed)
    folder = output_folder(composed, "run")
    if config.resume and holds_run(folder):
        resume.same_run(hydra, folder, composed)
    else:
        check_unused(folder)
        run_composed(hydra, composed, resolved(composed), folder, fresh=True)
