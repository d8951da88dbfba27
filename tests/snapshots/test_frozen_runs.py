import json

from berth.stored.folder import read_record
from tests.running import SHORT, finish, read_until

ENV = """
from pathlib import Path

import gymnasium as gym
import numpy as np


class Paid(gym.Env):
    observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.float32([0]), {}

    def step(self, action):
        bonus = Path(__file__).with_name("bonus.yaml").read_text()
        return np.float32([0]), REWARD + float(bonus), True, False, {}


REWARD = """


def test_an_edit_reaches_only_what_the_user_types_afterwards(berth):
    def scores(*more):
        said = berth("evaluate", "sweep/1", "--json", *more)
        return json.loads(said.stdout)["mean_return"], said.stderr

    berth.on_node(gpus=1)
    (source := berth.cwd / "paid.py").write_text(f"{ENV}1")
    (bonus := berth.cwd / "bonus.yaml").write_text("0.5")
    jobs = ("seed=1,2", "vecenv=subproc", "vecenv.workers=1", "device=cuda", "device.learner=cpu")
    sweep = berth.start("-m", *SHORT, "env=paid:Paid", *jobs, "hydra.sweep.dir=sweep")
    read_until(sweep, "2 job(s)")
    source.write_text(f"{ENV}2")
    bonus.write_text("0.25")
    finish(sweep)
    first, second = (read_record(berth.cwd / f"sweep/{n}") for n in (0, 1))
    assert (first["eval_return"], second["eval_return"], second["train_return"]) == (1.5,) * 3
    assert first["code_hash"] == second["code_hash"]
    assert list(first["code_files"]) == ["bonus.yaml", "paid.py"]

    score, said = scores()
    assert score == 2.25 and "differs" in said and "paid.py" in said
    further = ("resume", "sweep/0", "total_timesteps=96")
    assert "bonus.yaml, paid.py has changed" in berth(*further, code=2).stderr
    berth(*further, "snapshot=current")
    resumed = read_record(berth.cwd / "sweep/0")
    hashes = [version["code_hash"] for version in resumed["code_history"]]
    assert (resumed["eval_return"], resumed["exact"]) == (2.25, False)
    assert hashes == [first["code_hash"], resumed["code_hash"]] and len(set(hashes)) == 2
    berth("resume", "sweep", "total_timesteps=96", "snapshot=original")
    assert read_record(berth.cwd / "sweep/1")["eval_return"] == 1.5

    source.unlink()
    score, said = scores()
    assert score == 1.5 and "no longer to be found" in said
    [copy] = berth.cwd.glob("sweep/snapshot/*/0/paid.py")
    copy.write_text(f"{ENV}3")
    assert "no longer the code" in berth("evaluate", "sweep/1", code=2).stderr


def test_a_version_is_what_a_run_has_used(berth):
    (berth.cwd / "paid.py").write_text(f"{ENV}1")
    (bonus := berth.cwd / "bonus.yaml").write_text("0.5")
    task = ("env=paid:Paid", "vecenv=dummy", "resume=true")
    berth.train(*task, "hydra.run.dir=runs/first")
    (berth.cwd / "plot.py").write_text("print('no run imports this')")
    berth.train(*task, "hydra.run.dir=runs/second", "seed=1")
    bonus.write_text("9")
    berth.train(*task, "hydra.run.dir=runs/fixed")
    [env] = json.loads(berth("report", "runs", "--json").stdout)["envs"]
    assert [(group["mean"], len(group["runs"])) for group in env["groups"]] == [(10, 1), (1.5, 2)]
    berth.train(*task, "hydra.run.dir=runs/first", "total_timesteps=96")  # as a scheduler would
    again = read_record(berth.cwd / "runs/first")
    assert (again["timesteps"], again["eval_return"], again["exact"]) == (96, 1.5, True)


def test_without_a_snapshot(berth):
    assert "is for `resume`" in berth.train("snapshot=original", code=2).stderr
    assert "whole sweep's" in berth("-m", "snapshot=true,false", code=2).stderr
    berth.train("snapshot=false")
    assert berth.read("run.json")["code_hash"] and not (berth.out / "snapshot").exists()
    further = ("total_timesteps=96", "snapshot=original")
    assert "keeps no copy" in berth("resume", berth.out, *further, code=2).stderr
