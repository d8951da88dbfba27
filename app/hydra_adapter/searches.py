"""`-m hydra/sweeper=optuna`: read a search from Hydra's sweep syntax, and start or resume it."""

import logging
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep
from hydra.errors import HydraException
from omegaconf import DictConfig
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from ..config.fields import Mark, is_under, read
from ..config.files import held_files, hold_files
from ..config.resume_overrides import with_resume_overrides
from ..config.rules import checked_config
from ..config.schema import Config, Values
from ..errors import RequestError
from ..snapshots.configs import keep_configs, kept_configs
from ..stored.checkpoints import Checkpoints
from ..stored.folder import check_unused
from ..stored.lock import locked
from ..sweeps.job import Job
from ..sweeps.search import (
    SearchSettings,
    Trials,
    configure,
    open_study,
    store_request,
    stored_request,
)
from ..sweeps.space import Space, default_space
from ..sweeps.winner import WINNER
from .compose import as_written, resolved
from .job_settings import CodeChoice
from .overrides import normalise, parse_overrides
from .request import CommandLine
from .sweeps import (
    Composer,
    JobRefused,
    Sweep,
    TrainingTasks,
    check_numbered,
    code_of,
    wants_snapshot,
)
from .tasks import TrainingTask

log = logging.getLogger(__name__)

# The only ones of Hydra's keys that a resume may change.
_FREE_IN_HYDRA = re.compile(r"hydra([./]launcher|\.sweeper\.n_trials)")


class Search:
    """A search, checked as far as it can be before it writes anything."""

    def __init__(self, command: CommandLine, sweep: Sweep) -> None:
        self.sweep, master, loader = sweep, sweep.master, command.hydra.config_loader
        self.settings = read(SearchSettings, tuner_settings(master), "hydra.sweeper.")
        self._composer = Composer(loader, self.sweep, TrainingTasks(fresh=False))
        self.space = asked_space(master, loader, self._composer)
        self.corners = [try_job(self._composer, *corner) for corner in self.space.corners()]
        self.needs = list(dict.fromkeys(task.needs for task in self.corners))
        check_scores([task.config for task in self.corners])

    def run(self, arguments: list[str], resume_overrides: list[str]) -> None:
        """Run the trials that are left. Both lists are stored, for the next resume."""
        folder, changes = self.sweep.folder, parse_overrides(resume_overrides)
        configs = [corner.config for corner in self.corners]
        study = open_study(folder, lower_is_better=configs[0].eval.lower_is_better)
        keep_configs(texts := held_files(), folder)
        request = {"arguments": arguments, "amendments": resume_overrides, "files": list(texts)}
        store_request(study, request)
        for corner in self.corners:
            corner.keep_warm_start(folder)
        configure(study, self.settings, configs)
        if not (folder / "multirun.yaml").exists():
            self.sweep.save_config()

        def make_job(number: int, overrides: list[str]) -> Job:
            job = self._composer.job(number, overrides)
            if stored := Checkpoints(job.folder).read_config():  # whatever its files say now
                assert isinstance(job.task, TrainingTask)
                config = checked_config(with_resume_overrides(stored, changes))
                job.task = TrainingTask(job.task.job, config, self.sweep.executor.inventory)
            return job

        seed = self.corners[0].config.seed
        trials = Trials(study, self.settings, self.space, seed, folder, make_job, self.needs)
        try:
            self.sweep.run(trials)
        finally:
            log.info("%s", trials.summary())
            if (folder / WINNER).exists():
                log.info("To train it: berth %s", shlex.quote(f"experiment={folder / WINNER}"))


def tuner_settings(master: DictConfig) -> Values:
    """Return the keys of `hydra.sweeper`, for a search or a population."""
    check_numbered(master)
    return {key: value for key, value in resolved(master.hydra.sweeper).items() if key[0] != "_"}


def asked_space(master: DictConfig, loader: ConfigLoader, composer: Composer) -> Space:
    """Return the space that the user has written, or else their algorithm's default one."""
    listed = [f"{key}={value}" for key, value in (tuner_settings(master)["params"] or {}).items()]
    typed = [*listed, *as_written(master.hydra.overrides.task)]
    space = parse_space(typed, loader)
    if not space.searched:
        algo = try_job(composer, space.fixed).config.algo.name
        space = parse_space([*default_space(algo), *typed], loader)
    if "seed" in space.searched:
        raise RequestError(
            "The seed is not searched. For several, set hydra.sweeper.seeds in a search, or start "
            "a population for each."
        )
    if not space.searched:
        raise RequestError("Every key of the default space is set. Give one a range or choice.")
    return space


def try_job(composer: Composer, overrides: list[str], has_fraction: bool = False) -> TrainingTask:
    """Compose and check one point of a space."""
    try:
        task = composer.job(0, overrides).task
    except JobRefused as refusal:
        hint = " For whole numbers, write int(interval(low, high))." if has_fraction else ""
        raise RequestError(f"{refusal.cause}{hint}") from None
    assert isinstance(task, TrainingTask)
    return task


def check_scores(configs: Sequence[Config]) -> None:
    """Refuse runs whose scores could not be compared."""
    if any(config.eval.every == 0 for config in configs):
        raise RequestError("This sweeper scores its runs by evaluation. Set eval.every above 0.")
    if len({(config.eval.metric, config.eval.lower_is_better) for config in configs}) > 1:
        raise RequestError("Give eval.metric and eval.lower_is_better one value for all runs.")


def start_search(command: CommandLine, master: DictConfig) -> None:
    """Check a new search, and run it."""
    search, args = Search(command, Sweep(master, code=code_of(master))), command.args
    flags = {"--config-dir": args.config_dir, "--config-path": args.config_path}
    given = [f"{flag}={Path(path).absolute()}" for flag, path in flags.items() if path]
    with locked(search.sweep.folder):
        for folder in search.sweep.folder.glob("[0-9]*"):
            check_unused(folder)
        search.run([*given, f"--config-name={args.config_name}", *args.overrides], [])


def resume_search(folder: Path, overrides: list[str], choice: CodeChoice) -> None:
    """Go on with the search in a locked folder. New trials are composed as the first ones were."""
    request = stored_request(open_study(folder))
    if choice.snapshot != "current":
        hold_files(kept_configs(request["files"], folder))
    for_hydra = [o for o in overrides if o.lstrip("+").startswith("hydra")]
    for override in overrides:
        key = override.partition("=")[0].lstrip("+")
        scoring = is_under(key, Config.keys_with(Mark.SCORING))
        if scoring or (override in for_hydra and not _FREE_IN_HYDRA.match(key)):
            raise RequestError(f"{override} would change the search, so start a new one for it.")
    for_jobs = [*request["amendments"], *(o for o in overrides if o not in for_hydra)]
    arguments = request["arguments"]
    if any(o.startswith("hydra/launcher=") for o in for_hydra):
        arguments = [a for a in arguments if not a.lstrip("+").startswith("hydra.launcher.")]
    arguments = [*arguments, *for_hydra]
    if stored := Checkpoints(folder / "0").read_config():
        with_resume_overrides(stored, parse_overrides(for_jobs))  # refuses another experiment
    command = CommandLine([*arguments, *for_jobs, f"hydra.sweep.dir={folder}"])
    master = command.compose_sweep()
    code = choice.code(folder, folder / "0", stored, wants_snapshot(master))
    Search(command, Sweep(master, code=code)).run(arguments, for_jobs)


def parse_space(overrides: Sequence[str], loader: ConfigLoader | None = None) -> Space:
    """Read a search space from Hydra's sweep syntax. Of two overrides for a key, the later wins."""
    try:
        parsed = OverridesParser.create(loader).parse_overrides(list(map(normalise, overrides)))
    except HydraException as error:
        raise RequestError(str(error)) from None
    last = {override.key_or_group: override for override in parsed}.values()
    return Space(
        [str(o.input_line) for o in last if not o.is_sweep_override()],
        {o.get_key_element(): _distribution(o) for o in last if o.is_sweep_override()},
        [str(o.input_line) for o in last if o.is_sweep_override()],
    )


def _distribution(override: Override) -> BaseDistribution:
    value: Any = override.value()
    log = "log" in value.tags if hasattr(value, "tags") else False
    try:
        if isinstance(value, IntervalSweep):
            ends: Any = (value.start, value.end)
            whole = all(isinstance(end, int) for end in ends)
            return (IntDistribution if whole else FloatDistribution)(ends[0], ends[1], log=log)
        if isinstance(value, RangeSweep) and isinstance(steps := value.range(), range) and steps:
            low, high = sorted((steps[0], steps[-1]))
            return IntDistribution(low, high, log, abs(steps.step))
        return CategoricalDistribution(list(override.sweep_string_iterator()))
    except ValueError as error:
        raise RequestError(f"{override.input_line} cannot be searched: {error}") from None
