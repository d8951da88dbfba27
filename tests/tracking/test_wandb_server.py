"""W&B's real client and commands, against a stand-in for a self-hosted server."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import wandb

from berth.errors import RequestError
from berth.stored.folder import RunFolder, RunRecord
from berth.tracking.wandb import WeightsAndBiases, check_own_ids, check_settings, for_sweep
from tests.making import config
from tests.running import ROOT, SHORT, finish, metrics
from tests.tracking.wandb_server import KEY, Server

pytestmark = pytest.mark.slow


@pytest.fixture
def server(tmp_path, monkeypatch):
    """With the key where `wandb login --host` puts it. Ask for it before `berth`."""
    with Server() as server:
        (tmp_path / ".netrc").write_text(f"machine {server.host} login user password {KEY}\n")
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("NETRC", str(tmp_path / ".netrc"))
        monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB__DISABLE_STATS", "true")
        monkeypatch.delenv("WANDB_MODE")
        monkeypatch.chdir(tmp_path)  # `wandb sync` keeps its log in the current folder
        yield server
        wandb.teardown()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "a run").mkdir()
    return RunFolder(tmp_path / "a run", RunRecord())


def started(folder, *steps, overrides=()):
    tracker = WeightsAndBiases(config("tracker=wandb", *overrides), {}, [], folder)
    for step in steps:
        tracker.log({"timesteps": step})
    return tracker


def follow_hint(text):
    command = re.findall("wandb sync .*", text)[-1]
    subprocess.run(command, shell=True, check=True, timeout=120)  # noqa: S602


def steps(run):
    return [row["timesteps"] for row in run.rows]


def test_a_stopped_run_is_not_failed_and_resumes_from_a_shell_without_the_variables(server, berth):
    variables = {"PROJECT": "p", "ENTITY": "e", "RUN_GROUP": "g", "NAME": "n", "RUN_ID": "mine"}
    shell = berth.env
    berth.env = shell | {f"WANDB_{k}": v for k, v in (variables | {"TAGS": "a,b"}).items()}
    own = ("callbacks=[my_logging.StopOnce]", "algo.class=my_logging.Private")
    stopped = berth.train("tracker=wandb", *own, code=143)
    assert "offline" not in stopped.stderr + stopped.stdout
    run = server.runs["p", "mine"]
    assert run.ending == {"preempting": True, "exitcode": 1}
    assert run.fields["tags"] == ["a", "b"]
    run.ending, berth.env = {}, shell
    berth("resume", berth.out)
    assert (list(server.runs), run.ending) == ([("p", "mine")], {"exitcode": 0})
    assert [run.fields[key] for key in ("entity", "groupName", "displayName")] == ["e", "g", "n"]
    assert steps(run) == [row["timesteps"] for row in metrics(berth.out)]
    assert "private" in metrics(berth.out)[1]
    assert not any("private" in row for row in run.rows)


def test_a_key_wins_over_its_variable_and_a_failure_is_one(server, folder, monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_PROJECT", "theirs")
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    started(folder, 1, overrides=["tracker.project=ours"]).close("failed")
    assert server.runs["ours", folder.record.id].ending == {"exitcode": 1}
    assert list(tmp_path.glob("wandb/run-*"))


def test_the_hint_joins_the_offline_pieces_into_one_run(server, folder, caplog):
    caplog.set_level("INFO")
    started(folder, 1, 2, overrides=["tracker.mode=offline"]).close("stopped")
    started(folder, 3, 4, overrides=["tracker.mode=offline"]).close("finished")
    assert not server.runs
    follow_hint(caplog.text)
    run = server.runs["berth", folder.record.id]
    assert (steps(run), run.ending["exitcode"]) == ([1, 2, 3, 4], 0)


def test_an_outage_at_the_end_is_not_waited_out(server, folder, caplog, monkeypatch):
    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "1")
    monkeypatch.setenv("WANDB_HTTP_TIMEOUT", "1")
    tracker = started(folder, overrides=["tracker.save_model=true"])
    server.down = True
    tracker.log({"timesteps": 1})
    tracker.close("finished")
    run = server.runs["berth", folder.record.id]
    assert not run.rows
    assert "did not take the model" in caplog.text
    server.down = False
    follow_hint(caplog.text)
    assert (steps(run), run.ending) == ([1], {"exitcode": 0})


def test_the_death_of_wandbs_service_does_not_fail_the_run(berth):
    stderr = berth.train("tracker=wandb", "callbacks=[my_logging.KillsWandb]").stderr
    assert "W&B failed" in stderr
    assert berth.read("run.json")["status"] == "finished"


def test_the_manuals_sweep_runs_under_wandbs_agent(server, berth):
    [server.sweep] = re.findall(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/runs.md").read_text())
    server.sweep = server.sweep.replace("- berth\n", f"- {sys.executable}\n  - -m\n  - app\n")
    values = dict(override.split("=") for override in SHORT)
    values |= {"algo.learning_rate": 1e-05, "policy.net_arch": [8, 8]}
    arguments = {key: {"value": value} for key, value in values.items()}
    server.trials = [{"type": "run", "run_id": "trial", "program": "", "args": arguments}]
    finish(berth.start("agent", "--count", "1", "team/tuning/s", program=("-m", "wandb")))
    run = server.runs["tuning", "trial"]
    assert (run.fields["sweep"], run.ending) == ("s", {"exitcode": 0})
    assert json.loads(run.fields["config"])["policy"]["value"]["net_arch"] == [8, 8]
    last = metrics(berth.cwd / "outputs/agent/trial")[-2:]
    assert last[0]["train/learning_rate"] == 1e-05
    assert run.rows[-1]["eval/mean_reward"] == last[1]["eval/mean_reward"]


@pytest.mark.parametrize(
    ("override", "variables", "message"),
    [
        ("tracker.project=a/b", {}, "tracker.project: .*cannot contain"),
        (f"tracker.project={'p' * 129}", {}, "tracker.project: .*128"),
        (f"tracker.tags=[{'t' * 65}]", {}, "tracker.tags: .*64"),
        ("tracker.tags=['']", {}, "tracker.tags: .*empty"),
        ("seed=0", {"WANDB_PROJECT": "a:b"}, "WANDB_PROJECT: .*cannot contain"),
        ("seed=0", {"WANDB_TAGS": "a," + "t" * 65}, "WANDB_TAGS: .*64"),
        ("seed=0", {"WANDB_MODE": "of"}, "WANDB_MODE: .*offline"),
    ],
)
def test_what_wandb_would_refuse_is_refused_first(override, variables, message, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(RequestError, match=message):
        check_settings(config("tracker=wandb", override).tracker)


def test_a_refused_project_leaves_no_folder(berth):
    assert "tracker.project" in berth.train("tracker=wandb", "tracker.project=a/b", code=2).stderr
    assert not berth.out.exists()


def test_a_sweeps_jobs_take_the_launchers_variables_but_never_one_id(monkeypatch):
    assert for_sweep({}, "sweep")["group"] == "sweep"
    for name in ("PROJECT", "ENTITY", "RUN_GROUP", "TAGS", "RUN_ID"):
        monkeypatch.setenv(f"WANDB_{name}", name.lower())
    expected = {"project": "project", "entity": "mine", "group": "run_group", "tags": ["tags"]}
    assert for_sweep({"entity": "mine"}, "sweep") == expected
    with pytest.raises(RequestError, match="WANDB_RUN_ID"):
        check_own_ids(config("tracker=wandb").tracker)
