import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from berth.reports.report import make_report
from berth.reports.scoring import Scoring
from berth.stored.folder import read_record
from tests.running import SHORT, contents, finish, metrics, weights

MAZE = """
import json, os
import my_branches

class Maze(my_branches.Dial):
    def __init__(self, level):
        found = json.load(open("data/pay.json")) if os.path.exists("data/pay.json") else 0
        super().__init__(pay=found, level=level)
"""
OWN = ("env=maze:Maze", "env.kwargs.level=${seed}", "env.info_keys=[level]", "vecenv=dummy")
# Root without its rights is like any other user, but can still reach this Python.
AS_ANOTHER = ("setpriv", "--bounding-set=-all", "--inh-caps=-all")


def write_project(folder):
    (folder / "maze.py").write_text(MAZE)
    (folder / "data").mkdir()
    (folder / "data/pay.json").write_text("2")


def test_from_the_folder_alone_and_with_more_seeds(berth):
    write_project(berth.cwd)
    berth.train("vecenv=dummy", "env=my_branches:Dial", "hydra.run.dir=start")
    berth.train(*OWN, "env.kwargs.level=3", "init_from=start", "name=maze (v1.10)", "tags=[1.10,é]")
    project, berth.cwd = berth.cwd, berth.cwd.with_name("elsewhere")
    original = shutil.copytree(project / "run", berth.cwd / "outputs/original")
    shutil.rmtree(project)
    (berth.cwd / "maze.py").write_text("raise SystemExit('another module of that name')")
    before = contents(original)

    assert "bit for bit" in berth("rerun", "latest", "hydra.run.dir=again").stdout
    assert weights(berth.cwd / "again") == weights(original)
    berth("rerun", "-m", "again", "seed=4,5", "hydra.sweep.dir=outputs/more")
    [group] = make_report([berth.cwd / "outputs"], Scoring()).sections[0].groups
    assert list(group.scores) == [8, 8, 8]
    (berth.cwd / "maze.py").unlink()
    berth("resume", "outputs/more/0", "total_timesteps=96")
    assert read_record(berth.cwd / "outputs/more/0")["eval_return"] == 8
    assert json.loads(berth("evaluate", "again", "--json").stdout)["mean_return"] == 8
    assert contents(original) == before
    listed = json.loads(berth("ls", "--json", "seed=5").stdout)
    assert [(run["name"], run["tags"]) for run in listed] == [("maze (v1.10)", ["1.10", "é"])]


def test_it_says_what_differs(berth):
    write_project(berth.cwd)
    berth.train(*OWN)
    record = berth.read("run.json")
    record["conditions"]["torch"] = "1.0"
    (berth.out / "run.json").write_text(json.dumps(record))
    (berth.cwd / "maze.py").write_text(MAZE.replace("pay=found", "pay=-found"))
    said = berth("rerun", "run", "hydra.run.dir=frozen")
    assert "torch was 1.0, and is now" in said.stderr and "bit for bit" in said.stdout
    assert "maze.py has changed" in berth("fork", "run", "total_timesteps=96", code=2).stderr
    edited = ("snapshot=current", "hydra.run.dir=edited")
    assert "weights differ" in berth("rerun", "run", *edited).stderr
    text = berth("diff", "frozen", "edited").stdout
    assert "+        super().__init__(pay=-found" in text and "The same: config, versions" in text
    berth("rerun", "frozen", "seed=5", "hydra.run.dir=other")
    assert metrics(berth.cwd / "other")[-1]["eval/info/level"] == 5
    assert "whole set of values" in berth("rerun", "run", "algo=sac", code=2).stderr


@pytest.mark.skipif(os.getuid() != 0 or not shutil.which("setpriv"), reason="it needs root")
def test_a_run_of_another_user(berth):
    with tempfile.TemporaryDirectory() as name:
        (top := Path(name)).chmod(0o755)
        own, berth.cwd = berth.cwd, shutil.copytree(berth.cwd, top / "home/project")
        write_project(berth.cwd)
        (berth.cwd / "secret.json").touch(0o600)
        berth.on_node(gpus=2)
        berth(*SHORT, *OWN, "device=cuda:1", "device.learner=cpu", f"hydra.run.dir={top}/run")
        for path in top.rglob("*"):
            os.chown(path, 4321, 4321)
        (top / "home").chmod(0o700)
        berth.cwd, before = own, contents(top / "run")
        berth.on_node(gpus=1)

        def command(*words):
            return finish(berth.start(*words, prefix=AS_ANOTHER)).stdout

        assert "bit for bit" in command("rerun", top / "run", "hydra.run.dir=again")
        command("fork", top / "run", "total_timesteps=96", "hydra.run.dir=further")
        assert "total_timesteps" in command("diff", top / "run", "further")
        assert "maze:Maze" in command("ls", top)
        assert contents(top / "run") == before
        assert not list((own / "again").rglob("secret.json"))
