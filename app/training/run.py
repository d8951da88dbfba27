"""Start a run: give each process its mask, and only then import torch."""

import contextlib
import functools
import gc
import logging
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from .. import terminal
from ..config.schema import Config
from ..config.variables import variables_in
from ..devices.device_plan import Plan
from ..devices.diagnose import diagnose
from ..devices.inventory import Inventory
from ..envs.own_files import OwnFiles
from ..envs.pool import start_pool
from ..envs.protocols import Pool
from ..errors import BerthError, Paused, Stopped, describe
from ..process.importing import keeping_objects
from ..process.output import detach
from ..process.parent import set_planned_variables
from ..process.signals import GracePeriod
from ..snapshots.choice import CodeInUse
from ..stored.checkpoints import Checkpoints, State
from ..stored.folder import RunFolder
from ..stored.lock import asked_to_stop
from ..stored.metrics import cut_metrics
from .context import RunContext
from .repeating import compare_with_original
from .stages import Start, find_start

log = logging.getLogger(__name__)


def run_training(
    config: Config, inventory: Inventory, plan: Plan, path: Path, until: int | None = None
) -> float | None:
    """Train in the folder `path`, from its last checkpoint if it has one.

    With `until` it evaluates, saves and returns at that timestep. Returns the last evaluation's
    `eval.metric`.
    """
    log.info("Run folder: %s\n", path)
    start = find_start(config, path)
    if late := [stage for stage in config.schedule if stage.timesteps >= config.total_timesteps]:
        log.warning(
            "The run ends before its schedule's entry at %s steps.", f"{late[0].timesteps:,}"
        )
    Checkpoints(path).write_config(config.written)
    set_planned_variables(plan.learner.variables)
    code = CodeInUse(path, variables_in(config.written | {"tracker": None}))
    folder = RunFolder.open(path, config.total_timesteps, code.history)
    folder.record = replace(folder.record, metric=config.eval.metric)

    def last_words(stopped: Stopped) -> None:
        folder.abandon()
        terminal.out.show_cursor()
        log.info("%s The last save is at %s steps.", stopped, f"{folder.record.timesteps:,}")

    stop = GracePeriod(last_words, asked_to_stop.is_set)

    def train_from(start: Start, pause_at: int | None) -> None:
        own = _with_earlier_threads(start, folder)
        with _pools(own, plan, resumes=bool(start.checkpoint)) as (pool, eval_pool):
            context = own, inventory, plan, folder, code, stop, pool, eval_pool
            import_and_train(RunContext(*context, start, pause_at, config.written))

    try:
        with (
            stop.watching(),
            _undoing_a_failed_extension(folder, config, start.checkpoint),
            folder.running(list(map(str, plan.allocation.gpus))),
            _diagnosing(plan, inventory),
        ):
            folder.write_json("plan.json", plan.as_json(plan.expected))
            detach(path)
            while start.next_change and start.next_change < (until or config.total_timesteps):
                try:
                    train_from(start, start.next_change)
                    break  # a callback has ended the run, or its last rollout has
                except Paused:
                    start = find_start(config, folder.path)
            else:
                train_from(start, until)
    except Paused:
        log.info("Saved at %s steps, for its next turn.", f"{folder.record.timesteps:,}")
    else:
        steps = f"{folder.record.timesteps:,}"
        log.info("Finished %s steps. Saved %s", steps, folder.path / "model.zip")
        compare_with_original(folder)
    return folder.record.eval_score


def _with_earlier_threads(start: Start, folder: RunFolder) -> Config:
    """The count of threads changes the last bits of results."""
    config, earlier = start.config, start.checkpoint or folder.record.rerun_of
    if config.device.threads is not None or not (earlier and earlier["conditions"]):
        return config
    threads = earlier["conditions"].get("device.threads")
    return replace(config, device=replace(config.device, threads=threads))


@contextlib.contextmanager
def _pools(
    config: Config, plan: Plan, *, resumes: bool
) -> Iterator[tuple[Pool, Callable[[], Pool]]]:
    """Yield the training envs, and a function that starts evaluation's unless it has done so."""
    with contextlib.ExitStack() as pools:
        n_envs, cores = config.vecenv.n_envs, plan.allocation.cores
        pool = start_pool(config, n_envs, plan.workers, cores=cores, resumes=resumes)
        pools.push(pool)

        @functools.cache
        def start_eval_pool() -> Pool:
            workers = plan.eval_workers
            eval_pool = start_pool(config, plan.eval_envs, workers, training=False, cores=cores)
            pools.push(eval_pool)
            return eval_pool

        # Now, so that its worker starts while torch loads. But training's envs must be the first
        # to open any file.
        early = not config.eval.shared and not OwnFiles.of(config).starts
        if plan.eval_envs and plan.evaluator is None and early:
            start_eval_pool()
        yield pool, start_eval_pool


def import_and_train(run: RunContext) -> None:
    """Import torch, which had to wait for this process's mask, and train."""
    with keeping_objects():
        from .assemble import assemble_trainer

    try:
        with assemble_trainer(run) as trainer:
            trainer.train()
    except BaseException:
        gc.unfreeze()  # the traceback holds the envs, and some simulators complain if left at exit
        raise


@contextlib.contextmanager
def _undoing_a_failed_extension(
    folder: RunFolder, config: Config, saved: State | None
) -> Iterator[None]:
    """The record of such a run says that it has finished, so its config and metrics must too."""
    try:
        yield
    except Exception:
        if saved and folder.record.status == "finished":
            with contextlib.suppress(OSError):
                total = {"total_timesteps": folder.record.total_timesteps}
                Checkpoints(folder.path).write_config(config.written | total)
                cut_metrics(folder.path, saved["metrics_size"])
            log.info("The run stays finished, at %s steps.", f"{folder.record.timesteps:,}")
        raise


@contextlib.contextmanager
def _diagnosing(plan: Plan, inventory: Inventory) -> Iterator[None]:
    try:
        yield
    except Stopped:
        raise
    except SystemExit as error:
        where = traceback.format_tb(error.__traceback__)[-1].rstrip()
        raise BerthError(
            f"Training was cut short by sys.exit({error.code!r}) at:\n{where}"
        ) from None
    except Exception as error:
        if not (explanation := diagnose(plan, inventory, describe(error))):
            raise
        log.debug("The failure that the next message explains", exc_info=True)
        kind = type(error) if isinstance(error, BerthError) else BerthError
        raise kind(f"{describe(error)}\n{explanation}") from error
