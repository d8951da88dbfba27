"""Whatever a user sets under `hydra` is honoured, or refused by name."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins

from berth.cli import plan, train
from berth.errors import RequestError
from berth.hydra_adapter.job_settings import kept_variables
from berth.hydra_adapter.request import CommandLine
from berth.hydra_adapter.sweeps import Sweep, grid_jobs
from berth.reports.report import make_report
from berth.reports.scoring import Scoring
from berth.stored.checkpoints import Checkpoints
from tests.running import ROOT, SHORT

SPIES = """
import os
from hydra.experimental.callback import Callback
from stable_baselines3.common.callbacks import BaseCallback

class Note(BaseCallback):
    def __init__(self, path):
        super().__init__()
        self.path = path
    def _on_training_start(self):
        with open(self.path, "a") as file:
            print(os.environ.get("LEVEL"), os.environ["MKL_NUM_THREADS"], os.getcwd(), file=file)
    def _on_step(self):
        return True
"""
HOOKS = """
from hydra.experimental.callback import Callback

class Hook(Callback):
    def on_multirun_start(self, config, **_):
        print("the sweep starts")
    def on_job_end(self, config, job_return, **_):
        with open(f"{config.hydra.runtime.output_dir}/hooks.txt", "a") as file:
            print("ended", file=file)
"""
EXPERIMENT = """
callbacks: [{spies.Note: {path: "${hydra:runtime.output_dir}/notes.txt"}}]
hydra:
  output_subdir: null
  job: {env_set: {LEVEL: "level${seed}", MKL_NUM_THREADS: "3"}}
  callbacks: {hook: {_target_: hooks.Hook}}
"""


@pytest.fixture
def spied(berth):
    for name, text in {"spies.py": SPIES, "hooks.py": HOOKS, "spied.yaml": EXPERIMENT}.items():
        (berth.cwd / name).write_text(text)
    return (*SHORT, "experiment=spied.yaml")


def lines(folder, name):
    return (folder / name).read_text().splitlines()


def test_a_run_keeps_its_settings_and_finds_its_folder_after_a_move(berth, spied):
    shutil.copy(ROOT / "tests/fixtures/format-1-sweep/0/model.zip", berth.cwd / "start.zip")
    command = (*spied, "hydra.job.chdir=true", "init_from=start.zip", "resume=true")
    berth(*command, "hydra.run.dir=first")
    moved = (berth.cwd / "first").rename(berth.cwd / "moved")
    berth("resume", moved, "total_timesteps=96")
    berth(*command, "hydra.run.dir=moved", "total_timesteps=128")
    places = (berth.cwd / "first", moved, moved)
    assert lines(moved, "notes.txt") == [f"level0 3 {place}" for place in places]
    assert lines(moved, "hooks.txt") == ["ended"] * 3
    assert kept_variables(moved, Checkpoints(moved).read_config())["LEVEL"] == "level0"


def test_a_sweeps_jobs_keep_their_settings_and_are_reported_together(berth, spied):
    berth("-m", *spied, "seed=1,2", "hydra.sweep.dir=first")
    [section] = make_report([berth.cwd / "first"], Scoring()).sections
    assert [len(group.runs) for group in section.groups] == [2]
    moved = (berth.cwd / "first").rename(berth.cwd / "moved")
    assert "the sweep starts" in berth("resume", moved, "total_timesteps=96").stdout
    for job, seed in enumerate((1, 2)):
        assert lines(moved / str(job), "notes.txt") == [f"level{seed} 3 {berth.cwd}"] * 2
        assert lines(moved / str(job), "hooks.txt") == ["ended"] * 2


def test_a_search_honours_them_too(berth, spied):
    search = ("hydra/sweeper=optuna", "hydra.sweeper.n_trials=1", "algo.gamma=interval(0.5,1)")
    assert "the sweep starts" in berth("-m", *spied, *search, "hydra.sweep.dir=run").stdout
    assert lines(berth.out / "0", "notes.txt") == [f"level0 3 {berth.cwd}"]
    assert lines(berth.out / "0", "hooks.txt") == ["ended"]
    assert " ${hydra:runtime.output_dir}/notes.txt" in (berth.out / "best.yaml").read_text()


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return tmp_path


def jobs_of(*overrides):
    command = CommandLine(overrides)
    return [job.task.config for job in grid_jobs(command, Sweep(command.compose_sweep()))]


@pytest.mark.parametrize(
    ("swept", "key"),
    [("++env.kwargs.a", "env.kwargs.a"), ("+env.kwargs.a", "env.kwargs.a"), ("seed", "seed")],
)
def test_an_interpolation_follows_a_swept_key(here, swept, key):
    jobs = jobs_of(f"{swept}=1,2", f"++env.kwargs.b=x${{{key}}}")
    assert [job.env.kwargs["b"] for job in jobs] == ["x1", "x2"]


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("hydra: {launcher: {gpus: [2]}}", "hydra.launcher.gpus"),
        ("defaults: [override /hydra/launcher: slurm]", "hydra.launcher._scheduler_"),
        ("hydra: {sweeper: {params: {seed: '1,2'}}}", "hydra.sweeper.params.seed"),
        ("hydra: {callbacks: {hook: {_target_: a.B}}}", "hydra.callbacks.hook._target_"),
    ],
)
@pytest.mark.slow
def test_a_swept_file_cannot_set_what_is_the_whole_sweeps(here, text, key):
    Path("left.yaml").write_text("seed: 1")
    Path("right.yaml").write_text(text)
    with pytest.raises(RequestError, match=f"right.yaml.*{key} is the whole sweep's"):
        jobs_of("experiment=left.yaml,right.yaml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hydra.sweeper.params: {seed: '1,2', +env.kwargs.b: 'x${seed}'}", "b outside params"),
        ("hydra.launcher.jobs_per_gpu: 0", "jobs_per_gpu is set in mine.yaml"),
    ],
)
def test_a_sweeps_own_keys_are_refused_by_name(here, text, message):
    Path("mine.yaml").write_text(text)
    with pytest.raises(RequestError, match=message):
        plan.main(["-m", "experiment=mine.yaml"])


def test_an_experiment_file_can_ask_for_a_sweep(here, capsys):
    Path("many.yaml").write_text("hydra: {mode: MULTIRUN, sweeper: {params: {seed: '1,2'}}}")
    for typed, count in (([], 2), (["algo.gamma=0.5,0.9"], 4)):
        plan.main(["--json", "experiment=many.yaml", *typed])
        assert len(json.loads(capsys.readouterr().out)["jobs"]) == count
    with pytest.raises(RequestError, match=r"Job 0 \(seed=1"):
        train.main(["experiment=many.yaml", "algo.gamma=9"])


def test_only_the_sweeps_folder_is_blamed_on_hydra_sweep_dir(here):
    Path("taken").write_text("")
    with pytest.raises(RequestError, match=r"Check hydra\.sweep\.dir"):
        train.main(["-m", "hydra.sweep.dir=taken/sweep"])
    with pytest.raises(OSError, match="too long"):
        train.main(["-m", f"init_from={'x' * 300}"])


@dataclass
class Theirs:
    _target_: str = "hydra_plugins.theirs.Plugin"


@pytest.mark.parametrize(("group", "name"), [("sweeper", "optuna"), ("launcher", "ray")])
def test_hydras_own_plugins_do_not_displace_ours(group, name):
    Plugins.instance()
    ConfigStore.instance().store(name, Theirs, f"hydra/{group}")  # as they do, once installed
    master = CommandLine([f"hydra/{group}={name}"]).compose_sweep()
    assert "theirs" not in master.hydra[group]._target_
