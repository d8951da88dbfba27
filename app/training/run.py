"""Start a run: give each process its mask, and only then import torch."""

import contextlib
import functools
import gc
import logging
import traceback
from collections.abc import Iterator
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
from ..errors import BerthError, Stopped, describe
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

log = logging.getLogger(__name__)


def run_training(config: Config, inventory: Inventory, plan: Plan, path: Path) -> float | None:
    """Train in the folder `path`, from its last checkpoint if it has one.

    Returns the final evaluation's mean return.
    """
    log.info("Run folder: %s\n", path)
    checkpoints = Checkpoints(path)
    saved = checkpoints.latest()
    checkpoints.write_config(config.written)
    if saved and config.device.threads is None:  # they change the last bits of results
        threads = saved["conditions"]["device.threads"]
        config = replace(config, device=replace(config.device, threads=threads))
    set_planned_variables(plan.learner.variables)
    code = CodeInUse(path, variables_in(config.written | {"tracker": None}))
    folder = RunFolder.open(path, config.total_timesteps, code.history)

    def last_words(stopped: Stopped) -> None:
        folder.abandon()
        terminal.out.show_cursor()
        log.info("%s The last save is at %s steps.", stopped, f"{folder.record.timesteps:,}")

    stop, cores = GracePeriod(last_words, asked_to_stop.is_set), plan.allocation.cores
    with (
        stop.watching(),
        _undoing_a_failed_extension(folder, config, saved),
        folder.running(list(map(str, plan.allocation.gpus))),
        contextlib.ExitStack() as pools,
        _diagnosing(plan, inventory),
    ):
        folder.write_json("plan.json", plan.as_json(plan.expected))
        detach(path)
        n_envs = config.vecenv.n_envs
        pool = start_pool(config, n_envs, plan.workers, cores=cores, resumes=bool(saved))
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
        context = config, inventory, plan, folder, code, stop, pool, start_eval_pool, saved
        import_and_train(RunContext(*context))
    steps = f"{folder.record.timesteps:,}"
    log.info("Finished %s steps. Saved %s", steps, folder.path / "model.zip")
    return folder.record.eval_return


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
