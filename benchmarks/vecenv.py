"""Step 8 envs with random actions through SB3's vec-envs and through ours."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable

import gymnasium as gym
import numpy as np
import psutil
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from benchmarks.configs import config_for, plan_for
from berth.config.dotted import locate
from berth.config.registry import check_env_id
from berth.config.schema import Config
from berth.devices.gpu import MIB
from berth.envs.api import Env
from berth.envs.pool import start_pool
from berth.envs.vecenv import PooledVecEnv
from berth.terminal import columns

N_ENVS = 8
WORKLOADS = {
    "CartPole": ["env=CartPole-v1"],
    "HalfCheetah": ["env=HalfCheetah-v5"],
    "Pong": [
        "env=ALE/Pong-v5",
        "env.kwargs.frameskip=1",
        "env.wrappers=[gymnasium.wrappers.AtariPreprocessing]",
    ],
}


def stock_env(config: Config) -> Env:
    """As SB3's `make_vec_env` makes each."""
    check_env_id(config.env.id)
    env: Env = Monitor(gym.make(config.env.id, **config.env.kwargs))
    for name, arguments in config.env.wrappers:
        env = locate(name, "env.wrappers")(env, **arguments)
    return env


def ours(config: Config, with_workers: bool) -> VecEnv:
    workers = plan_for(config).workers if with_workers else ()
    return PooledVecEnv(start_pool(config, N_ENVS, workers))


def steps_per_second(envs: VecEnv, seconds: float) -> float:
    batches = [np.array([envs.action_space.sample() for _ in range(N_ENVS)]) for _ in range(64)]
    steps, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        for actions in batches:
            envs.step(actions)
        steps += len(batches) * N_ENVS
    return steps / elapsed


def worker_memory(envs: VecEnv) -> str:
    if isinstance(envs, SubprocVecEnv):
        pids = [process.pid for process in envs.processes]
    else:
        assert isinstance(envs, PooledVecEnv)
        pids = [seen.pid for seen in envs.pool.observe().values()]
    used = [psutil.Process(pid).memory_full_info() for pid in pids]
    return f"{max(u.uss for u in used) / MIB:.0f} ({max(u.rss for u in used) / MIB:.0f})"


def compare(name: str, seconds: float, rounds: int) -> list[list[str]]:
    config = config_for(*WORKLOADS[name], "vecenv=subproc", f"vecenv.n_envs={N_ENVS}")
    factories: list[Callable[[], Env]] = [functools.partial(stock_env, config)] * N_ENVS
    makers: dict[str, Callable[[], VecEnv]] = {
        "SB3 SubprocVecEnv": lambda: SubprocVecEnv(factories),
        "SB3 DummyVecEnv": lambda: DummyVecEnv(factories),
        "berth dummy": lambda: ours(config, with_workers=False),
        "berth subproc": lambda: ours(config, with_workers=True),
    }
    started, ready = {}, {}
    for kind, make in makers.items():
        start = time.perf_counter()
        started[kind] = make()
        started[kind].reset()
        ready[kind] = time.perf_counter() - start
    # Taking turns spreads the machine's noise over all of them.
    trials = [[steps_per_second(envs, seconds) for envs in started.values()] for _ in range(rounds)]
    speeds = list(map(statistics.median, zip(*trials, strict=True)))
    rows = []
    for (kind, envs), speed in zip(started.items(), speeds, strict=True):
        memory = worker_memory(envs) if "subproc" in kind.lower() else ""
        ratio = f"{speed / speeds[0]:.1f}x"
        rows.append([name, kind, f"{speed:,.0f}", ratio, f"{ready[kind]:.2f}", memory])
        envs.close()
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=0.5)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    rows = [["env", "vec-env", "steps/s", "ratio", "ready, s", "MiB a worker: own (resident)"]]
    for name in args.workloads:
        rows += compare(name, args.seconds, args.rounds)
    print(columns(rows))


if __name__ == "__main__":
    main()
