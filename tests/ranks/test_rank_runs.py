"""Whole runs with several ranks, on real gloo processes."""

import json
import os
import pickle
import signal

import numpy as np
import psutil
import pytest
import stable_baselines3 as sb3

from berth.stored.checkpoints import Checkpoints
from berth.stored.folder import read_record
from tests.running import (
    SHORT,
    assert_all_end,
    cut_short,
    finish,
    metrics,
    read_until,
    timeless,
    wait_until,
    weights,
)
from tests.soak import soak

TWO = ("device=cpu", "device.count=2")
WITNESS = "callbacks=[{my_ranks.Witness:{file:'${hydra:runtime.output_dir}/seen.json'}}]"
NUMBERED = (
    "env=my_ranks:Numbered",
    "vecenv=dummy",
    "vecenv.n_envs=4",
    "env.normalize=true",
    WITNESS,
)
LONG = ("total_timesteps=640", "eval.every=0")


def strike(how, on, at=160):
    return f"callbacks=[{{my_ranks.Strike:{{how:{how},who:{on},at:{at}}}}}]"


def seen(folder, count):
    files = [folder, *(folder / f"ranks/{rank}" for rank in range(1, count))]
    return [json.loads((each / "seen.json").read_text()) for each in files]


def of_envs(folder, count, name):
    return [value for rank in seen(folder, count) for value in rank[name]]


def learners(berth):
    return [p["observed"]["pid"] for p in berth.read("plan.json")["processes"][:2]]


def normalizer(folder):
    return pickle.loads((folder / "vecnormalize.pkl").read_bytes())


def test_two_ranks_run_the_same_experiment_as_one(berth):
    one, two = berth.cwd / "one", berth.out
    berth.train(*NUMBERED, "total_timesteps=192", f"hydra.run.dir={one}")
    berth.train(*NUMBERED, "total_timesteps=192", *TWO)
    [alone], (first, second) = seen(one, 1), seen(two, 2)
    assert first["level"] + second["level"] == alone["level"]
    assert len(set(alone["level"])) == 4
    assert first["timesteps"] == second["timesteps"] == 192
    assert first["episodes"] == second["episodes"]
    assert sorted(first["episodes"]) == sorted(alone["episodes"])
    assert first["draw"] != second["draw"]
    for name in ("timesteps", "rollout/ep_rew_mean", "train/n_updates"):
        assert [row.get(name) for row in metrics(two)] == [row.get(name) for row in metrics(one)]
    for name in ("obs_rms", "ret_rms"):
        pooled, whole = (vars(getattr(normalizer(folder), name)) for folder in (two, one))
        for moment in ("count", "mean", "var"):
            np.testing.assert_allclose(pooled[moment], whole[moment], rtol=1e-5)
    assert sb3.PPO.load(two / "model.zip").batch_size == 32
    assert [p["role"] for p in berth.read("plan.json")["processes"]] == ["learner"] * 2


def test_off_policy_ranks_keep_one_process_s_pace_and_go_on_at_other_counts(berth):
    run = "algo=dqn algo.learning_starts=20 algo.train_freq=2 algo.gradient_steps=-1"
    run += " algo.batch_size=8 algo.target_update_interval=400 algo.buffer_size=400 eval.every=0"
    one, two = berth.cwd / "one", berth.out
    given = (*run.split(), *NUMBERED, "policy.net_arch=[8]", "total_timesteps=240")
    berth(*given, f"hydra.run.dir={one}")
    berth(*given, *TWO, f"hydra.run.dir={two}")
    alone, pooled = (sb3.DQN.load(folder / "model.zip") for folder in (one, two))
    for name in ("_n_updates", "_episode_num", "exploration_rate", "buffer_size", "batch_size"):
        assert getattr(pooled, name) == getattr(alone, name)
    # The target has not been moved yet, and it is once the envs together have taken 400 steps.
    assert all(weights(two)[k] == v for k, v in weights(one).items() if "target" in k)

    def stored(folder):
        state = Checkpoints(folder).latest()
        replays = [each["model"]["replay"] for each in (state, *state.get("ranks", ()))]
        return np.hstack([replay["arrays"]["observations/"].read() for replay in replays])

    np.testing.assert_array_equal(stored(two), stored(one))
    told = berth("resume", two, "device.count=4", "total_timesteps=320").stderr
    assert "not exact: it had 2 rank(s) and now has 4" in told
    assert of_envs(two, 4, "level") == of_envs(one, 1, "level")
    assert of_envs(two, 4, "steps") == [80] * 4
    assert of_envs(two, 4, "rewards") == [80 * level for level in of_envs(two, 4, "level")]
    assert len({rank["draw"] for rank in seen(two, 4)}) == 4
    berth("resume", two, "device.count=1", "total_timesteps=400")
    np.testing.assert_array_equal(stored(two)[:60], stored(one)[:60])
    assert (of_envs(two, 1, "steps"), seen(two, 1)[0]["rollouts"]) == ([100] * 4, 50)
    assert read_record(two)["exact"] is False
    final = weights(two)
    assert final["q_net_target.q_net.0.weight"] != weights(one)["q_net_target.q_net.0.weight"]


def test_a_recurrent_run_with_a_schedule_resumes_exactly_and_then_on_one_rank(berth):
    own = "algo=ppo_lstm", "policy.lstm_hidden_size=8", "env.frame_stack=2", "checkpoint.every=64"
    own += ("schedule=[{timesteps:128,algo.ent_coef:0.1}]", "checkpoint.keep=9", "eval.every=0")
    berth.train(*NUMBERED, *TWO, *own, "total_timesteps=256")
    whole = berth.out.rename(berth.cwd / "whole")
    cut = cut_short(whole, berth.out, 3)
    assert "Resuming exactly from 192" in berth("resume", cut).stdout
    assert weights(cut) == weights(whole)
    assert timeless(cut) == timeless(whole)
    berth("resume", cut, "device.count=1", "total_timesteps=320")
    assert of_envs(cut, 1, "steps") == [80] * 4


def test_a_simulator_keeps_its_curriculum_at_another_count_of_ranks(berth):
    def levels():
        return [row["Curriculum/level"] for row in metrics(berth.out) if "Curriculum/level" in row]

    berth.train("env=my_simulators:Rough", "vecenv=native", "vecenv.n_envs=8", *TWO, *LONG)
    assert berth.read("plan.json")["choices"]["data"]["value"] == "tensors"
    before = levels()
    assert "now has 1" in berth("resume", berth.out, "device.count=1", "total_timesteps=768").stderr
    assert before[0] + 2 < before[-1] <= levels()[-1]


def test_a_callback_on_one_rank_ends_training_for_all(berth):
    berth.train(*TWO, *LONG, strike("end_training", 1, 150))
    record = read_record(berth.out)
    assert (record["status"], record["timesteps"]) == ("finished", 150)


@pytest.mark.parametrize(
    ("how", "on", "messages"),
    [
        ("fail", 1, ["Rank 1 (pid", "in fail", "ValueError: the callback was asked to fail"]),
        ("fail", 0, ["Rank 0 (pid", "ValueError: the callback was asked to fail"]),
        ("die", 1, ["Rank 1 (pid", "killed by SIGKILL"]),
        ("sleep_for_ever", 1, ["Rank 1 (pid", "in sleep_for_ever", "It was given up"]),
        ("hold_the_lock", 0, ["Rank 0 (pid", "in hold_the_lock", "It was given up"]),
        ("nudge_a_weight", 1, ["rank 1 differs from rank 0 in policy.value_net.bias"]),
        ("add_an_epoch", 1, ["rank 1 differs from rank 0 in n_epochs"]),
        ("freeze", 1, ["rank 1 differs from rank 0 in which weights are frozen"]),
        ("train_again", 1, ["The ranks are out of step", "in train_again"]),
    ],
)
def test_a_rank_that_goes_wrong_is_named_and_all_end(berth, how, on, messages):
    if how in ("sleep_for_ever", "hold_the_lock", "train_again"):
        berth.env["BERTH_PATIENCE"] = "1.5"
    code = -signal.SIGKILL if how == "hold_the_lock" else 1
    told = berth.train(*TWO, *LONG, "checkpoint.every=64", strike(how, on), code=code).stderr
    assert [message for message in messages if message not in told] == [], told
    assert_all_end(learners(berth))
    assert read_record(berth.out)["saved_timesteps"] == 128
    if code == 1:
        assert read_record(berth.out)["status"] == "failed"


def test_an_env_reads_its_own_files_and_its_failure_on_another_rank_keeps_the_model(berth):
    env = "env=my_ranks:Described", "env.kwargs.folder=${run_dir:}/xml", "env.kwargs.fails_on=1"
    told = berth.train(*TWO, *LONG, *env, "vecenv=dummy", code=1).stderr
    assert "Env 1 failed in step" in told
    assert "the simulator broke" in told
    assert sb3.PPO.load(berth.out / "model.zip").num_timesteps >= 64


def test_a_resume_keeps_the_file_that_another_rank_s_env_has_written(berth):
    run = *TWO, "env=my_ranks:Diarist", "env.kwargs.file=diary", "vecenv=dummy", "eval.every=0"
    berth.train(
        *run,
        "total_timesteps=64",
        "vecenv.wrappers=[{stable_baselines3.common.vec_env.VecMonitor:{filename:log}}]",
    )
    berth("resume", berth.out, "total_timesteps=96")
    assert len(list(berth.cwd.glob("*log.monitor.csv"))) == 2
    assert len(list(berth.out.glob("ranks/1/**/*log.monitor.csv"))) == 2
    assert sorted(len(file.read_text()) for file in berth.cwd.glob("*diary.1")) == [16, 32]


def test_another_rank_s_callback_leaves_rank_0_s_files_and_may_use_wandb(berth):
    berth.train(
        *TWO, "tracker=wandb", "total_timesteps=96", "callbacks=[{my_ranks.Tidy:{folder:a}}]"
    )
    kept = sorted(str(file.relative_to(berth.cwd)) for file in (berth.cwd / "a").rglob("*"))
    assert kept == ["a/best_96_0", "a/copies", "a/copies/best_96_0"]
    assert [file.parent.name for file in berth.out.glob("ranks/1/**/best_96_1")] == ["a", "copies"]


@pytest.mark.parametrize(
    "algo",
    ["algo.class=my_ranks.Curious algo.n_steps=8", "algo=dqn algo.class=my_ranks.CuriousDQN"],
)
def test_an_extra_reward_sees_every_rank_s_transitions(berth, algo):
    def bonuses(folder):
        return [
            row["rollout/extra_reward"] for row in metrics(folder) if "rollout/extra_reward" in row
        ]

    run = *algo.split(), *NUMBERED[:3], "algo.batch_size=8", "total_timesteps=128", "eval.every=0"
    berth(*run, "hydra.run.dir=one")
    berth(*run, *TWO, "hydra.run.dir=run", strike("end_training", 1, 108))
    assert read_record(berth.out)["timesteps"] == 108
    assert bonuses(berth.out)[:3] == pytest.approx(bonuses(berth.cwd / "one")[:3], rel=1e-5)


def test_a_subclass_s_own_numbers_must_be_the_same_on_every_rank(berth):
    run = *TWO, *NUMBERED[:3], "algo.class=my_ranks.Lagrangian", "eval.every=0"
    assert "differs from rank 0 in Lagrangian.multiplier." in berth.train(*run, code=1).stderr
    berth.train(*run, "algo.kwargs.pools=true", "hydra.run.dir=pooled")
    assert read_record(berth.cwd / "pooled")["status"] == "finished"


def test_action_noise_follows_the_count_of_ranks(berth):
    run = "algo=td3 env=Pendulum-v1 preset=none vecenv=dummy vecenv.n_envs=2 algo.batch_size=8"
    run += " algo.action_noise={type:ornstein_uhlenbeck,std:0.3} policy.net_arch=[8] eval.every=0"
    berth(*run.split(), *TWO, "total_timesteps=120", "hydra.run.dir=run")
    berth("resume", "run", "device.count=1", "total_timesteps=140")
    first, second = sb3.TD3.load(berth.out / "model.zip").action_noise.noises
    assert first.noise_prev != second.noise_prev
    berth("resume", "run", "device.count=2", "total_timesteps=160")
    assert sb3.TD3.load(berth.out / "model.zip").action_noise().shape == (1,)


def test_a_report_compares_counts_of_ranks_that_have_the_same_seed(berth):
    run = *SHORT, "device=cpu", "env=my_ranks:batch", "vecenv=native", "device.count=1,2"
    berth("-m", *run, "hydra.sweep.dir=sweep")
    report = berth("report", "sweep")
    assert "device.count=2" in report.stdout
    assert "duplicates" not in report.stdout + report.stderr


def test_a_model_with_an_update_of_its_own_is_refused_before_it_trains(berth):
    told = berth.train(*TWO, "algo.class=my_ranks.OwnUpdate", code=2).stderr
    assert "OwnUpdate.train does not call super().train" in told
    assert not (berth.out / "metrics.jsonl").exists()


def test_a_train_that_reads_its_share_of_the_buffer_and_pools_nothing_is_refused(berth):
    told = berth.train(*TWO, "algo.class=my_ranks.Centring", code=2).stderr
    assert "Centring.train reads its rollout_buffer" in told
    assert not (berth.out / "metrics.jsonl").exists()


def test_ranks_listen_only_on_this_machine_and_all_save_at_a_signal(berth):
    given = (*SHORT, *TWO, *LONG, strike("wait_at_gate", 1))
    run = berth.start(*given, "hydra.run.dir=run")
    wait_until((berth.cwd / "gate").exists)
    sockets = [each for pid in learners(berth) for each in psutil.Process(pid).net_connections()]
    assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
    run.send_signal(signal.SIGTERM)
    (berth.cwd / "go").touch()
    assert "Saved at 160 steps" in finish(run, 128 + signal.SIGTERM).stdout
    assert_all_end(learners(berth))
    assert "Resuming exactly from 160" in berth("resume", "run").stdout
    berth(*given, "hydra.run.dir=calm")
    assert weights(berth.out) == weights(berth.cwd / "calm")


def test_a_sigterm_to_another_rank_stops_the_run(berth):
    run = berth.start(*SHORT, *TWO, "total_timesteps=1e7", "eval.every=0", "hydra.run.dir=run")
    wait_until(lambda: (berth.out / "metrics.jsonl").exists() and metrics(berth.out))
    os.kill(learners(berth)[1], signal.SIGTERM)
    assert "Saved at" in finish(run, 128 + signal.SIGTERM).stdout


def test_a_run_that_is_killed_in_any_rank_ends_with_the_same_bits(berth):
    assert soak(3, berth.cwd, start=berth.start, ranks=2).total() == 3


def test_a_job_of_two_cards_is_not_passed_by_later_jobs_of_one(berth):
    berth.on_node(gpus=2)
    job = (*SHORT, "env=my_tasks:Alone", "vecenv=dummy", "device=cuda", "device.learner=cpu")
    job += ("eval.every=0",)
    holder = berth.start(*job, *LONG, strike("wait_at_gate", 0), "hydra.run.dir=holder")
    wait_until((berth.cwd / "gate").exists)
    wide = berth.start("-m", *job, "device.count=2", "hydra.sweep.dir=wide")
    read_until(wide, "Waiting for 2 free GPUs at once")
    assert "2 of cuda:0, cuda:1" in berth("status").stdout
    narrow = berth.start(*job, "hydra.run.dir=narrow")
    read_until(narrow, "Waiting for a free GPU")
    (berth.cwd / "go").touch()
    for process in (holder, wide, narrow):
        finish(process)
    [first], [later] = (read_record(berth.cwd / name)["stays"] for name in ("wide/0", "narrow"))
    assert len(first["gpus"]) == 2
    assert first["until"] < later["from"]
    assert not (berth.cwd / "held-twice").exists()
