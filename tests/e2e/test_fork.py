import json
import shutil
from pathlib import Path

import pytest

from berth.config.changes import check_can_go_on
from berth.config.resume_overrides import overridden
from berth.errors import RequestError
from berth.hydra_adapter.request import CommandLine, check_request
from berth.reports.report import make_report
from berth.reports.scoring import Scoring
from berth.stored.folder import read_record
from tests.reports.written_runs import POLE, SWING, config_of
from tests.running import ROOT, contents, metrics, weights

DIAL = ("env=my_branches:Dial", "vecenv=dummy", "env.info_keys=[wind,resets,level,rival]")


def notes(run):
    return list(map(json.loads, (run / "logs/notes.jsonl").read_text().splitlines()))


def last(run, name):
    return [row[name] for row in metrics(run) if name in row][-1]


def test_a_fork_goes_on_exactly_and_a_schedule_replays_it(berth):
    berth.train(
        "env.normalize=true", "total_timesteps=128", "checkpoint.every=32", "checkpoint.keep=9"
    )
    before = contents(berth.out)
    berth("fork", "run", "model=64", "hydra.run.dir=same")
    assert weights(berth.cwd / "same") == weights(berth.out)
    changes = {"algo.learning_rate": 0.01, "algo.gamma": 0.5, "algo.n_steps": 32}
    berth("fork", "run", "model=64", *(f"{k}={v}" for k, v in changes.items()), "hydra.run.dir=new")
    new = berth.cwd / "new"
    parent = read_record(new)["parent"]
    assert (parent["path"], parent["timesteps"], parent["changes"]) == (str(berth.out), 64, changes)
    assert last(new, "train/learning_rate") == 0.01 and metrics(new)[0]["timesteps"] == 128
    assert contents(berth.out) == before
    entry = "{timesteps: 64, algo.learning_rate: 0.01, algo: {gamma: 0.5, n_steps: 32}}"
    berth("rerun", "run", f"schedule=[{entry}]", "hydra.run.dir=scheduled")
    assert weights(berth.cwd / "scheduled") == weights(new) != weights(berth.out)
    assert "only at 32, 64, 96, 128" in berth("fork", "run", "model=65", code=2).stderr
    assert "larger total_timesteps" in berth("fork", "run", code=2).stderr
    shutil.rmtree(berth.out)
    assert "bit for bit" in berth("rerun", "new", "hydra.run.dir=again").stdout


def test_no_restored_state_undoes_a_new_value(berth):
    sac = ("algo=sac", "algo.ent_coef=0.1", "algo.learning_starts=8", "algo.batch_size=2")
    usual = ("policy.net_arch=[8]", "total_timesteps=24", "eval.episodes=1", "hydra.run.dir=run")
    noting = "callbacks=[{my_branches.Killed: {at: -1}},my_branches.Notes,my_branches.Derived]"
    berth(*DIAL, *sac, *usual, "env.kwargs.level=${seed}", noting)
    before, end = contents(berth.out), notes(berth.out)[-1]
    new = ("algo.ent_coef=0.5", "algo.learning_rate=0.002", "policy.optimizer_kwargs.eps=0.01")
    envs = ("env.kwargs.pay=3", "env.kwargs.wind=100", "seed=7")
    new += ("algo.gamma=0.75", "algo.batch_size=1", "algo.tau=0.5")
    noting = "callbacks=[{my_branches.Notes: {label: b, stride: 10}},my_branches.Derived]"
    said = berth("fork", "run", *new, *envs, noting, "total_timesteps=48", "hydra.run.dir=new")
    fork = berth.cwd / "new"
    first = notes(fork)[0]
    assert (first["timesteps"], first["rows"], first["updates"]) == (24, 24, end["updates"] + 1)
    assert (first["lr"], first["eps"], first["entropy"]) == (0.002, 0.01, 0.5)
    assert (first["label"], first["count"]) == ("b", end["count"] + 10)
    assert (last(fork, "eval/mean_reward"), last(fork, "eval/info/level")) == (12, 7)
    assert last(fork, "lag") == 2 + 1
    assert "Derived.inverse was set in training" in said.stderr
    # The mean is over the parent's six episodes too.
    wind, resets = (last(fork, f"rollout/info/{name}") for name in ("wind", "resets"))
    assert wind > 50 and resets > 6 and last(fork, "rollout/ep_rew_mean") == 8
    assert contents(berth.out) == before and (fork / "logs/last.txt").exists()
    assert "exactly" in berth("resume", "new", "total_timesteps=64").stdout
    derived = {name: last(fork, name) for name in ("horizon", "began", "steps", "stage", "friends")}
    assert derived == {"horizon": 4, "began": 0, "steps": 64, "stage": 3, "friends": 2}
    assert "began with total_timesteps=48" in berth("rerun", "new").stderr


def test_reports_count_forks_of_one_run_once(berth):
    berth.train("-m", "seed=1,2", "eval.every=32", "hydra.sweep.dir=all/roots")
    further = ("algo.learning_rate=0.01", "total_timesteps=96")
    berth("fork", "-m", "all/roots/0", *further, "seed=5", "hydra.sweep.dir=all/forks")
    berth("resume", "all/forks", "seed=6")
    berth("fork", "all/roots/1", *further, "hydra.run.dir=all/other")
    forks = [berth.cwd / f"all/forks/{number}" for number in (0, 1)]
    assert weights(forks[0]) != weights(forks[1])
    assert read_record(forks[1])["parent"]["changes"]["seed"] == 6
    report = make_report([berth.cwd / "all"], Scoring())
    [forked] = (group for group in report.sections[0].groups if "forked=64" in group.label)
    assert sorted(run.name for run in forked.finished) == ["forks/0", "other"]
    assert any("not independent" in notice and "forks/1" in notice for notice in report.notices)
    assert list(forked.finished[0].curves["eval/mean_reward"][0]) == [32, 64, 96]


@pytest.mark.parametrize("place", ["vecenv=dummy", "eval.background=true"])
def test_a_callback_changes_evaluations_envs_for_good(berth, place):
    berth.train(*DIAL, "vecenv=subproc", place, "callbacks=[my_branches.Rival]")
    assert last(berth.out, "eval/info/rival") == 7 and last(berth.out, "rollout/info/rival") == 0
    berth("resume", "run", "total_timesteps=96")
    assert metrics(berth.out)[-1]["timesteps"] == 96 and last(berth.out, "eval/info/rival") == 7


def test_any_logged_metric_chooses_the_best_policy(berth):
    every = ("eval.every=32", "checkpoint.every=32", "total_timesteps=96")
    berth.train(*DIAL, *every, "callbacks=[my_branches.Notes]", "eval.metric=elo")
    assert [row["eval/score"] for row in metrics(berth.out) if "eval/score" in row] == [-32, 0, -32]
    berth("resume", "run", "total_timesteps=128")
    assert weights(berth.out / "best") == weights(berth.out / "policies/64")
    assert (berth.read("run.json")["best_score"], berth.read("run.json")["eval_score"]) == (0, -64)
    said = berth("rerun", "run", "eval.metric=Elo", "total_timesteps=32", code=2).stderr
    assert "Did you mean elo?" in said and "never logged" in said


def test_a_run_of_the_first_format_is_forked(berth):
    shutil.copytree(ROOT / "tests/fixtures/format-1-td3", berth.out)
    berth("fork", "run", "total_timesteps=280", "algo.tau=0.5", "hydra.run.dir=new")
    record = read_record(Path(berth.cwd, "new"))
    assert (record["parent"]["timesteps"], record["timesteps"]) == (260, 280)


@pytest.mark.parametrize(
    ("algo", "key", "value", "is_allowed"),
    [
        ("ppo", "algo.n_steps", 64, True),
        ("ppo", "env.kwargs.g", 3, True),
        ("ppo", "policy.optimizer_kwargs.eps", 0.1, True),
        ("sac", "algo.n_steps", 3, True),
        ("sac", "algo.ent_coef", 0.1, False),
        ("sac", "algo.ent_coef", "auto_0.5", False),
        ("sac", "algo.buffer_size", 10, False),
        ("ppo", "policy.net_arch", [8], False),
        ("ppo", "policy.log_std_init", -1, False),
        ("ppo", "vecenv.n_envs", 3, False),
        ("ppo", "env.normalize", True, False),
        ("ppo", "env.frame_stack", 2, False),
        ("ppo", "env.wrappers", ["gymnasium.wrappers.NormalizeReward"], False),
        ("ppo", "init_from", "model.zip", False),
    ],
)
def test_what_a_checkpoint_depends_on_cannot_change(algo, key, value, is_allowed):
    before = config_of(SWING if algo == "sac" else POLE, 0, algo, preset="none")
    before["tracker"] = {"name": "local"}
    try:
        check_can_go_on(before, overridden(before, {key: value}))
    except RequestError as error:
        assert not is_allowed and key in str(error)
    else:
        assert is_allowed


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ("{timesteps: 100.000, algo.gamma: 0.5}", "no point or comma"),
        ("{timesteps: 9, algo.gama: 0.5}", "Did you mean algo.gamma"),
        ("{timesteps: 9, policy.net_arch: [8]}", "policy.net_arch cannot change"),
        ("{timesteps: 9, total_timesteps: 5}", "and not total_timesteps"),
        ("{timesteps: 9, seed: 1},{timesteps: 3, seed: 2}", "in the order"),
    ],
)
def test_a_schedule_that_cannot_be_followed_is_refused(entries, cause, tmp_path):
    (tmp_path / "e.yaml").write_text(f"schedule: [{entries}]")
    for override in (f"schedule=[{entries}]", f"experiment={tmp_path}/e.yaml"):
        with pytest.raises(RequestError, match=cause):
            check_request(CommandLine([override]).compose())
