"""`rerun` and `fork`: start new runs, alone or as a sweep, from a stored run's own config."""

import functools
import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from ..config.changes import check_can_go_on, defining_differences, values_at, without_scheduled
from ..config.fields import leaves
from ..config.presets import default_values
from ..config.resume_overrides import overridden
from ..config.rules import checked_config
from ..config.schema import RUN_FOLDER, Config, Values, escaped, laid_over
from ..errors import RequestError
from ..snapshots.choice import Code
from ..snapshots.inheriting import CodeToInherit
from ..stored.branching import Parent, describe_original
from ..stored.folder import check_unused, holds_run
from ..stored.lock import locked
from ..stored.origin import Fork, Gift, Inheritance, Origin, read_origin
from ..sweeps.queue import JobSource
from .job_settings import enter_folder, kept_settings, look_where_it_ran, without_code_choice
from .overrides import normalise, parse_overrides
from .references import references_of, untouched, with_followers
from .request import CommandLine, check_env_set, check_values, output_folder, with_latest_model
from .resuming import resume_same_run
from .stored_jobs import StoredJob, composed_from, stored_values
from .storing import to_store
from .sweeps import Sweep, check_new_sweep, check_numbered, grid_of, grouped, holds_sweep, tuner_of
from .tasks import run_single

_FOR_HYDRA = re.compile(r"\+*hydra[./]")
_NOT_VALUES = ("preset.name", "experiment", "algo.name")  # each stands for a file of other keys


class Branches:
    """Makes the values of new runs from a stored run's. Each subclass is a command."""

    heeds_edits = False  # whether an edited working copy makes the user choose the code

    def __init__(self, run: Path) -> None:
        if holds_sweep(run):
            raise RequestError(f"{run} is a sweep. Name one of its runs; `berth ls` lists them.")
        self.run, self.origin = run, read_origin(run)
        self.stored = _as_anyones(laid_over(default_values(), stored_values(run)), run)
        self._references = references_of(run)

    def branch(self, overrides: list[str], master: DictConfig) -> tuple[Values, Gift]:
        """Return one new run's values, and what it gets from the stored one."""
        raise NotImplementedError

    def _applied(self, values: Values, changes: Values, master: DictConfig) -> Values:
        for key in _NOT_VALUES:
            if key in changes and changes[key] != dict(leaves(values)).get(key):
                raise RequestError(
                    f"{key.partition('.')[0]}= chooses a whole set of values, and {self.run} has "
                    "its own. Change single keys, or start a new run."
                )
        values = with_followers(values, self._references, changes)
        if typed := _interpolations(changes):
            composed = composed_from(master, values, self.run, self.run)
            for key, text in typed.items():
                OmegaConf.update(composed, key, text, merge=False)
            enter_folder(composed, RUN_FOLDER)
            values = values | to_store(composed, {key.partition(".")[0] for key in typed})
        return values

    def _kept_references(self, changes: Values) -> Values:
        return untouched(self._references, changes) | _interpolations(changes)


class Reruns(Branches):
    """Runs that train from where the stored one started."""

    @functools.cached_property
    def _files(self) -> Inheritance:
        return Inheritance.same_as(self.run)

    def branch(self, overrides: list[str], master: DictConfig) -> tuple[Values, Gift]:
        changes = with_latest_model(parse_overrides(overrides))
        values = self._applied(self.stored, changes, master)
        differences = defining_differences(self.stored, values)
        if self.origin.forks:
            _check_fork(self.stored, values, self.origin.forks[-1].timesteps)
        keys = [*differences, *(["schedule"] if "schedule" in changes else [])]
        origin = replace(
            self.origin.varied(differences),
            rerun_of=describe_original(self.run, keys),
            references=self._kept_references(changes),
        )
        has_own_model = differences.keys() & {"init_from", "vecnormalize"}
        return values, Gift(Inheritance({}) if has_own_model else self._files, origin)


class Forks(Branches):
    """Runs that go on from one of the stored run's checkpoints."""

    heeds_edits = True

    def __init__(self, run: Path) -> None:
        super().__init__(run)
        self._parent = functools.cache(functools.partial(Parent, run))

    def branch(self, overrides: list[str], master: DictConfig) -> tuple[Values, Gift]:
        changes = parse_overrides(overrides)
        parent = self._parent(str(changes.pop("model", "last")))
        before, steps = values_at(self.stored, parent.started_at), parent.timesteps
        if self.origin.forks and steps <= self.origin.forks[-1].timesteps:
            raise RequestError(f"{self.run} has not trained since it was forked. Fork its parent.")
        values = without_scheduled(values_at(self.stored, steps), changes)
        values = values_at(self._applied(values, changes, master), steps)
        _check_fork(before, values, steps)
        differences = defining_differences(before, values)
        seed = checked_config(before).seed
        fork = Fork.of(self.run, parent.record.get("id"), steps, seed, differences)
        forks, references = [*self.origin.forks, fork], self._kept_references(changes)
        return values, Gift(
            parent.files, Origin(forks, parent.code_history(), references=references)
        )


def start_branches(branches: Branches, arguments: list[str], *, sweeping: bool) -> None:
    """Check the new runs that the overrides ask for, and train them."""
    arguments, asked = without_code_choice(arguments)
    overrides = [override for override in arguments if not _FOR_HYDRA.match(override)]
    for_hydra = [override for override in arguments if override not in overrides]
    command = CommandLine([*for_hydra, *(["-m"] if sweeping else [])])

    def choose_code() -> Code:
        run = branches.run
        code = CodeToInherit(run, [branches.stored, kept_settings(run)], look_where_it_ran(run))
        return code.inherited(asked, heeds_edits=branches.heeds_edits)

    if (master := command.compose_single()) is None:
        _start_sweep(branches, command, overrides, choose_code)
        return
    check_env_set(master)
    values, gift = branches.branch(overrides, master)
    folder = output_folder(master, "run")
    _check_outside(folder, branches.run)
    master.hydra.overrides.task = list(map(normalise, overrides))
    composed = composed_from(master, values, folder, branches.run)
    if checked_config(values).resume and holds_run(folder):
        resume_same_run(folder, composed, values)
        return
    check_unused(folder)
    code = choose_code()
    run_single(composed, check_values(values), folder, code, gift)


def _start_sweep(
    branches: Branches, command: CommandLine, overrides: list[str], choose_code: Callable[[], Code]
) -> None:
    master = command.compose_sweep()
    if tuner := tuner_of(master):
        raise RequestError(
            f"hydra/sweeper={tuner} starts runs of its own. List the values instead."
        )
    check_env_set(master)
    check_numbered(master)
    folder = output_folder(master, "sweep")
    _check_outside(folder, branches.run)
    check_new_sweep(folder)
    master.hydra.sweep.dir = escaped(str(folder))
    master.hydra.overrides.task = list(map(normalise, overrides))
    stored = []
    for number, typed in enumerate(grid_of(command.hydra.config_loader, master)):
        values, gift = branches.branch(typed, master)
        check_unused(folder / str(number))
        stored.append(StoredJob(number, typed, folder / str(number), values, branches.run, gift))
    code = choose_code()
    sweep = Sweep(composed_from(master, stored[0].values, folder, branches.run), code=code)
    jobs = [job.in_sweep(sweep, master, _in_sweep(job.values, folder)) for job in stored]
    sweep.save_config()
    with locked(folder):
        sweep.run(JobSource(jobs))


def _interpolations(changes: Values) -> Values:
    return {key: text for key, text in changes.items() if "${" in str(text)}


def _in_sweep(values: Values, sweep: Path) -> Config:
    config = check_values(values)
    return grouped(config, sweep) if "wandb" in config.tracker.name else config


def _check_outside(folder: Path, run: Path) -> None:
    if folder.resolve().is_relative_to(run.resolve()):
        raise RequestError(
            f"{folder} lies in {run}, which is to stay as it is. Give the command in another "
            "folder, or set hydra.run.dir or hydra.sweep.dir."
        )


def _check_fork(before: Values, values: Values, timesteps: int) -> None:
    check_can_go_on(before, values)
    if (total := checked_config(values).total_timesteps) <= timesteps:
        raise RequestError(
            f"The checkpoint is at {timesteps:,} steps, and total_timesteps={total} counts those "
            "too. Give a larger total_timesteps."
        )


def _as_anyones(values: Values, run: Path) -> Values:
    """Leave out what held only for that run, its node or its owner."""
    changes: Values = {"resume": False, "snapshot": True, "device.share": False}
    for key in ("spec", "learner", "envs", "eval"):
        device = str(values["device"][key]).lower()
        if device not in ("none", "auto", "cpu"):
            changes[f"device.{key}"] = "cuda"
    if (ranks := checked_config(values).device.ranks) > 1:
        changes["device.count"] = ranks
    if run.stat().st_uid != os.getuid():
        changes["tracker"] = {"name": "local"}
    elif values.get("tracker", {}).get("group"):
        changes["tracker.group"] = None
    return overridden(values, changes)
