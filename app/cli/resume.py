"""`resume`: continue a run, or what is unfinished in a sweep."""

import argparse
import logging
import re
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.hydra import Hydra
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from ..config.resume_overrides import check_same_experiment, with_resume_overrides
from ..config.schema import escaped, with_folder
from ..errors import RequestError, check_extra
from ..hydra_adapter.compose import argument_parser, as_written, resolved, start_hydra
from ..hydra_adapter.grid import freeze
from ..hydra_adapter.job_settings import make_callbacks, restore_settings
from ..hydra_adapter.launcher import open_executor, pickled_hydra, raise_if_unfinished, run_jobs
from ..hydra_adapter.overrides import parse_overrides
from ..hydra_adapter.request import check_values, look_where_it_ran
from ..hydra_adapter.single import run_composed
from ..hydra_adapter.sweeps import TrainingTask, holds_sweep
from ..runs.checkpoints import Checkpoints
from ..runs.folder import read_record
from ..runs.journal import STUDY, read_jobs
from ..runs.lock import in_use, locked
from ..runs.run_status import run_status
from ..sweep.executors.settings import launcher_name
from ..sweep.job import Job

log = logging.getLogger(__name__)

_FOR_LAUNCHER = re.compile(r"\+*hydra[./]launcher[.=]")
_FINDING_IT = re.compile(r"\+*hydra\.(sweep\.dir|run\.dir|mode)=")


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="berth resume", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("overrides", nargs="*", help="such as device=cuda:0 or total_timesteps=2e6")
    args = parser.parse_args(arguments)
    folder = args.folder.absolute()
    hydra = start_hydra(argument_parser().parse_args([]))
    if holds_sweep(folder):
        _sweep(hydra, folder, args.overrides)
    else:
        _single_run(
            hydra, folder, with_resume_overrides(_stored(folder), parse_overrides(args.overrides))
        )


def same_run(hydra: Hydra, folder: Path, composed: DictConfig) -> None:
    """For `resume=true`: the command that started the run has been given again."""
    stored, values = _stored(folder), resolved(composed)
    # The first release stored "None" for the run's folder.
    changed = {k: v for k, v in values.items() if with_folder(v, Path("None")) != stored.get(k)}
    keys = [f"{key}.{k}" for key, node in changed.items() if isinstance(node, dict) for k in node]
    keys += [key for key, value in changed.items() if not isinstance(value, dict)]
    check_same_experiment(stored, values, [key for key in keys if not key.startswith("preset.")])
    _single_run(hydra, folder, values, composed)


def same_sweep(hydra: Hydra, sweep: Path, master: DictConfig) -> None:
    given, earlier = as_written(master.hydra.overrides), _earlier(sweep)
    before = given if earlier is None else as_written(earlier.hydra.overrides)
    if before["task"] != given["task"]:
        raise RequestError(
            f"{sweep} holds another sweep: {' '.join(before['task'])}. "
            "Choose another hydra.sweep.dir, or change that one with `berth resume`."
        )
    # A resume takes what it can of Hydra's keys that are new, and refuses the rest by name.
    new = [o for o in given["hydra"] if o not in before["hydra"] and not _FINDING_IT.match(o)]
    _sweep(hydra, sweep, [o for o in given["hydra"] if _FOR_LAUNCHER.match(o) or o in new])


def _stored(folder: Path) -> dict[str, Any]:
    if (stored := Checkpoints(folder).read_config()) is None:
        raise RequestError(
            f"{folder} holds no run or sweep that got as far as starting. "
            "`berth status` lists those under a folder."
        )
    return stored


def _single_run(
    hydra: Hydra, folder: Path, values: dict[str, Any], given: DictConfig | None = None
) -> None:
    with locked(folder):
        if _is_unfinished(folder, values):
            master = given or hydra.compose_config("config", [], RunMode.RUN)
            run_composed(hydra, _composed(master, values, folder), values, folder, fresh=False)
        else:
            steps = f"{read_record(folder)['timesteps']:,}"
            log.info(
                "%s has finished, at %s steps. To go on, give more total_timesteps.", folder, steps
            )


def _sweep(hydra: Hydra, sweep: Path, overrides: list[str]) -> None:
    with locked(sweep):
        if (sweep / STUDY).exists():
            check_extra("A search", "search", "optuna")
            from ..hydra_adapter.searches import resume

            resume(sweep, overrides)
        else:
            _jobs(hydra, sweep, overrides)


def _earlier(sweep: Path) -> Any:
    """The config that the sweep was started with."""
    try:
        earlier: Any = OmegaConf.load(sweep / "multirun.yaml")
        resolved(earlier.hydra.launcher)
    except (OSError, ValueError, AttributeError, yaml.YAMLError):
        log.warning("%s cannot be read, so the launcher has its defaults.", sweep / "multirun.yaml")
        return None
    return earlier


def _jobs(hydra: Hydra, sweep: Path, overrides: list[str]) -> None:
    for_launcher = [o.lstrip("+") for o in overrides if _FOR_LAUNCHER.match(o)]
    for_jobs = [o for o in overrides if not _FOR_LAUNCHER.match(o)]
    before = resolved(earlier.hydra.launcher) if (earlier := _earlier(sweep)) else {}
    kind = f"hydra/launcher={launcher_name(before)}"
    master = hydra.compose_config("config", [kind, *for_launcher], RunMode.RUN)
    launcher = resolved(master.hydra.launcher)
    if launcher_name(launcher) == launcher_name(before):
        typed = {override.partition("=")[0].rpartition(".")[2] for override in for_launcher}
        launcher |= {key: value for key, value in before.items() if key not in typed}
    site, jobs = open_executor(launcher, resuming=True), []
    for entry in read_jobs(sweep):
        folder = sweep / entry["folder"]
        if entry.get("config") is None:
            raise RequestError(
                f"{sweep} is another application's sweep, which Berth cannot resume."
            )
        values = with_resume_overrides(
            Checkpoints(folder).read_config() or entry["config"], parse_overrides(for_jobs)
        )
        if _is_unfinished(folder, values):
            composed = _composed(master, values, folder)
            composed.hydra.overrides.task = entry["overrides"]
            work = TrainingTask(values, site.inventory, folder)
            jobs.append(Job(entry["job"], entry["overrides"], folder, freeze(composed), work))
    for job in jobs:  # now, or an interruption would lose the overrides of those still queued
        if Checkpoints(job.folder).read_config() and job.work.values and not in_use(job.folder):
            Checkpoints(job.folder).write_config(job.work.values)
    if not jobs:
        log.info("Every job of %s has finished.", sweep)
        return
    whole = earlier or master
    whole.hydra.sweep.dir = escaped(str(sweep))  # wherever it is now
    callbacks, name = make_callbacks(whole), whole.hydra.job.config_name
    callbacks.on_multirun_start(config=whole, config_name=name)
    run_jobs(jobs, site, sweep, pickled_hydra(callbacks))
    raise_if_unfinished(jobs)
    callbacks.on_multirun_end(config=whole, config_name=name)


def _is_unfinished(folder: Path, values: dict[str, Any]) -> bool:
    read_record(folder, strict=True)
    look_where_it_ran(folder)
    config, state = check_values(values), run_status(folder)
    state.check_total(config.total_timesteps, config.rounded_timesteps)
    if state.has_reached(config.total_timesteps):
        return False
    state.check_resumable()
    return True


def _composed(master: DictConfig, values: dict[str, Any], folder: Path) -> DictConfig:
    composed = OmegaConf.masked_copy(master, ["hydra"])
    with open_dict(composed):
        composed.merge_with(values)
    restore_settings(composed, folder)
    if (folder / ".hydra").exists():
        with read_write(composed.hydra):
            composed.hydra.output_subdir = None  # it goes on saying how the run was started
    return composed
