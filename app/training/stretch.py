"""Train one stretch of a run in this process: start its envs, and only then import torch."""

import contextlib
import functools
import gc
import logging
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from ..config.schema import Config, Values
from ..devices.device_plan import Plan
from ..devices.diagnose import diagnose
from ..devices.inventory import Inventory
from ..envs.own_files import OwnFiles
from ..envs.pool import start_pool
from ..envs.protocols import Pool
from ..errors import BerthError, Stopped, describe
from ..process.importing import keeping_objects
from ..process.signals import GracePeriod
from ..snapshots.choice import CodeInUse
from ..stored.folder import RunFolder
from .context import RunContext, Team
from .stages import Start

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stretch:
    """What stays the same from one entry of a schedule to the next."""

    inventory: Inventory
    plan: Plan
    folder: RunFolder
    code: CodeInUse
    stop: GracePeriod
    stored: Values  # the config as the folder has it, with its whole schedule

    def train(self, start: Start, pause_at: int | None, team: Team | None = None) -> None:
        """Train from a start to the run's end, or raise `Paused` from a timestep on."""
        config = _with_earlier_threads(start, self.folder)
        with _pools(config, self.plan, resumes=bool(start.checkpoint)) as pools:
            context = config, self.inventory, self.plan, self.folder, self.code, self.stop, *pools
            import_and_train(RunContext(*context, start, pause_at, self.stored, team))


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
        n_envs, cores = config.vecenv.n_envs // plan.rank.count, plan.allocation.cores
        pool = start_pool(
            config, n_envs, plan.workers, cores=cores, resumes=resumes, rank=plan.rank
        )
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
def diagnosing(
    plan: Plan, inventory: Inventory, explain: Callable[[str], str | None] = lambda _: None
) -> Iterator[None]:
    """Add to an error in the block what the plan, the GPUs or `explain` show of its cause."""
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
        explanation = diagnose(plan, inventory, describe(error)) or explain(describe(error))
        if not explanation:
            raise
        log.debug("The failure that the next message explains", exc_info=True)
        kind = type(error) if isinstance(error, BerthError) else BerthError
        raise kind(f"{describe(error)}\n{explanation}") from error
