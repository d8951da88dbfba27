"""The share of training that the engine's guards take, and what annealing costs."""

import argparse
import time
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger

from benchmarks.configs import config_for, plan_for
from benchmarks.workloads import WORKLOADS, Timesteps, Workload
from berth.envs.pool import start_pool
from berth.envs.vecenv import vec_env_over
from berth.jit.program import Backend
from berth.sb3.algorithm import engine_of
from berth.sb3.build import build_model, set_up_torch
from berth.terminal import columns

_A2C = Workload("a2c", "CartPole-v1", 1, Timesteps(200, 6000), {"ent_coef": 0.01})


class Quiet(BaseCallback):
    """As in a run with no callback of the user's."""

    reads_locals = False

    def _on_step(self) -> bool:
        return True


class Anneal(BaseCallback):
    def _on_step(self) -> bool:
        model: Any = self.model
        model.gamma -= 1e-9
        if isinstance(getattr(model, "ent_coef", None), float):
            model.ent_coef = 0.01 * model._current_progress_remaining
        return True


def measure(workload: Workload, callback: BaseCallback) -> list[float]:
    """Steps a second, and the guards' share of the time."""
    config = config_for(*workload.overrides(), "device=cpu", "vecenv=dummy")
    plan = plan_for(config)
    set_up_torch(plan.learner, plan.expected)
    with start_pool(config, config.vecenv.n_envs) as pool:
        model: Any = build_model(
            config, vec_env_over(pool, config), "mlp", "cpu", Backend("native")
        )
        model.set_logger(Logger(None, []))
        model.learn(workload.steps.warm_up, callback)
        engine: Any = engine_of(model)
        check, spent = engine.check, 0.0

        def timed(**how: bool) -> Any:
            nonlocal spent
            began = time.perf_counter()
            result = check(**how)
            spent += time.perf_counter() - began
            return result

        engine.check, first, began = timed, model.num_timesteps, time.perf_counter()
        model.learn(workload.steps.slow, callback, reset_num_timesteps=False)
        seconds = time.perf_counter() - began
    return [(model.num_timesteps - first) / seconds, spent / seconds]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = [["", "guards", "with a callback that anneals", "its share of the speed without"]]
    for name, workload in {"a2c": _A2C, **WORKLOADS}.items():
        if not workload.atari:
            speed, share = measure(workload, Quiet())
            annealed_speed, annealed_share = measure(workload, Anneal())
            kept = annealed_speed / speed
            rows.append([name, f"{share:.1%}", f"{annealed_share:.1%}", f"{kept:.0%}"])
    print(columns(rows))


if __name__ == "__main__":
    main()
