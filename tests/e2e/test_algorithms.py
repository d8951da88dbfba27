"""sb3-contrib's algorithms, HER, batched envs, and a user's own classes and models."""

import pickle

import pytest

from berth.config.algorithms import ALGOS
from tests.running import SHORT, cut_short, finish, metrics, timeless, wait_until, weights
from tests.simgpu import card

USUAL = (
    "total_timesteps=300 device=cpu preset=none eval.every=200 eval.episodes=2 eval.max_steps=20 "
    "checkpoint.every=96 checkpoint.keep=99 vecenv=dummy hydra.run.dir=run"
)
OFF = "algo.batch_size=16 algo.learning_starts=50 algo.train_freq=5 policy.net_arch=[16]"
ON = "algo.n_steps=16 algo.batch_size=16 vecenv.n_envs=2"
TASKS = {
    "tqc": f"env=Pendulum-v1 {OFF} policy.n_quantiles=5",
    "qrdqn": f"{OFF} policy.n_quantiles=5 algo.target_update_interval=30",
    "trpo": f"env=Pendulum-v1 {ON} env.normalize=true",
    "crossq": f"env=Pendulum-v1 {OFF}",
    "ars": "policy=linear algo.n_delta=2 env.normalize=true algo.delta_std=lin_0.1",
    "ppo_lstm": f"{ON} policy.lstm_hidden_size=8 algo.n_epochs=2",
    "maskable_ppo": f"env=my_tasks:Doors-v0 {ON} algo.n_epochs=2",
    "maskable_ppo_lstm": f"env=my_tasks:Doors-v0 {ON} algo.n_epochs=2 policy.lstm_hidden_size=8",
    "sac": f"env=my_tasks:Reach-v0 {OFF} algo.replay_buffer_class=HerReplayBuffer vecenv.n_envs=2",
}


@pytest.mark.parametrize("algo", TASKS)
def test_it_trains_saves_loads_and_resumes_exactly(berth, algo):
    berth(f"algo={algo}", *USUAL.split(), *TASKS[algo].split())
    copy = cut_short(berth.out, berth.cwd / "copy", 2)
    # The evaluator's own process loads each model.zip, as stock SB3 would.
    apart = ("vecenv=subproc", "eval.background=true")
    assert "Resuming exactly" in berth("resume", copy, *apart).stdout
    assert weights(copy) == weights(berth.out)
    assert timeless(copy)[-1] == timeless(berth.out)[-1]
    assert "eval/mean_reward" in metrics(copy)[-1]
    module, name = ALGOS[algo].target.split(".")
    if algo != "sac":  # HER needs its env
        loaded = getattr(__import__(module), name).load(copy / "model.zip", buffer_size=1)
        assert loaded.num_timesteps == berth.read("run.json")["timesteps"]


def test_her_needs_a_whole_episode(berth):
    early = (*TASKS["sac"].split(), "algo.learning_starts=1")
    assert "Raise algo.learning_starts" in berth("algo=sac", *early, code=2).stderr


def test_chosen_infos_and_the_success_rate_are_logged(berth):
    task = ("env=my_tasks:Doors-v0", "algo=maskable_ppo", "vecenv=subproc")
    stderr = berth.train(*task, "env.info_keys=[door,dor,word]").stderr
    assert "ended with dor yet" in stderr
    assert "a str in info['word'] that is not one finite number" in stderr
    row = {name: value for row in metrics(berth.out) for name, value in row.items()}
    for section in ("rollout", "eval"):
        assert 0 < row[f"{section}/info/door"] <= 4
        assert 0 <= row[f"{section}/success_rate"] <= 1
    assert "eval/info/word" not in row


def test_a_users_own_algorithm_policy_and_callback(berth):
    own = ("algo.class=my_algos.Loud", "algo.kwargs.volume=11", "policy.class=my_algos.Tinted")
    said = berth.train(
        *own, "policy.kwargs.tint=red", "callbacks=[{my_algos.Diary: {path: diary}}]"
    )
    assert "replay a compiled recording" in said.stdout
    assert (berth.cwd / "diary").read_text() == "64 64"
    assert {row.get("train/volume") for row in metrics(berth.out)} == {None, 11}
    resumed = berth("resume", "run", "total_timesteps=96")
    assert "Resuming exactly" in resumed.stdout
    assert (berth.cwd / "diary").read_text() == "96 96"
    assert "'tint'" in berth.train(*own, "hydra.run.dir=other", code=2).stderr


def test_training_starts_from_a_stock_model_and_resumes_without_it(berth):
    script = (
        "import torch, stable_baselines3 as sb3; from stable_baselines3.common import env_util, "
        "vec_env; envs = vec_env.VecNormalize(env_util.make_vec_env('CartPole-v1')); "
        "named = dict(net_arch=[7], activation_fn=torch.nn.ELU); "
        "sb3.A2C('MlpPolicy', envs, policy_kwargs=named).learn(500).save('old/model.zip'); "
        "envs.save('old/vecnormalize.pkl')"
    )
    berth.python(script)
    start = "init_from=old/model.zip"
    berth.train(start, "algo.learning_rate=0", "env.normalize=true")
    assert weights(berth.out) == weights(berth.cwd / "old")
    assert pickle.loads((berth.out / "vecnormalize.pkl").read_bytes()).obs_rms.count > 560
    for overrides, message in (
        ("env=Acrobot-v1", "was trained on observations in"),
        ("algo=dqn", "cannot train"),
    ):
        assert message in berth(start, overrides, code=2).stderr
    (berth.cwd / "old/model.zip").unlink()
    assert "Resuming exactly" in berth("resume", "run", "total_timesteps=96").stdout
    assert "no such file" in berth(start, code=2).stderr


def test_a_slow_evaluation_does_not_stall_the_learner(berth):
    task = (*SHORT, "env=my_tasks:SlowJudge-v0", "total_timesteps=320", "eval.every=64")
    run = berth.start(*task, "eval.background=true", "hydra.run.dir=run")
    wait_until(lambda: (berth.out / "metrics.jsonl").exists() and len(metrics(berth.out)) >= 11)
    assert not any("eval/mean_reward" in row for row in metrics(berth.out))
    (berth.cwd / "go").touch()
    finish(run)
    berth(*task, "hydra.run.dir=plain")
    scores = [
        {row["timesteps"]: row for row in metrics(folder) if "eval/mean_reward" in row}
        for folder in (berth.out, berth.cwd / "plain")
    ]
    assert scores[0] == {steps: scores[1][steps] for steps in (64, 320)}
    assert weights(berth.out) == weights(berth.cwd / "plain")


def test_a_vector_env_runs_on_the_envs_device_in_its_own_process(berth):
    node = berth.on_node()
    task = ("env=my_tasks:Walk-v0", "env.kwargs.gpu=true", "env.kwargs.deaf=true", "vecenv=native")
    berth.train(*task, "device.learner=cpu", "device.envs=cuda:2")
    assert set(node.contexts()) == {card(2)}
    masks = {p["name"]: p["planned"]["mask"] for p in berth.read("plan.json")["processes"]}
    assert masks == {"learner": "", "env worker 0": card(2), "eval worker": card(2)}
    assert "cannot replay" in berth("resume", "run", "total_timesteps=96").stderr


def test_envpool_trains(berth):
    berth.train("vecenv=envpool", "eval.max_steps=500")
    assert metrics(berth.out)[-1]["eval/capped_episodes"] == 0
    assert "other envs" in berth("resume", "run", "vecenv=dummy", code=2).stderr
