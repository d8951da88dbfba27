"""How long a sweep's job has to save."""

import json

from berth.stored.folder import read_record
from berth.stored.journal import read_jobs
from tests.running import SHORT, finish, wait_until

# It is slow from its second rollout, and closes only once the other job has been given up.
SLOW = """
import os, pathlib, time, gymnasium

class Slow(gymnasium.Wrapper):
    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps > 32:
            pathlib.Path(f"gate-{os.getpid()}").touch()
            time.sleep(1)
        return super().step(action)

    def close(self):
        while not pathlib.Path("signalled").exists():
            time.sleep(0.02)
        pathlib.Path(f"closed-{os.getpid()}").touch()
"""


def test_a_job_gets_longer_than_a_single_run_unless_it_sets_its_own_grace(berth):
    (berth.cwd / "slow.py").write_text(SLOW)
    berth.on_node(gpus=2)
    task = (*SHORT, "device=cuda", "device.learner=cpu", "vecenv.n_envs=1", "algo.n_steps=32")
    task += ("env.wrappers=[slow.Slow]", "eval.every=0")
    sweep = berth.start("-m", *task, "checkpoint.grace=auto,8", "hydra.sweep.dir=sweep")
    wait_until(lambda: len(list(berth.cwd.glob("gate-*"))) == 2)
    sweep.terminate()
    wait_until(lambda: read_record(berth.cwd / "sweep/1")["status"] == "stopped")
    wait_until(lambda: read_jobs(berth.cwd / "sweep")[1]["status"] == "stopped")
    (berth.cwd / "signalled").touch()
    finish(sweep, 143)
    saved = [read_record(berth.cwd / "sweep" / job)["saved_timesteps"] for job in "01"]
    assert (saved, len(list(berth.cwd.glob("closed-*")))) == ([32, 32], 1)
    stored = json.loads((berth.cwd / "sweep/0/checkpoints/config.json").read_text())
    assert stored["config"]["checkpoint"]["grace"] == "auto"
