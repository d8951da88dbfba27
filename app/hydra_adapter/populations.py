"""`-m hydra/sweeper=pbt`: read a population from Hydra's sweep syntax, and start or resume it."""

import functools
import logging
import random
import shlex
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from omegaconf import DictConfig

from ..config.changes import check_can_go_on
from ..config.fields import is_under, read
from ..config.resume_overrides import with_resume_overrides
from ..config.rules import checked_config
from ..config.schema import GROUPS, Config
from ..errors import RequestError
from ..stored.folder import check_unused
from ..stored.lock import locked
from ..stored.origin import forget_origin
from ..stored.run_status import run_status
from ..sweeps.executors import Executor
from ..sweeps.generations import Generations, Member, PopulationSettings
from ..sweeps.job import Job
from ..sweeps.population import Population
from ..sweeps.space import Chosen, Space
from ..sweeps.winner import WINNER
from .job_settings import CodeChoice
from .overrides import parse_overrides
from .references import references_in, with_followers
from .request import CommandLine, check_values
from .searches import asked_space, check_scores, parse_space, try_job, tuner_settings
from .stored_jobs import StoredJob
from .sweeps import Composer, Sweep, TrainingTasks, code_of
from .tasks import TrainingTask

log = logging.getLogger(__name__)

_GENERATIONS = 10  # under `every=auto`
_MOST_DRAWS = 100
_TUNABLE = ("algo", "policy", "env", "vecenv.wrappers", "callbacks")


def new_population(command: CommandLine, sweep: Sweep) -> tuple[Generations, TrainingTask]:
    """Check a population and draw its members, with one task as an example. It writes nothing."""
    master, loader = sweep.master, command.hydra.config_loader
    composer = Composer(loader, sweep, TrainingTasks(fresh=False))
    space = asked_space(master, loader, composer)
    for key in (key.lstrip("+") for key in space.searched):
        if key in GROUPS or not is_under(key, _TUNABLE):
            raise RequestError(
                f"A population cannot vary {key}, since its members copy each other. "
                "Give it one value, or start a population for each."
            )
    corners = [try_job(composer, *corner) for corner in space.corners()]
    configs = [corner.config for corner in corners]
    _check_members(configs)
    first, references = configs[0], references_in(corners[0].job.config.thaw())
    settings = _settings(master, configs)
    written = list(space.written)
    state = Generations(settings, written, first.written, references, first.eval.sign, [])
    generator, make_config = random.Random(settings.seed), _config_maker(state, space)
    for number in range(settings.population):
        state.members.append(Member(number, _drawn(space, generator, make_config)))
    return state, corners[0]


def start_population(command: CommandLine, master: DictConfig) -> None:
    """Check a new population, and train it."""
    sweep = Sweep(master, code=code_of(master))
    state, _ = new_population(command, sweep)
    with locked(sweep.folder):
        for folder in (sweep.folder / str(member.number) for member in state.members):
            check_unused(folder)
            forget_origin(folder)
        sweep.save_config()
        _run(state, sweep, master)


def resume_population(
    folder: Path,
    overrides: list[str],
    choice: CodeChoice,
    own: DictConfig,
    master: DictConfig,
    executor: Executor,
) -> None:
    """Go on with the population in a locked folder, whose sweep's config is `own`."""
    state = Generations.read(folder)
    state.values = with_resume_overrides(state.values, parse_overrides(overrides))
    config = checked_config(state.values)
    _check_members([config])
    for member in state.members:
        status = run_status(folder / str(member.number))
        status.check_total(config.total_timesteps, config.total_timesteps)
        if not status.has_reached(config.total_timesteps) and member.copies is None:
            status.check_resumable()
    code = choice.code(folder, folder / "0", state.values, bool(config.snapshot))
    _run(state, Sweep(own, executor, code=code), master)


def _run(state: Generations, sweep: Sweep, master: DictConfig) -> None:
    space = parse_space(state.space)

    def make_job(member: Member, config: Config, until: int | None) -> Job:
        folder, overrides = sweep.folder / str(member.number), space.overrides(member.chosen)
        stored = StoredJob(member.number, overrides, folder, config.written, folder)
        return stored.in_sweep(sweep, master, config, until)

    population = Population(state, space, sweep.folder, _config_maker(state, space), make_job)
    state.write(sweep.folder)
    try:
        sweep.run(population)
    finally:
        log.info("%s", population.summary())
        if (sweep.folder / WINNER).exists():
            experiment = shlex.quote(f"experiment={sweep.folder / WINNER}")
            log.info("To train one run on its schedule: berth %s", experiment)


def _config_maker(state: Generations, space: Space) -> Callable[[Chosen], Config]:
    @functools.lru_cache(4096)
    def checked(*overrides: str) -> Config:
        changes = parse_overrides(list(overrides))
        values = with_followers(state.values, state.references, changes)
        check_can_go_on(state.values, values)
        return check_values(values)

    return lambda chosen: checked(*replace(space, fixed=[]).overrides(chosen))


def _drawn(
    space: Space, generator: random.Random, make_config: Callable[[Chosen], Config]
) -> Chosen:
    """Draw values that go together."""
    for left in reversed(range(_MOST_DRAWS)):
        try:
            make_config(chosen := space.drawn(generator))
            break
        except RequestError:
            if not left:
                raise
    return chosen


def _check_members(configs: list[Config]) -> None:
    check_scores(configs)
    if configs[0].checkpoint.every == 0:
        raise RequestError("A population's members copy checkpoints. Leave checkpoint.every=0 out.")
    if configs[0].schedule:
        raise RequestError("A population finds its own schedule. Leave schedule out.")
    for other in configs[1:]:
        check_can_go_on(configs[0].written, other.written)


def _settings(master: DictConfig, configs: list[Config]) -> PopulationSettings:
    values, total = tuner_settings(master), configs[0].total_timesteps
    rollout = max(config.vecenv.n_envs * config.algo.rollout_steps for config in configs)
    if str(values["every"]).lower() == "auto":
        values["every"] = rollout * max(1, round(total / _GENERATIONS / rollout))
    settings = read(PopulationSettings, values, "hydra.sweeper.")
    if settings.every < rollout:
        raise RequestError(
            f"hydra.sweeper.every={settings.every} is less than one rollout, which has "
            f"{rollout:,} steps. Raise it, or lower algo.n_steps."
        )
    if settings.every >= total:
        raise RequestError(
            f"A generation of {settings.every:,} steps leaves no second one in total_timesteps="
            f"{total}. Raise that, or lower hydra.sweeper.every."
        )
    return settings
