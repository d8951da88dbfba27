"""One training job: give each process its mask, and only then import torch."""

import contextlib
import logging
from pathlib import Path
from typing import Any

from app.config.schema import Config
from app.devices import process
from app.devices.inventory import Inventory
from app.devices.planner import explain_exclusive, make_plan
from app.envs.pools import Pool, start_pool
from app.errors import describe
from app.runs.folder import RunFolder
from app.runs.record import RunRecord
from app.runs.signals import StopRequest

log = logging.getLogger(__name__)


def run(config: Config, values: dict[str, Any], inventory: Inventory, path: Path) -> float | None:
    """Train into the folder `path`, and return the final evaluation's mean return."""
    plan = make_plan(config, inventory)
    process.adopt(plan.learner.variables)
    folder = RunFolder(path, RunRecord(total_timesteps=config.total_timesteps))
    stop = StopRequest()
    log.info("Run folder: %s\n", path)
    with stop.listening(), folder.running(), contextlib.ExitStack() as stack:

        def start(n_envs: int, workers: Any) -> Pool:
            pool = start_pool(config.env, n_envs, config.seed, workers)
            stack.callback(pool.close)
            return pool

        folder.write_json("plan.json", plan.as_json())
        try:
            pool = start(config.vecenv.n_envs, plan.workers)
            eval_pool = None
            if plan.eval_envs and plan.evaluator is None:
                eval_pool = start(plan.eval_envs, [plan.eval_worker] if plan.eval_worker else [])

            import_and_train(config, values, inventory, folder, stop, pool, eval_pool)
        except Exception as error:
            if explanation := explain_exclusive(plan, describe(error)):
                log.error("%s", explanation)
            raise
    log.info("Finished %s steps. Saved %s", f"{folder.record.timesteps:,}", path / "model.zip")
    return folder.record.eval_return


def import_and_train(*arguments: Any) -> None:
    from app.training.run import train

    train(*arguments)
