"""How long a sweep's job has to save."""

import json

from berth.runs.folder import read_record
from tests.running import SHORT, finish, wait_until

# Its first step lasts until a job with 8 seconds of grace has given up, and a second more.
SLOW = """
import os, pathlib, time
from stable_baselines3.common.callbacks import BaseCallback

class Slow(BaseCallback):
    def _on_step(self):
        if self.n_calls == 1:
            pathlib.Path(f"gate-{os.getpid()}").touch()
            while not pathlib.Path("signalled").exists():
                time.sleep(0.02)
            time.sleep(1)
        return True
"""


def test_a_job_gets_longer_than_a_single_run_unless_it_sets_its_own_grace(berth):
    (berth.cwd / "slow.py").write_text(SLOW)
    berth.on_node(gpus=2)
    task = (*SHORT, "device=cuda", "device.learner=cpu", "vecenv=dummy", "callbacks=[slow.Slow]")
    sweep = berth.start("-m", *task, "checkpoint.grace=auto,8", "hydra.sweep.dir=sweep")
    wait_until(lambda: len(list(berth.cwd.glob("gate-*"))) == 2)
    sweep.terminate()
    wait_until(lambda: read_record(berth.cwd / "sweep/1")["status"] == "stopped")
    (berth.cwd / "signalled").touch()
    finish(sweep, 143)
    saved = [read_record(berth.cwd / "sweep" / job)["saved_timesteps"] for job in "01"]
    assert saved == [32, 0]
    stored = json.loads((berth.cwd / "sweep/0/checkpoints/config.json").read_text())
    assert stored["config"]["checkpoint"]["grace"] == "auto"
