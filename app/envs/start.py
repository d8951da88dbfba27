"""Start a pool of envs: in worker processes if the plan has any, else in this one."""

from collections.abc import Sequence

from app.config.schema import Config
from app.devices.plan import ProcessPlan
from app.envs.local import LocalPool
from app.envs.pool import Pool
from app.envs.recipe import Recipe
from app.envs.workers import WorkerPool


def start_pool(
    config: Config,
    n_envs: int,
    workers: Sequence[ProcessPlan] = (),
    *,
    training: bool = True,
    cores: int = 1,
) -> Pool:
    kept = training and config.checkpoint.every != 0
    evaluation = "periodic evaluation" if config.eval.every else "evaluation"
    recipe = Recipe(
        config.env,
        config.seed,
        replay_steps=config.checkpoint.replay_steps if kept else 0,
        vecenv=config.vecenv.name,
        threads=min(n_envs, config.vecenv.workers or cores),
        masks=config.algo.name == "maskable_ppo",
        purpose="training" if training else evaluation,
    )
    if workers:
        return WorkerPool(recipe, workers, config.vecenv.step_timeout, config.vecenv.restarts)
    return LocalPool(recipe, n_envs)
