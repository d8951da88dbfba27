"""`-m hydra/sweeper=optuna`: start a search, or go on with one."""

import argparse
import logging
import re
import shlex
from pathlib import Path
from typing import Any

from hydra._internal.hydra import Hydra
from omegaconf import DictConfig, OmegaConf

from ..config.fields import read
from ..config.resume_overrides import with_resume_overrides
from ..errors import BerthError, RequestError
from ..runs.checkpoints import Checkpoints
from ..runs.folder import check_unused
from ..runs.lock import locked
from ..sweep.job import Job
from ..sweep.search import (
    WINNER,
    SearchSettings,
    Trials,
    configure,
    open_study,
    store_request,
    stored_request,
)
from .compose import argument_parser, as_written, resolved, start_hydra
from .grid import Composer
from .job_settings import make_callbacks
from .launcher import open_executor, pickled_hydra, raise_if_unfinished, run_jobs
from .overrides import parse_overrides
from .request import look_where_it_ran
from .space import Space, default_space
from .sweeps import Training, TrainingTask, compose_master, holds_sweep

log = logging.getLogger(__name__)

# What a resume may not change, since the trials so far were scored under it.
_FIXED = re.compile(r"\+*(total_timesteps|eval\.every|hydra(?![./]launcher|\.sweeper\.n_trials))")


class Search:
    """Everything about a search that can be checked before it writes anything."""

    def __init__(self, hydra: Hydra, master: DictConfig) -> None:
        self.master, self.sweep = master, Path(master.hydra.sweep.dir).absolute()
        values = {k: v for k, v in resolved(master.hydra.sweeper).items() if k[0] != "_"}
        folders: Any = OmegaConf.to_container(master.hydra.sweep)
        if folders["subdir"] != "${hydra.job.num}":
            raise RequestError("A search numbers its folders itself. Leave hydra.sweep.subdir out.")
        self.settings = read(SearchSettings, values, "hydra.sweeper.")
        self.site = open_executor(resolved(master.hydra.launcher), resuming=holds_sweep(self.sweep))
        self._composer = Composer(hydra.config_loader, master, Training(fresh=False))
        listed = [f"{key}={value}" for key, value in (self.settings.params or {}).items()]
        typed = [*listed, *as_written(master.hydra.overrides.task)]
        self.space = Space.parse(typed, hydra.config_loader)
        if not self.space.searched:
            algo = self._work(self.space.fixed).config.algo.name
            self.space = Space.parse([*default_space(algo), *typed], hydra.config_loader)
        if "seed" in self.space.searched:
            raise RequestError("The seed is not searched. For several, set hydra.sweeper.seeds.")
        if not self.space.searched:
            raise RequestError("Every key of the default space is set. Give one a range or choice.")
        try:
            self.corners = list(map(self._work, self.space.corners()))
        except RequestError as error:
            hint = " For those, write int(interval(low, high))." * ("a whole number" in str(error))
            raise RequestError(f"{str(error).partition('): ')[2] or error}{hint}") from None
        if any(work.config.eval.every == 0 for work in self.corners):
            raise RequestError("A search scores its trials by evaluation. Set eval.every above 0.")

    def run(self, arguments: list[str], amendments: list[str]) -> None:
        """It stores the command's `arguments`, and the `amendments` of resumes, for a resume."""
        callbacks, name = make_callbacks(self.master), self.master.hydra.job.config_name
        study = open_study(self.sweep)
        store_request(study, {"arguments": arguments, "amendments": amendments})
        configure(study, self.settings)
        if not (self.sweep / "multirun.yaml").exists():
            OmegaConf.save(self.master, self.sweep / "multirun.yaml")
        jobs: list[Job] = []

        def make_job(number: int, overrides: list[str]) -> Job:
            job = self._composer.job(number, overrides, self.site.inventory)
            if stored := Checkpoints(job.folder).read_config():  # whatever its files say now
                job.work = TrainingTask(
                    with_resume_overrides(stored, parse_overrides(amendments)),
                    self.site.inventory,
                    job.folder,
                )
            job.work.accept()
            jobs.append(job)
            return job

        first_seed = self.corners[0].config.seed
        trials = Trials(study, self.settings, self.space, first_seed, self.sweep, make_job)
        needs = [*dict.fromkeys(work.needs for work in self.corners)] * trials.count
        callbacks.on_multirun_start(config=self.master, config_name=name)
        try:
            if needs:
                title = f"Up to {trials.count} job(s) over {', '.join(self.space.searched)},"
                to_come = (title, needs, trials.feed)
                run_jobs([], self.site, self.sweep, pickled_hydra(callbacks), to_come)
        finally:
            log.info("%s", trials.summary())
            if (self.sweep / WINNER).exists():
                log.info("To train it: berth %s", shlex.quote(f"experiment={self.sweep / WINNER}"))
        raise_if_unfinished(jobs)
        if trials.refused:
            raise BerthError(f"{trials.refused} trial(s) could not be started. Narrow the space.")
        callbacks.on_multirun_end(config=self.master, config_name=name)

    def _work(self, overrides: list[str]) -> TrainingTask:
        work = self._composer.job(0, overrides, self.site.inventory).work
        assert isinstance(work, TrainingTask)
        return work


def start(hydra: Hydra, master: DictConfig, args: argparse.Namespace) -> None:
    search = Search(hydra, master)
    flags = {"--config-dir": args.config_dir, "--config-path": args.config_path}
    given = [f"{flag}={Path(path).absolute()}" for flag, path in flags.items() if path]
    arguments = [*given, f"--config-name={args.config_name}", *args.overrides]
    with locked(search.sweep):
        for folder in search.sweep.glob("[0-9]*"):
            check_unused(folder)
        search.run(arguments, [])


def resume(sweep: Path, overrides: list[str]) -> None:
    """With the folder locked. New trials are composed as the first ones were."""
    request = stored_request(open_study(sweep))
    for_hydra = [o for o in overrides if o.lstrip("+").startswith("hydra")]
    for override in overrides:
        if _FIXED.match(override):
            raise RequestError(f"{override} would change the search, so start a new one for it.")
    amendments = [*request["amendments"], *(o for o in overrides if o not in for_hydra)]
    arguments = request["arguments"]
    if any(o.startswith("hydra/launcher=") for o in for_hydra):
        arguments = [a for a in arguments if not a.lstrip("+").startswith("hydra.launcher.")]
    arguments = [*arguments, *for_hydra]
    look_where_it_ran(sweep / "0")
    if stored := Checkpoints(sweep / "0").read_config():
        with_resume_overrides(
            stored, parse_overrides(amendments)
        )  # refuses what would change the experiment
    here = f"hydra.sweep.dir={sweep}"
    args = argument_parser().parse_intermixed_args([*arguments, *amendments, here])
    hydra = start_hydra(args)
    Search(hydra, compose_master(hydra, args)).run(arguments, amendments)
