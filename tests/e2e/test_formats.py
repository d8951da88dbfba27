"""What releases 0.1.0 and 0.2.0 stored must go on opening. Never write these fixtures again."""

import csv
import json
import pickle
import shutil

import pytest

from berth import Run
from berth.stored.folder import read_record
from berth.stored.journal import read_jobs
from berth.sweeps.search import open_study
from tests.running import ROOT, metrics, weights


@pytest.fixture
def stored(berth):
    def copy(name):
        return shutil.copytree(ROOT / "tests/fixtures" / name, berth.cwd / "stored")

    return copy


def assert_scores_as_it_did(berth, run):
    own_episodes = f"seed={Run(run).config.seed}"
    score = json.loads(berth("evaluate", "--json", run, own_episodes).stdout)["mean_return"]
    assert score == pytest.approx(read_record(run)["eval_return"], rel=1e-4)


def reported(berth, folder):
    """The status of each run in the report."""
    berth("report", folder)
    rows = csv.DictReader((folder / "report.csv").read_text(encoding="utf-8-sig").splitlines())
    return sorted(row["status"] for row in rows if row["row"] == "run")


@pytest.mark.parametrize(
    ("name", "steps", "updates"), [("format-1", 240, 100), ("format-1-td3", 260, 200)]
)
def test_a_finished_off_policy_run_with_normalisation(berth, stored, name, steps, updates):
    run = stored(name)
    before = metrics(run)
    assert_scores_as_it_did(berth, run)
    assert reported(berth, run) == ["finished"]
    assert f"from {steps} steps" in berth("resume", run, "total_timesteps=300").stdout
    assert metrics(run)[: len(before)] == before
    assert (read_record(run)["timesteps"], metrics(run)[-2]["train/n_updates"]) == (300, updates)


def test_a_sweep_that_was_stopped_half_way(berth, stored):
    sweep = stored("format-1-sweep")
    finished = weights(sweep / "0")
    assert_scores_as_it_did(berth, sweep / "0")
    assert reported(berth, sweep) == ["cancelled", "finished", "stopped"]
    berth("resume", sweep)
    assert [job["status"] for job in read_jobs(sweep)] == ["finished"] * 3
    assert weights(sweep / "0") == finished
    assert "from 3,584 steps" in (sweep / "1/output.log").read_text()
    steps = [[row["timesteps"] for row in metrics(sweep / job)] for job in "012"]
    assert steps[0] == steps[1] == steps[2]


def test_a_search(berth, stored):
    search = stored("format-1-search")
    drawn = [(trial.params, trial.value) for trial in open_study(search).trials]
    assert_scores_as_it_did(berth, search / "1")
    assert reported(berth, search) == ["finished"] * 2
    berth("resume", search, "hydra.sweeper.n_trials=3")
    trials = open_study(search).trials
    assert [(trial.params, trial.value) for trial in trials[:2]] == drawn
    assert [trial.state.name for trial in trials] == ["COMPLETE"] * 3


def test_a_run_of_0_2_0_with_its_own_code_and_state(berth, stored):
    run = stored("format-1-own-code")
    [course] = run.glob("snapshot/*/0/course.py")
    (berth.cwd / "course.py").write_text(f"{course.read_text()}# an edit\n")
    assert reported(berth, run) == ["finished"]  # in the place of the report that 0.2.0 wrote
    further = ("resume", run, "total_timesteps=96", "checkpoint.replay=true")
    assert "course.py has changed" in berth(*further, code=2).stderr
    assert "fresh episodes" not in berth(*further, "snapshot=original").stderr
    rows = [row for row in metrics(run) if "recent" in row]
    assert [row["recent"] for row in rows] == [2, 5, 8, 11]
    assert rows[-1]["rollout/ep_rew_mean"] == pytest.approx(13.0)
    record = read_record(run)
    assert (record["format"], [each["code_hash"] for each in record["code_history"]]) == (
        2,
        [course.parents[1].name],
    )
    frozen, now = weights(ROOT / "tests/fixtures/format-1-own-code"), weights(run)
    assert [name for name in now if now[name] == frozen[name] and "value" in name] == [
        "value_net.weight",
        "value_net.bias",
    ]


def test_a_simulators_run_of_0_2_0_keeps_its_curriculum_and_statistics(berth, stored):
    run = stored("format-1-simulator")
    berth("resume", run, "total_timesteps=64")
    rows = [row for row in metrics(run) if "env/steps" in row]
    assert [row["env/steps"] for row in rows] == [2.5, 6.5, 10.5, 14.5]  # means of four steps
    statistics = pickle.loads((run / "vecnormalize.pkl").read_bytes()).obs_rms
    assert statistics.count == pytest.approx(64 + 2 * 4, abs=0.01)  # each start adds a reset
