"""mjlab on the CPU. The first test compiles kernels for minutes."""

import importlib
import json

import numpy as np
import onnxruntime
import pytest
import stable_baselines3 as sb3

from berth import Run
from berth.simulators.tasks import make_task
from berth.state.keeper import value_of
from berth.stored.checkpoints import Checkpoints
from tests.real_simulators.runs import from_the_manual, logged, stopped_and_resumed
from tests.running import metrics, weights
from tests.simulators import contracts

ROUGH = "Mjlab-Velocity-Rough-Unitree-Go1"
CARTPOLE = ("vecenv.n_envs=8", "total_timesteps=512", "env.kwargs.episode_length_s=1.0")


def returns(folder):
    return [row["rollout/ep_rew_mean"] for row in metrics(folder) if "rollout/ep_rew_mean" in row]


def test_go1_is_trained_stopped_resumed_and_exported(berth):
    task = from_the_manual(berth, "Mjlab-Velocity-Flat-Unitree-Go1")
    sizes = ("vecenv.n_envs=8", "eval.max_steps=10", "eval.every=384")
    stopped_and_resumed(berth, *task, *sizes, more=384)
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
    ],
)
def test_a_wrong_name_is_refused(berth, overrides, message):
    assert message in berth(*overrides.split(), "vecenv.n_envs=2", code=2).stderr


def terrain_in_checkpoint(berth):
    layers = Checkpoints(berth.out).latest()["envs"][0]["state"]["state_dicts"]
    [adapter] = (value_of(state) for name, state in layers.items() if "FiveValues" in name)
    return {name: adapter[name].tolist() for name in ("terrain_levels", "env_origins")}


@pytest.mark.parametrize("shared", ["false", "true"])
def test_evaluation_and_a_resume_leave_the_robots_on_their_terrain(berth, shared):
    sizes = ("vecenv.n_envs=8", "eval.episodes=4", "eval.max_steps=10", "eval.every=192")
    task = (f"env={ROUGH}", *sizes, f"eval.shared={shared}", "algo.random_episode_ages=false")
    berth(*task, "algo.n_steps=2", "total_timesteps=16", "hydra.run.dir=run")
    before = terrain_in_checkpoint(berth)
    assert len(set(before["terrain_levels"])) > 1
    berth("resume", "run", "total_timesteps=32")
    assert len(logged(berth, "eval/mean_reward")) == 2
    assert terrain_in_checkpoint(berth) == before


def test_training_is_the_same_with_and_without_evaluation(berth):
    for every in (0, 192):
        task = ("env=Mjlab-Cartpole-Balance", *CARTPOLE, f"eval.every={every}")
        berth(*task, f"hydra.run.dir={every}")
    assert weights(berth.cwd / "0") == weights(berth.cwd / "192")


class TestRough(contracts.WithTerrain):
    @pytest.fixture(scope="class")
    @classmethod
    def env(cls):
        # In so short an episode, a start beside the origin would count as a long walk.
        at_origin = {"reset_base": {"params": {"pose_range": {"x": [0, 0], "y": [0, 0]}}}}
        return make_task(ROUGH, 8, 0, {"episode_length_s": 0.2, "events": at_origin})


class TestRslRlsWrapper(contracts.RslRls):
    @pytest.fixture
    def env(self):
        env = make_task("Mjlab-Cartpole-Balance", 4, 0, {"episode_length_s": 0.5})
        return importlib.import_module("mjlab.rl").RslRlVecEnvWrapper(env)
