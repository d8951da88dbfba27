"""`resume`: continue a run, or what is unfinished in a sweep."""

import argparse
import logging
import re
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.hydra import Hydra
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from app.commands.request import check_values
from app.commands.sweep import TrainingWork
from app.commands.train import run_composed
from app.config.amend import amended
from app.config.compose import argument_parser, plain, start_hydra
from app.devices.inventory import take_inventory
from app.errors import RequestError
from app.launch.compose import freeze
from app.launch.job import Job
from app.launch.launcher import failure, pickled_hydra, run_jobs
from app.launch.slots import read_settings
from app.runs.checkpoints import Checkpoints
from app.runs.folder import read_record
from app.runs.journal import JOURNAL, read_jobs
from app.runs.lock import in_use, locked

log = logging.getLogger(__name__)

_FOR_LAUNCHER = re.compile(r"\+*hydra\.launcher\.")


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="berth resume", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("overrides", nargs="*", help="such as device=cuda:0 or total_timesteps=2e6")
    args = parser.parse_args(arguments)
    folder = args.folder.absolute()
    hydra = start_hydra(argument_parser().parse_args([]))
    if (folder / JOURNAL).exists():
        with locked(folder):
            _sweep(hydra, folder, args.overrides)
    elif Checkpoints(folder).read_config() is not None:
        with locked(folder):
            _single_run(hydra, folder, args.overrides)
    else:
        raise RequestError(
            f"{folder} holds no run or sweep that got as far as starting. "
            "`berth status` lists those under a folder."
        )


def _single_run(hydra: Hydra, folder: Path, overrides: list[str]) -> None:
    values = _left_to_do(folder, None, overrides)
    if values is None:
        steps = f"{read_record(folder)['timesteps']:,}"
        log.info(
            "%s has finished, at %s steps. To go on, give more total_timesteps.", folder, steps
        )
        return
    master = hydra.compose_config("config", [], RunMode.RUN)
    run_composed(hydra, _composed(master, values, folder), values, folder, fresh=False)


def _sweep(hydra: Hydra, sweep: Path, overrides: list[str]) -> None:
    for_launcher = [o.lstrip("+") for o in overrides if _FOR_LAUNCHER.match(o)]
    for_jobs = [o for o in overrides if not _FOR_LAUNCHER.match(o)]
    master = hydra.compose_config("config", for_launcher, RunMode.RUN)
    typed = {override.partition("=")[0].rpartition(".")[2] for override in for_launcher}
    launcher = plain(master.hydra.launcher)
    try:
        earlier: Any = OmegaConf.load(sweep / "multirun.yaml")
        launcher |= {k: v for k, v in plain(earlier.hydra.launcher).items() if k not in typed}
    except (OSError, ValueError, AttributeError, yaml.YAMLError):
        log.warning("%s cannot be read, so the launcher has its defaults.", sweep / "multirun.yaml")
    settings, inventory, jobs = read_settings(launcher), take_inventory(), []
    for entry in read_jobs(sweep):
        folder = sweep / entry["folder"]
        if entry.get("config") is None:
            raise RequestError(
                f"{sweep} is another application's sweep, which Berth cannot resume."
            )
        if (values := _left_to_do(folder, entry["config"], for_jobs)) is not None:
            composed = _composed(master, values, folder)
            composed.hydra.overrides.task = entry["overrides"]
            work = TrainingWork(values, inventory, folder)
            jobs.append(Job(entry["job"], entry["overrides"], folder, freeze(composed), work))
    for job in jobs:  # now, or an interruption would lose the overrides of those still queued
        if Checkpoints(job.folder).read_config() and job.work.values and not in_use(job.folder):
            Checkpoints(job.folder).write_config(job.work.values)
    if not jobs:
        log.info("Every job of %s has finished.", sweep)
        return
    run_jobs(jobs, settings, inventory, sweep, pickled_hydra())
    for job in jobs:
        if job.status != "finished":
            raise failure(job, jobs)


def _left_to_do(folder: Path, unstarted: Any, overrides: list[str]) -> dict[str, Any] | None:
    """The run's config with `overrides`, or None if it has nothing left to do."""
    checkpoints, record = Checkpoints(folder), read_record(folder)
    values = amended(checkpoints.read_config() or unstarted, overrides)
    config = check_values(values)
    if record.get("status") == "finished" and config.total_timesteps <= record["timesteps"]:
        return None
    if record.get("saved_timesteps") and not checkpoints.files():
        raise RequestError(
            f"{folder} has no checkpoint, and starting again would overwrite its model. "
            "Move model.zip and run.json away to start again."
        )
    return values


def _composed(master: DictConfig, values: dict[str, Any], folder: Path) -> DictConfig:
    composed = OmegaConf.masked_copy(master, ["hydra"])
    with open_dict(composed):
        composed.merge_with(values)
    if (folder / ".hydra").exists():
        composed.hydra.output_subdir = None  # it goes on saying how the run was started
    return composed
