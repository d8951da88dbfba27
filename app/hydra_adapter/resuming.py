"""Resume a run, or what is unfinished in a sweep, from the config that its folder holds."""

import logging
import re
from pathlib import Path
from typing import cast

import yaml
from omegaconf import DictConfig, OmegaConf

from ..config.changes import differences
from ..config.files import holding_files
from ..config.resume_overrides import check_same_experiment, with_resume_overrides
from ..config.rules import checked_config
from ..config.schema import Values, escaped, with_folder
from ..errors import RequestError, check_extra
from ..stored.checkpoints import Checkpoints
from ..stored.folder import read_record
from ..stored.journal import POPULATION, STUDY, find_job, read_jobs
from ..stored.lock import in_use, locked
from ..stored.run_status import is_under_way, run_status
from ..sweeps.executors import Executor, executor_name, open_executor
from ..sweeps.queue import JobSource
from .compose import as_written, resolved
from .job_settings import CodeChoice, look_where_it_ran, without_code_choice
from .more_seeds import SEED, added_jobs
from .overrides import parse_overrides
from .request import CommandLine, check_values
from .stored_jobs import StoredJob, composed_from, stored_values
from .sweeps import Sweep, holds_sweep
from .tasks import run_single

log = logging.getLogger(__name__)

_FOR_LAUNCHER = re.compile(r"\+*hydra[./]launcher[.=]")
_LABELS = ("name", "tags")
_FINDING_IT = re.compile(r"\+*hydra\.(sweep\.dir|run\.dir|mode)=")


def resume(folder: Path, overrides: list[str]) -> None:
    """Go on with the run, the sweep or the search in a folder."""
    others, asked = without_code_choice(overrides)
    choice = CodeChoice(asked, typed=True)
    if holds_sweep(folder):
        _resume_sweep(folder, others, choice)
    else:
        values = with_resume_overrides(_stored(folder), parse_overrides(others))
        _resume_run(folder, values, choice)


def resume_same_run(folder: Path, composed: DictConfig, values: Values) -> None:
    """Go on with a run whose command, of these `values`, is given again with `resume=true`."""
    stored = _stored(folder)
    # The first files of format 1 have "None" for the run's folder.
    changed = {k: v for k, v in values.items() if with_folder(v, Path("None")) != stored.get(k)}
    keys = [f"{key}.{k}" for key, node in changed.items() if isinstance(node, dict) for k in node]
    keys += [key for key, value in changed.items() if not isinstance(value, dict)]
    check_same_experiment(stored, values, [key for key in keys if not key.startswith("preset.")])
    _resume_run(folder, values, _unattended(composed), composed)


def resume_same_sweep(sweep: Path, master: DictConfig) -> None:
    """Go on with a sweep whose command has been given again with `resume=true`."""
    given, earlier = as_written(master.hydra.overrides), _earlier(sweep)
    before = given if earlier is None else as_written(earlier.hydra.overrides)
    if before["task"] != given["task"]:
        raise RequestError(
            f"{sweep} holds another sweep: {' '.join(before['task'])}. "
            "Choose another hydra.sweep.dir, or change that one with `berth resume`."
        )
    # A resume takes what it can of Hydra's keys that are new, and refuses the rest by name.
    new = [o for o in given["hydra"] if o not in before["hydra"] and not _FINDING_IT.match(o)]
    overrides = [o for o in given["hydra"] if _FOR_LAUNCHER.match(o) or o in new]
    _resume_sweep(sweep, overrides, _unattended(master))


def _unattended(composed: DictConfig) -> CodeChoice:
    asked = str(composed.get("snapshot")).lower()
    return CodeChoice(asked if asked in ("original", "current") else None, typed=False)


def _stored(folder: Path) -> Values:
    job = Checkpoints(folder).read_config() is None and find_job(folder.resolve())
    if job and is_under_way(folder.resolve()):
        raise RequestError(f"{folder} is in the queue of {job[0]}, which will start it.")
    return stored_values(folder)


def _resume_run(
    folder: Path, values: Values, choice: CodeChoice, given: DictConfig | None = None
) -> None:
    with locked(folder):
        if _is_unfinished(folder, values):
            code = choice.code(folder, folder, values, bool(checked_config(values).snapshot))
            config = check_values(values)
            composed = composed_from(given or CommandLine().compose(), values, folder, folder)
            run_single(composed, config, folder, code)
            return
        _keep_labels(folder, values)
        further = "To go on, give more total_timesteps."
        if Checkpoints(folder).cleaned:
            further = "It has been cleaned, so only a new run with init_from can train it further."
        log.info(
            "%s has finished, at %s steps. %s",
            folder,
            f"{read_record(folder)['timesteps']:,}",
            further,
        )


def _keep_labels(folder: Path, values: Values) -> None:
    """A run that has nothing left to train can still be given a name and tags."""
    stored = Checkpoints(folder).read_config() or values
    labels = {key: values[key] for key in differences(stored, values) if key in _LABELS}
    if labels:
        Checkpoints(folder).write_config(stored | labels)
        log.info("%s has its new %s.", folder, " and ".join(labels))


def _resume_sweep(folder: Path, overrides: list[str], choice: CodeChoice) -> None:
    with locked(folder), holding_files():
        if (folder / STUDY).exists():
            check_extra("A search", "search", "optuna")
            from .searches import resume_search

            resume_search(folder, overrides, choice)
        elif (folder / POPULATION).exists():
            check_extra("A population", "search", "optuna")
            from .populations import resume_population

            others = [override for override in overrides if not _FOR_LAUNCHER.match(override)]
            resume_population(folder, others, choice, *_reopened(folder, overrides))
        else:
            _resume_grid(folder, overrides, choice)


def _earlier(sweep: Path) -> DictConfig | None:
    """The config that the sweep was started with."""
    try:
        earlier = cast(DictConfig, OmegaConf.load(sweep / "multirun.yaml"))
        resolved(earlier.hydra.launcher)
    except FileNotFoundError:
        log.warning("%s has no multirun.yaml, so the launcher has its defaults.", sweep)
        return None
    except (OSError, ValueError, AttributeError, yaml.YAMLError):
        raise RequestError(
            f"{sweep / 'multirun.yaml'} cannot be read, and it says which GPUs the sweep may use. "
            "Restore it, or remove it and give the hydra.launcher keys again."
        ) from None
    return earlier


def _reopened(folder: Path, overrides: list[str]) -> tuple[DictConfig, DictConfig, Executor]:
    """Return a sweep's own config, one to take its jobs' Hydra keys from, and its executor."""
    for_launcher = [o.lstrip("+") for o in overrides if _FOR_LAUNCHER.match(o)]
    before = resolved(earlier.hydra.launcher) if (earlier := _earlier(folder)) else {}
    master = CommandLine([f"hydra/launcher={executor_name(before)}", *for_launcher]).compose()
    launcher = resolved(master.hydra.launcher)
    if executor_name(launcher) == executor_name(before):
        typed = {override.partition("=")[0].rpartition(".")[2] for override in for_launcher}
        launcher |= {key: value for key, value in before.items() if key not in typed}
    own = earlier or master
    own.hydra.sweep.dir = escaped(str(folder))  # wherever it is now
    return own, master, open_executor(launcher, resuming=True)


def _resume_grid(folder: Path, overrides: list[str], choice: CodeChoice) -> None:
    seeds = list(filter(SEED.match, overrides))
    changes = parse_overrides(
        [o for o in overrides if o not in seeds and not _FOR_LAUNCHER.match(o)]
    )
    own, master, executor = _reopened(folder, overrides)
    entries = read_jobs(folder)
    if any(entry.get("config") is None for entry in entries):
        raise RequestError(f"{folder} is another application's sweep, which Berth cannot resume.")
    stored = [_stored_job(folder, entry, changes) for entry in entries]
    stored += added_jobs(folder, stored, seeds[-1]) if stored and seeds else []
    left = [job for job in stored if _is_unfinished(job.folder, job.values)]
    if not changes.keys().isdisjoint(_LABELS):
        numbers_left = {job.number for job in left}
        for job in stored:
            if job.number not in numbers_left:
                _keep_labels(job.folder, job.values)
    if not left:
        log.info("Every job of %s has finished.", folder)
        return
    copies = bool(checked_config(stored[0].values).snapshot)
    code = choice.code(folder, stored[0].folder, [job.values for job in stored], copies)
    unfinished = []
    for job in left:
        look_where_it_ran(job.folder)
        unfinished.append((job, check_values(job.values)))
    sweep = Sweep(own, executor, code=code)
    jobs = [job.in_sweep(sweep, master, config) for job, config in unfinished]
    # Now, or an interruption would lose the changes to the jobs that are still queued.
    for job, config in unfinished:
        if Checkpoints(job.folder).read_config() and not in_use(job.folder):
            Checkpoints(job.folder).write_config(config.written)
    sweep.run(JobSource(jobs))


def _stored_job(sweep: Path, entry: Values, changes: Values) -> StoredJob:
    folder = sweep / entry["folder"]
    values = with_resume_overrides(Checkpoints(folder).read_config() or entry["config"], changes)
    return StoredJob(entry["job"], entry["overrides"], folder, values, folder)


def _is_unfinished(folder: Path, values: Values) -> bool:
    """Say whether a run is short of its total, and refuse one that cannot go on."""
    read_record(folder, strict=True)
    config, status = checked_config(values), run_status(folder)
    status.check_total(config.total_timesteps, config.rounded_timesteps)
    if status.has_reached(config.total_timesteps):
        return False
    status.check_resumable()
    return True
