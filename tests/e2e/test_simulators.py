"""Whole runs on simulators of our own. tests/real_simulators has mjlab and MuJoCo Playground."""

import json

import numpy as np
import onnxruntime
import pytest

from berth import Run
from berth.algorithms.observation_groups import unseen_by_actor
from berth.runs.checkpoints import Checkpoints
from berth.state.keeper import value_of
from tests.running import metrics

TASK = ("env=my_simulators:isaac_lab", "vecenv=native", "vecenv.n_envs=64", "hydra.run.dir=run")


def test_it_learns_is_resumed_evaluated_and_exported(berth):
    recipe = ("preset=rsl_rl", "policy.net_arch=[32]", "algo.random_episode_ages=true")
    berth(*TASK, *recipe, "total_timesteps=15360", "eval.every=7680")
    said = berth("resume", "run", "total_timesteps=30720")
    assert "fresh episodes" in said.stderr
    plan, rows = berth.read("plan.json"), metrics(berth.out)
    assert (plan["choices"]["data"]["value"], plan["engine_changes"]) == ("tensors", [])
    rollouts = [row for row in rows if "rollout/ep_rew_mean" in row]
    assert rollouts[-1]["rollout/ep_rew_mean"] > rollouts[1]["rollout/ep_rew_mean"] + 1
    assert (rollouts[3]["env/level"], rollouts[3]["Episode_Reward/distance"] > 0) == (2, True)
    assert [row["timesteps"] for row in rows if "eval/mean_reward" in row] == [
        *range(7680, 30721, 7680)
    ]

    layers = Checkpoints(berth.out).latest()["envs"][0]["state"]["state_dicts"]
    [adapter] = (state for name, state in layers.items() if "FiveValues" in name)
    assert value_of(adapter) == {"steps": 30720 // 64}  # evaluation's do not count

    berth(
        *TASK[:-1],
        "preset=rsl_rl",
        "total_timesteps=1",
        "init_from=run/model.zip",
        "hydra.run.dir=b",
    )
    assert unseen_by_actor(Run(berth.cwd / "b").policy().policy) == ["critic"]

    scored = json.loads(berth("evaluate", "--json", "run").stdout)
    assert scored["mean_return"] == pytest.approx(berth.read("run.json")["eval_return"], abs=1)
    berth("export", "run")
    graph = onnxruntime.InferenceSession(berth.out / "policy.onnx")
    assert [port.name for port in graph.get_inputs()] == ["policy"]
    seen = {"policy": np.float32([[0.5, -1]])}
    wanted, _ = Run(berth.out).policy().predict(seen, deterministic=True)
    assert graph.run(None, seen)[0] == pytest.approx(wanted, abs=1e-5)


@pytest.mark.parametrize(
    ("more", "simulators"), [("", 1), ("vecenv.step_timeout=99", 1), ("eval.kwargs.fault=0", 2)]
)
def test_evaluation_makes_a_second_simulator_only_when_asked(berth, more, simulators):
    (berth.cwd / "counted.py").write_text(
        "import my_simulators\n"
        "def make(num_envs, **more):\n"
        "    print('a simulator')\n"
        "    return my_simulators.RslRl(num_envs, **more)\n"
    )
    said = berth.train("env=counted:make", "vecenv=native", *more.split())
    assert said.stdout.count("a simulator\n") == simulators
    assert metrics(berth.out)[-1]["eval/mean_ep_length"] > 1
    assert all(process["observed"] for process in berth.read("plan.json")["processes"])


def test_a_replay_buffer_on_the_device_is_checkpointed(berth):
    sac = ("algo=sac", "env.action_limit=1", "policy.net_arch=[16]", "algo.buffer_size=9999")
    berth(*TASK, *sac, "total_timesteps=1280", "env.normalize=true")
    berth("resume", "run", "total_timesteps=2560")
    state = Checkpoints(berth.out).latest()["model"]["replay"]
    state["arrays"]["rewards/"].read_into(rewards := np.zeros((50, 64), np.float32))
    assert (state["pos"], (rewards[:40] < 0).all()) == (40, True)
    assert any("train/critic_loss" in row for row in metrics(berth.out))
