"""Whole runs on mjlab and MuJoCo Playground, on the CPU. The first compiles kernels for minutes."""

import json
import signal
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import stable_baselines3 as sb3

from berth import Run
from tests.running import finish, metrics, read_until

CARTPOLE = ("vecenv.n_envs=8", "total_timesteps=512", "env.kwargs.episode_length_s=1.0")


@pytest.fixture(autouse=True)
def compiled_once(berth):
    berth.env["WARP_CACHE_PATH"] = str(Path.home() / ".cache/warp")


def returns(folder):
    return [row["rollout/ep_rew_mean"] for row in metrics(folder) if "rollout/ep_rew_mean" in row]


def test_go1_is_trained_stopped_resumed_and_exported(berth):
    task = ("env=Mjlab-Velocity-Flat-Unitree-Go1", "vecenv.n_envs=8", "eval.max_steps=10")
    running = berth.start(*task, "checkpoint.grace=60", "checkpoint.every=384", "hydra.run.dir=run")
    read_until(running, " steps")
    while not list(berth.out.glob("checkpoints/*.zip")):
        read_until(running, " steps")
    running.send_signal(signal.SIGTERM)
    finish(running, 143)
    steps = berth.read("run.json")["timesteps"]
    assert "fresh episodes" in berth("resume", "run", f"total_timesteps={steps + 384}").stderr
    assert Run(berth.out).status == "finished"
    assert berth.read("plan.json")["choices"]["data"]["value"] == "tensors"
    assert any(name.startswith("Episode_Reward/") for row in metrics(berth.out) for name in row)

    berth("export", "run")
    graph = onnxruntime.InferenceSession(berth.out / "policy.onnx")
    [port] = graph.get_inputs()
    seen = {"actor": np.random.default_rng(0).normal(size=(3, port.shape[1])).astype(np.float32)}
    wanted, _ = Run(berth.out).policy().predict(seen, deterministic=True)
    assert (port.name, wanted.shape) == ("actor", (3, 12))
    assert graph.run(None, seen)[0] == pytest.approx(wanted, abs=1e-5)
    assert sb3.PPO.load(berth.out / "model.zip").policy.net_arch["pi"] == [512, 256, 128]


def test_a_task_of_the_users_own_is_swept_evaluated_and_filmed(berth):
    (berth.cwd / "my_robots.py").write_text(
        "from mjlab.tasks import registry as r\n"
        "stock = 'Mjlab-Cartpole-Balance'\n"
        "task, settings = r.load_env_cfg(stock), r.load_rl_cfg(stock)\n"
        "settings.algorithm.gamma = 0.9\n"
        "r.register_mjlab_task('Mjlab-Mine', task, task, settings)\n"
    )
    berth("-m", "env=my_robots:Mjlab-Mine", *CARTPOLE, "seed=1,2", "hydra.sweep.dir=run")
    runs = [Run(berth.out / name) for name in "01"]
    assert [run.config.algo.gamma for run in runs] == [0.9, 0.9]
    assert returns(runs[0].path) != returns(runs[1].path)
    assert runs[0].metrics()[-1]["eval/mean_ep_length"] == 20
    scored = json.loads(berth("evaluate", "--json", "run/0", "video=true").stdout)
    assert 0 < scored["mean_return"] <= 1
    assert (berth.cwd / scored["video"]).stat().st_size > 1000
    berth("report", "run")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("env=Mjlab-Cartpole-Balanse", "Did you mean Mjlab-Cartpole-Balance"),
        ("env=Mjlab-Cartpole-Balance env.kwargs.decimaton=2", "Did you mean decimation"),
        ("env=playground/CartpoleBalanse", "Did you mean CartpoleBalance"),
    ],
)
def test_a_wrong_name_is_refused(berth, overrides, message):
    assert message in berth(*overrides.split(), "vecenv.n_envs=2", code=2).stderr


def test_a_playground_tasks_return_rises(berth):
    task = ("env=playground/CartpoleBalance", "env.kwargs.episode_length=100", "vecenv.n_envs=256")
    berth(*task, "policy.net_arch=[64,64]", "total_timesteps=250000", "hydra.run.dir=run")
    assert berth.read("plan.json")["choices"]["data"]["value"] == "tensors"
    assert returns(berth.out)[-1] > max(90, returns(berth.out)[5] + 10)
    berth("evaluate", "run", "video=true", "eval.episodes=1")
    assert (berth.out / "videos/last.mp4").stat().st_size > 1000
