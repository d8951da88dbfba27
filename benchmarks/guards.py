"""The share of training that the engine's guards take, and what annealing costs."""

import argparse
import time
from types import SimpleNamespace
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger

from benchmarks.configs import config_for, plan_for
from benchmarks.workloads import WORKLOADS, Workload
from berth.envs.pool import start_pool
from berth.envs.vecenv import vec_env_over
from berth.jit.program import Backend
from berth.sb3.algorithm import engine_of
from berth.sb3.build import build_model, set_up_torch
from berth.terminal import columns

_A2C = Workload("a2c", "CartPole-v1", 1, 200, 6000, 0, {"ent_coef": 0.01})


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


def measure(workload: Workload, backend: Backend | None, callback: BaseCallback) -> list[float]:
    """Steps a second, and the guards' share of the time."""
    config = config_for(*workload.overrides(), "device=cpu", "vecenv=dummy")
    plan = plan_for(config)
    set_up_torch(plan.learner, plan.expected)
    with start_pool(config, config.vecenv.n_envs) as pool:
        model: Any = build_model(config, vec_env_over(pool, config), "mlp", "cpu", backend)
        model.set_logger(Logger(None, []))
        model.learn(workload.warm_up, callback)
        engine = engine_of(model) or SimpleNamespace(check=None)
        check, spent = engine.check, 0.0

        def timed(**how: bool) -> Any:
            nonlocal spent
            began = time.perf_counter()
            result = check and check(**how)
            spent += time.perf_counter() - began
            return result

        engine.check, first, began = timed, model.num_timesteps, time.perf_counter()
        model.learn(workload.timed, callback, reset_num_timesteps=False)
        seconds = time.perf_counter() - began
    return [(model.num_timesteps - first) / seconds, spent / seconds]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = [["", "steps/s", "guards", "annealed by a callback", "guards", "SB3, annealed"]]
    for name, workload in {"a2c": _A2C, **WORKLOADS}.items():
        if not workload.atari:
            rows.append([name])
            for callback in (Quiet(), Anneal()):
                speed, share = measure(workload, Backend("tape"), callback)
                rows[-1] += [f"{speed:,.0f}", f"{share:.1%}"]
            rows[-1].append(f"{measure(workload, None, Anneal())[0]:,.0f}" if name == "a2c" else "")
    print(columns(rows))


if __name__ == "__main__":
    main()
