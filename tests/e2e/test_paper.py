"""More seeds for a finished sweep, and scores for a whole sweep or any SB3 file."""

import json

import pytest
import sb3_contrib
import stable_baselines3 as sb3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from berth import Run
from berth.hydra_adapter.compose import resolved
from berth.hydra_adapter.more_seeds import StoredJob, added_jobs
from berth.hydra_adapter.request import CommandLine
from berth.stored.sb3_file import algorithm_of
from tests.running import SHORT, assert_all_end, wait_until, weights


def test_the_evaluations_of_a_sweep_end_with_their_command(berth):
    (berth.cwd / "stuck.py").write_text(
        "import os, pathlib, time, gymnasium\n"
        "def make():\n"
        "    while pathlib.Path('stick').exists():\n"
        "        pathlib.Path(f'stuck-{os.getpid()}').touch()\n"
        "        time.sleep(0.1)\n"
        "    return gymnasium.make('CartPole-v1')\n"
    )
    berth("-m", *SHORT, "env=stuck:make", "vecenv=dummy", "hydra.sweep.dir=sweep")
    (berth.cwd / "stick").touch()
    command = berth.start("evaluate", "sweep")
    stuck = wait_until(lambda: list(berth.cwd.glob("stuck-*")))
    command.kill()
    assert_all_end([int(file.name[6:]) for file in stuck])


def test_added_seeds_are_those_of_a_fresh_run_and_the_sweep_is_scored_anew(berth):
    usual = (*SHORT, "env=my_tasks:Paying", "env.kwargs.pay=${seed}", "device=cpu")
    (berth.cwd / "go").touch()
    berth("-m", *usual, "algo.gamma=0.5,0.9", "seed=1", "hydra.sweep.dir=sweep")
    berth("resume", "sweep", "seed=1,4")
    assert "Every job" in berth("resume", "sweep", "seed=4").stdout
    assert "expected a whole number" in berth("resume", "sweep", "seed=x", code=2).stderr
    configs = [Run(berth.cwd / f"sweep/{n}").config for n in range(4)]
    expected = [(0.5, 1, 1), (0.9, 1, 1), (0.5, 4, 4), (0.9, 4, 4)]
    assert [(c.algo.gamma, c.seed, c.env.kwargs.pay) for c in configs] == expected
    berth.train(*usual, "algo.gamma=0.9", "seed=4")
    assert weights(berth.out) == weights(berth.cwd / "sweep/3")

    runs = json.loads(berth("evaluate", "sweep", "--json", "env.kwargs.pay=7").stdout)["runs"]
    assert [(run["mean_return"], run["unseen"]) for run in runs] == [(pytest.approx(7), True)] * 4
    assert len({tuple(run["seeds"]) for run in runs}) == 1
    (berth.cwd / "sweep/0/model.zip").write_bytes((berth.out / "model.zip").read_bytes())
    said = berth("report", "sweep", "--score", "unseen", "--json", "--out", "paper")
    [env] = json.loads(said.stdout)["envs"]
    scores = [run["score"] for group in env["groups"] for run in group["runs"]]
    assert scores == [*[pytest.approx(7)] * 3, None] and "env.kwargs.pay=7" in said.stderr
    assert {"table.tex", "curves.csv", "aggregate.pdf"} < {
        p.name for p in berth.cwd.glob("paper/*")
    }

    with (berth.cwd / "my_tasks.py").open("a") as file:
        file.write("EDITED = True\n")
    berth("evaluate", "sweep/3", "env.kwargs.pay=7", "seed=99")
    (berth.cwd / "paper/curves-Other-v0.pdf").touch()
    said = berth("report", "sweep", "--score", "unseen", "--out", "paper")
    assert "2 versions of your code" in said.stderr and "1 unscored" in said.stdout
    assert "figures: curves-Other-v0.pdf." in said.stderr


def test_a_job_that_was_lengthened_alone_is_no_model_for_added_seeds(tmp_path):
    def job(seed, total):
        values = resolved(CommandLine().compose()) | {"seed": seed, "total_timesteps": total}
        return StoredJob(seed, [f"seed={seed}"], tmp_path, values, tmp_path)

    [added] = added_jobs(tmp_path, [job(0, 128), job(1, 64)], "seed=4")
    assert (added.values["seed"], added.values["total_timesteps"]) == (4, 64)


def test_any_sb3_file_is_scored_with_its_own_normaliser(berth):
    envs = VecNormalize(make_vec_env("Pendulum-v1"), clip_obs=0.5)
    model = sb3.A2C("MlpPolicy", envs, seed=0).learn(100)
    model.save(berth.cwd / "theirs.zip")
    envs.save(berth.cwd / "vecnormalize.pkl")
    assert "Add env=" in berth("evaluate", "theirs.zip", code=2).stderr
    assert "not an SB3 model" in berth("evaluate", "my_app.py", "env=Pendulum-v1", code=2).stderr
    said = berth("evaluate", "theirs.zip", "env=Pendulum-v1", "eval.episodes=1", "--json")
    result, env = json.loads(said.stdout), envs.venv.envs[0]
    (observation, _), total = env.reset(seed=result["seeds"][0]), 0
    for _ in range(200):
        action, _ = model.predict(envs.normalize_obs(observation), deterministic=True)
        observation, reward, *_ = env.step(action)
        total += reward
    assert result["mean_return"] == pytest.approx(total, rel=1e-5)


@pytest.mark.slow
def test_a_files_algorithm_is_told_from_its_contents(tmp_path):
    kinds = {"ppo": sb3.PPO, "a2c": sb3.A2C, "dqn": sb3.DQN, "sac": sb3.SAC, "td3": sb3.DDPG}
    kinds |= {
        name.lower(): getattr(sb3_contrib, name)
        for name in ("TQC", "QRDQN", "TRPO", "ARS", "CrossQ")
    }
    kinds |= {"ppo_lstm": sb3_contrib.RecurrentPPO, "maskable_ppo": sb3_contrib.MaskablePPO}
    for name, kind in kinds.items():
        env = "Pendulum-v1" if name in ("sac", "td3", "tqc", "crossq") else "CartPole-v1"
        kind("MlpLstmPolicy" if "lstm" in name else "MlpPolicy", env).save(tmp_path / name)
        assert algorithm_of(tmp_path / f"{name}.zip") == name
