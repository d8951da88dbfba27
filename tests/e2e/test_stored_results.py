"""Nothing that a run has achieved is lost, and nothing is claimed of it that is not so."""

import json
import shutil
import signal

from berth.reports.report import make_report
from berth.reports.scoring import Scoring
from berth.stored.checkpoints import Checkpoints
from berth.stored.folder import read_record
from berth.stored.run_status import model_timesteps
from tests.running import SHORT, finish, metrics, wait_until, weights


def test_a_run_that_a_callback_finished_early_stays_finished_until_it_is_extended(berth):
    berth.train("total_timesteps=96", "callbacks=[{my_callbacks.StopAt: {steps: 70}}]")
    before = weights(berth.out)
    assert "has finished, at 70 steps" in berth("resume", "run").stdout
    assert weights(berth.out) == before
    assert "in the middle of a step" in berth("resume", "run", "total_timesteps=100").stderr
    assert berth.read("run.json")["timesteps"] == 102


def test_a_model_is_never_replaced_by_an_earlier_one(berth):
    berth.train("checkpoint.every=32", "checkpoint.keep=9")
    damaged = shutil.copytree(berth.out, berth.cwd / "damaged")
    berth("resume", "run", "total_timesteps=160", "checkpoint.every=0")
    assert "would undo training" in berth("resume", "run", "total_timesteps=1e6", code=2).stderr
    assert (model_timesteps(berth.out), berth.read("run.json")["status"]) == (160, "finished")

    # It goes on from 32 steps, and is ended before it is back where its model is.
    Checkpoints(damaged).files()[0].write_bytes(b"PK")
    stored = Checkpoints(damaged).read_config()
    Checkpoints(damaged).write_config(
        stored | {"callbacks": [{"my_callbacks.StopAt": {"steps": 40}}]}
    )
    berth("resume", damaged, "total_timesteps=96")
    assert (read_record(damaged)["timesteps"], model_timesteps(damaged)) == (40, 64)


def test_an_extension_that_fails_leaves_the_run_finished(berth):
    task = ("env=my_envs:Faulty-v0", "env.kwargs={fault: raise, at: 50}", "vecenv=dummy")
    berth.train(*task)
    before = berth.read("run.json"), weights(berth.out), metrics(berth.out)
    assert "stays finished" in berth("resume", "run", "total_timesteps=2e9", code=1).stdout
    record = berth.read("run.json")
    assert "2,000,000,000 steps failed" in record["error"]
    for key in ("status", "timesteps", "total_timesteps", "eval_return", "exact"):
        assert record[key] == before[0][key]
    assert (weights(berth.out), metrics(berth.out)) == before[1:]
    assert "has finished" in berth("resume", "run").stdout
    # Beside a seed that did get that far, it is a failure.
    other = shutil.copytree(berth.out, berth.cwd / "other")
    longer = {"total_timesteps": 2 * 10**9}
    Checkpoints(other).write_config(Checkpoints(other).read_config() | longer | {"seed": 9})
    (other / "run.json").write_text(json.dumps(before[0] | longer))
    [section] = make_report([berth.out, other], Scoring()).sections
    assert [len(group.failed) for group in section.groups] == [0, 1]


def test_a_sweeps_job_that_is_extended_by_itself_and_stopped_and_then_cut_back(berth):
    berth("-m", *SHORT, "hydra.sweep.dir=sweep")
    job = berth.cwd / "sweep/0"
    process = berth.start("resume", job, "total_timesteps=1e6")
    wait_until(lambda: len(metrics(job)) > 8)
    process.send_signal(signal.SIGTERM)
    finish(process, 143)
    [sweep] = berth.status()["sweeps"]
    assert (sweep["status"], sweep["jobs"][0]["status"]) == ("stopped", "stopped")
    assert "The best run" not in berth("report", "sweep").stdout
    trained, before = read_record(job)["timesteps"], weights(job)
    assert f"{trained:,} steps" in berth("resume", job, "total_timesteps=64", code=2).stderr
    berth("resume", job, f"total_timesteps={trained}")
    assert (berth.status()["sweeps"][0]["status"], weights(job)) == ("finished", before)


def test_data_that_is_made_differently_each_time_leaves_exactness_unknown(berth):
    berth.train("env=my_state:Maze", "eval.every=0")
    said = berth("resume", "run", "total_timesteps=96").stderr
    assert "cannot tell whether this resume is exact: Maze.walls" in said
    assert berth.read("run.json")["exact"] is None


def test_nothing_that_is_logged_or_reported_costs_a_checkpoint_or_the_model(berth):
    task = ("algo=a2c", "total_timesteps=64", "algo.n_steps=8", "preset=none", "eval.every=0")
    berth(
        *task, "callbacks=[my_callbacks.LogsAnything]", "checkpoint.every=32", "hydra.run.dir=run"
    )
    assert (model_timesteps(berth.out), len(Checkpoints(berth.out).files())) == (64, 2)


def test_evaluate_export_and_report_need_no_checkpoints(berth):
    berth.train("env.normalize=true", "policy.features_extractor_class=my_nets.Tidy")
    assert "Resuming exactly from 64 steps." in berth("resume", "run", "total_timesteps=96").stdout
    shutil.rmtree(berth.out / "checkpoints")
    berth("export", "run")
    assert "init_from=" in berth("resume", "run", "total_timesteps=128", code=2).stderr
    (berth.out / "config.json").unlink()  # as the release left its runs
    score = json.loads(berth("evaluate", "--json", "run").stdout)["mean_return"]
    assert score == berth.read("run.json")["eval_return"]
    assert "CartPole-v1" in berth("report", "run").stdout


def test_a_finished_run_exits_though_its_env_left_a_thread_running(berth):
    (berth.cwd / "listening.py").write_text(
        "import threading, my_envs\n"
        "threading.Thread(target=threading.Event().wait, name='listener').start()\n"
    )
    said = berth.train("env=listening:Shapes-v0", "vecenv=subproc").stderr
    assert "Leaving without the thread listener" in said
    assert "did not close" not in said
