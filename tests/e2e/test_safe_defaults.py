"""Under default settings nothing is lost, leaked or shared."""

import json
import shutil
import zipfile
from collections import Counter

import pytest

from berth import Run
from berth.stored.folder import read_record
from tests.running import SHORT, cut_short, finish, metrics, read_until, wait_until, weights
from tests.tracking.wandb_log import of_kind

EVERY_UPDATE = ("total_timesteps=160", "checkpoint.every=32", "checkpoint.keep=9", "preset=none")
ON_THE_CARD = ("device=cuda:0", "device.learner=cpu", "vecenv=dummy")


def once(action, at):
    return f"callbacks=[{{my_state.Once:{{action:{action},at:{at}}}}}]"


def lines(path):
    return path.read_text().splitlines()


def test_a_leased_card_is_waited_for_unless_it_is_shared(berth):
    berth.on_node(gpus=1)
    berth.train("hydra.run.dir=done", *ON_THE_CARD)
    script = "import berth, time; berth.use_device(0); print('held', flush=True); time.sleep(300)"
    holder = berth.start(program=["-c", script])
    read_until(holder, "held")
    shared = berth.train(*ON_THE_CARD, "device.share=true")
    assert "This run shares" in shared.stderr

    waiter = berth.start("resume", "done", "total_timesteps=128")
    assert f"pid {holder.pid}" in read_until(waiter, "add device.share=true")
    wait_until(lambda: read_record(berth.cwd / "done")["status"] == "queued")
    waiter.kill()
    waiter.wait()
    berth("clean", "done")
    assert Run(berth.cwd / "done").status != "finished"
    assert list(berth.cwd.glob("done/checkpoints/*.zip"))

    berth("-m", *SHORT, *ON_THE_CARD, "device.share=true", "hydra.sweep.dir=sweep")
    launcher = berth.start("resume", "sweep", "total_timesteps=128", "device.share=false")
    read_until(launcher, f"pid {holder.pid}")
    launcher.kill()
    launcher.wait()
    assert Run(berth.cwd / "sweep/0").status == "queued"


def test_without_leases_a_gpu_run_is_refused(berth):
    berth.on_node(gpus=1)
    (berth.cwd / "file").touch()
    berth.env["BERTH_LEASE_DIR"] = str(berth.cwd / "file/leases")
    assert "BERTH_LEASE_DIR" in berth.train(*ON_THE_CARD, code=2).stderr


@pytest.mark.parametrize(
    "overrides",
    [
        "env=my_state:World callbacks=[my_state.League] eval.episodes=1",
        "env=my_levels:Reacher vecenv=dummy algo.class=my_state.Curious",
    ],
)
def test_state_comes_back_with_no_state_dict(berth, overrides):
    said = berth.train(*EVERY_UPDATE, *overrides.split())
    assert "cannot hold" not in said.stderr
    # Envs that shared a process would share their clock, and end their episodes early.
    assert {row.get("rollout/ep_len_mean", 10) for row in metrics(berth.out)} == {10}
    assert metrics(berth.out)[-1]["eval/mean_ep_length"] == 10
    copy = cut_short(berth.out, berth.cwd / "copy", 3)
    said = berth("resume", copy)
    assert read_record(copy)["exact"] is True, said.stderr
    assert weights(copy) == weights(berth.out)


def test_a_replay_reaches_the_suites_engine_and_not_the_users_wrapper(berth):
    task = ("env=Hopper-v5", "env.wrappers=[my_state.Diary]", "vecenv.n_envs=1", "eval.every=0")
    berth.train(*EVERY_UPDATE, *task, "algo.n_steps=32")
    copy = cut_short(berth.out, berth.cwd / "copy", 3)
    assert "Resuming exactly" in berth("resume", copy).stdout
    assert weights(copy) == weights(berth.out)
    assert lines(berth.cwd / "steps.txt") == list(map(str, [*range(1, 161), *range(97, 161)]))


def test_actions_are_replayed_into_the_users_env_only_when_asked(berth):
    said = berth.train("env=my_state:Rig", "vecenv.n_envs=1", "eval.every=0", "algo.n_steps=32")
    assert said.stderr.count("Checkpoints cannot hold Rig.far_end, Rig.link") == 1
    assert "fresh episodes" in berth("resume", "run", "total_timesteps=96").stderr
    assert len(lines(berth.cwd / "steps.txt")) == 96
    berth("resume", "run", "total_timesteps=128", "checkpoint.replay=true")
    assert len(lines(berth.cwd / "steps.txt")) == 96 + 32 + 32


@pytest.mark.parametrize(("seconds", "vecenv"), [(1, "subproc"), (1000, "dummy")])
def test_a_stop_saves_the_last_finished_update(berth, seconds, vecenv):
    slowing = f"env.wrappers=[{{my_state.Slowing:{{seconds:{seconds}}}}}]"
    task = (*SHORT, slowing, f"vecenv={vecenv}", "algo.n_steps=32", "total_timesteps=128")
    (berth.cwd / "slow").touch()
    run = berth.start(*task, "eval.every=0", "hydra.run.dir=run")
    wait_until((berth.cwd / "slowed").exists)
    berth("stop", "run")
    assert "Saved at 64 steps" in finish(run, 143).stdout
    (berth.cwd / "slow").unlink()
    assert "from 64 steps" in berth("resume", "run").stdout
    assert [row["timesteps"] for row in metrics(berth.out) if "time/iterations" in row] == [64, 128]


def test_a_run_whose_folder_is_renamed_keeps_each_steps_policy_there(berth):
    schedule = ("algo.learning_rate=my_state.linear", "total_timesteps=150")
    berth.train(once("rename", 40), "checkpoint.every=32", *schedule)
    run = berth.cwd / "renamed"
    assert not berth.out.exists()
    assert (read_record(run)["status"], read_record(run)["saved_timesteps"]) == ("finished", 160)
    assert min(row.get("train/learning_rate", 1) for row in metrics(run)) == 0
    assert len(list(run.glob("checkpoints/*.zip"))) == 2
    assert weights(run / "policies/160") == weights(run) != weights(run / "policies/32")
    assert json.loads(berth("evaluate", "--json", run, "model=32").stdout)["model"] == "32"


def test_a_secret_is_stored_and_sent_nowhere_and_each_row_is_sent_once(berth):
    berth.env |= {"TOKEN": "first-made-up-token", "GROUP": "a-made-up-group"}
    arguments = "env.kwargs={token:'${oc.env:TOKEN}',pay:{0:1,1:2}}"
    tracker = ("tracker=wandb", "tracker.group=${oc.env:GROUP}")
    task = ("env=my_state:remote", arguments, *tracker, "total_timesteps=160", "vecenv=dummy")
    task += ("algo.class=my_state.Remote", "algo.kwargs.token=${oc.env:TOKEN}")
    berth.train(*task, once("fail", 140), "checkpoint.every=64", code=1)
    del berth.env["TOKEN"]
    assert "TOKEN, which is not set" in berth("resume", "run", code=2).stderr
    berth.env["TOKEN"] = "second-made-up-token"
    assert "$TOKEN has changed" in berth("resume", "run").stderr
    berth("evaluate", "run")
    assert Run(berth.out).config.env.kwargs == {"token": "${oc.env:TOKEN}", "pay": {0: 1, 1: 2}}
    for path in filter(lambda path: path.is_file(), berth.out.rglob("*")):
        content = path.read_bytes()
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                content = b"".join(map(archive.read, archive.namelist()))
        assert b"made-up-token" not in content, path
        assert b"made-up-group" not in content or "wandb" in path.parts, path
    rows = [
        {i.key or i.nested_key[0]: i.value_json for i in h.item}
        for h in of_kind(berth.out, "history")
    ]
    sent = Counter(row["timesteps"] for row in rows if "time/iterations" in row)
    assert sent == dict.fromkeys(["32", "64", "96", "128", "160"], 1)


def test_only_berths_own_files_are_replaced(berth):
    berth.out.mkdir()
    (berth.out / "metrics.jsonl").write_text("mine")
    assert "metrics.jsonl, which Berth did not write" in berth.train(code=2).stderr
    (berth.out / "metrics.jsonl").rename(berth.out / "report.csv")
    monitor = "stable_baselines3.common.vec_env.VecMonitor"
    watched = f"vecenv.wrappers=[{{{monitor}:{{filename:'${{run_dir:}}/train'}}}}]"
    berth.train(watched, "env.kwargs.max_episode_steps=8", "eval.every=32")
    episodes = lines(berth.out / "train.monitor.csv")
    assert len(episodes) == 2 + 64 // 8
    berth("evaluate", "run")
    assert "did not write" in berth("report", "run", code=2).stderr
    assert (lines(berth.out / "train.monitor.csv"), lines(berth.out / "report.csv")) == (
        episodes,
        ["mine"],
    )
    berth("resume", "run", "total_timesteps=96")
    assert lines(berth.out / "1.train.monitor.csv") == episodes


def test_every_job_starts_from_the_model_that_was_submitted(berth):
    berth.on_node(gpus=1)
    berth.train()
    shutil.copy(berth.out / "model.zip", model := berth.cwd / "base.zip")
    jobs = ("seed=1,2", "init_from=base.zip", "algo.learning_rate=0", *ON_THE_CARD)
    sweep = berth.start("-m", *SHORT, *jobs, "hydra.sweep.dir=sweep")
    read_until(sweep, "started")
    model.write_bytes(b"another")
    finish(sweep)
    assert weights(berth.cwd / "sweep/1") == weights(berth.out)
