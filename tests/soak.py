"""Kill a run at seeded random moments and resume it, then compare it with one that was left alone.

Usage: python -m tests.soak [KILLS] [RANKS]
"""

import collections
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from berth.stored.checkpoints import Checkpoints
from tests.running import ROOT, timeless, weights

STEPS_A_KILL = 300
RUN = (
    "algo=sac env=Pendulum-v1 device=cpu vecenv=subproc vecenv.n_envs=2 env.normalize=true "
    "policy.net_arch=[32] algo.batch_size=32 algo.buffer_size=5000 algo.learning_rate=lin_1e-3 "
    "checkpoint.every=70 eval.every=500 eval.episodes=2 eval.max_steps=50"
)
MOMENTS = ("training", "a checkpoint", "model.zip", "training", "start-up", "SIGTERM")


def start_afresh(*arguments):
    command = [sys.executable, "-m", "app", *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL, start_new_session=True)


def other_ranks(pid):
    children = psutil.Process(pid).children()
    return [each.pid for each in children if re.fullmatch(r"berth rank \d+", each.cmdline()[-1])]


def soak(kills, scratch, seed=0, start=start_afresh, start_up_seconds=1.5, ranks=1):
    """Returns how many kills fell at each kind of moment."""
    chance, total = random.Random(seed), (kills + 2) * STEPS_A_KILL
    calm, stormy = scratch / "calm", scratch / "stormy"

    def go_on(folder):
        if Checkpoints(folder).read_config():
            return start("resume", folder)
        sizes = [f"device.count={ranks}", f"vecenv.n_envs={max(2, ranks)}"]
        return start(*RUN.split(), *sizes, f"total_timesteps={total}", f"hydra.run.dir={folder}")

    def saved():
        return max((int(path.stem) for path in Checkpoints(stormy).files()), default=0)

    def wait_for(condition):
        while not condition():
            assert process.poll() is None, "the run ended before it could be killed"
            time.sleep(0.0002)

    assert go_on(calm).wait() == 0
    fell = collections.Counter()
    for kill in range(kills):
        moment, process = MOMENTS[kill % len(MOMENTS)], go_on(stormy)
        if moment == "start-up":
            time.sleep(chance.uniform(0, start_up_seconds))
        else:
            target = max(saved() + 1, (kill + chance.random()) * STEPS_A_KILL)
            wait_for(lambda: saved() >= target)  # noqa: B023
            if moment == "a checkpoint":
                wait_for(lambda: any(stormy.glob("checkpoints/.*.partial")))
            elif moment == "model.zip":
                wait_for((stormy / ".model.zip.partial").exists)
            else:
                time.sleep(chance.uniform(0, 0.05))
        others = other_ranks(process.pid) if ranks > 1 and moment != "SIGTERM" else []
        victim = [process.pid, *others][(kill + kill // len(MOMENTS) + 1) % (1 + len(others))]
        os.killpg(victim, signal.SIGTERM if moment == "SIGTERM" else signal.SIGKILL)
        codes = (-signal.SIGKILL, 128 + signal.SIGTERM) if victim == process.pid else (1,)
        assert process.wait(60) in codes
        fell[moment if victim == process.pid else f"{moment}, in another rank"] += 1
    assert go_on(stormy).wait() == 0
    assert weights(stormy) == weights(calm)
    assert weights(stormy / "best") == weights(calm / "best")
    assert timeless(stormy) == timeless(calm)
    return fell


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        counts = soak(
            int(sys.argv[1]) if sys.argv[1:] else 100,
            Path(name),
            ranks=int(sys.argv[2]) if sys.argv[2:] else 1,
        )
    print(f"Bit-identical weights, best policy and metrics after these kills: {dict(counts)}")
