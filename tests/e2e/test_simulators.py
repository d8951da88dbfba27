"""Whole runs on simulators of our own. tests/real_simulators has the real ones."""

import json
import shutil

import numpy as np
import onnxruntime
import psutil
import pytest

from berth import Run
from berth.sb3.observation_groups import unseen_by_actor
from berth.state.keeper import value_of
from berth.stored.checkpoints import Checkpoints
from tests.manual import commands
from tests.running import ROOT, finish, metrics, wait_until

TASK = ("env=my_simulators:isaac_lab", "vecenv=native", "vecenv.n_envs=64", "hydra.run.dir=run")
ROUGH = (*TASK[1:], "algo.n_steps=7", "algo.batch_size=448", "algo.n_epochs=1", "eval.episodes=4")


def test_it_learns_is_resumed_evaluated_and_exported(berth):
    recipe = ("preset=rsl_rl", "policy.net_arch=[32]", "algo.random_episode_ages=true")
    berth(*TASK, *recipe, "total_timesteps=15360", "eval.every=7680")
    said = berth("resume", "run", "total_timesteps=30720")
    assert "fresh episodes" in said.stderr and "cannot hold" not in said.stderr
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


def levels(folder):
    return [row["Curriculum/level"] for row in metrics(folder) if "Curriculum/level" in row]


def test_the_manuals_isaac_lab_is_stopped_and_goes_on_from_its_levels(berth):
    berth.start_afresh()
    commands("simulators.md", berth.cwd)
    shutil.copytree(ROOT / "tests/simulators/isaac_lab", berth.cwd, dirs_exist_ok=True)
    running = berth.start("env=sims:isaac_lab", *ROUGH, "total_timesteps=1e9", "eval.every=448")
    wait_until(lambda: (berth.out / "best").exists() or running.poll() is not None)
    [worker] = psutil.Process(running.pid).children()
    worker.terminate()  # as a scheduler does to every process
    running.terminate()
    assert "Saved at" in finish(running, 143).stdout
    steps = berth.read("run.json")["timesteps"]
    berth("resume", "run", f"total_timesteps={steps + 896}")
    # Each rollout is one episode, and each evaluation has all four grounds.
    assert levels(berth.out) == pytest.approx([3 + n + 1 / 7 for n in range(steps // 448 + 2)])
    assert {row.get("eval/mean_reward") for row in metrics(berth.out)} == {None, 7 * 1.5}


def test_shared_evaluation_has_every_ground_and_puts_the_curriculum_back(berth):
    shared = ("eval.shared=true", "eval.every=448", "algo.random_episode_ages=true")
    berth("env=my_simulators:Rough", *ROUGH, *shared, "total_timesteps=2240")
    assert [process["name"] for process in berth.read("plan.json")["processes"]] == ["learner"]
    assert {row.get("eval/mean_reward") for row in metrics(berth.out)} == {None, 7 * 1.5}
    # Its episodes all start anew at random ages, and a shortened one is no cause to go down.
    first, *later = levels(berth.out)
    assert len(later) == 4 and min(later) > first - 0.5


@pytest.mark.parametrize(("every", "count"), [("auto", 2), (25000, 4)])
def test_evaluations_are_spaced_out_only_if_no_spacing_was_asked_for(berth, every, count):
    sizes = ("vecenv.n_envs=4096", "algo.n_steps=7", "algo.batch_size=28672", "algo.n_epochs=1")
    task = ("env=my_simulators:Rough", "vecenv=native", "policy.net_arch=[4]", "hydra.run.dir=run")
    berth(*task, *sizes, f"eval.every={every}", "total_timesteps=110000")
    assert sum("eval/mean_reward" in row for row in metrics(berth.out)) == count


def test_a_simulator_may_change_its_process(berth):
    (berth.cwd / "assets").mkdir()
    task = ("env=my_simulators:Genesis", "env.kwargs.folder=assets", "vecenv=native")
    writes = "callbacks=[{stable_baselines3.common.callbacks.CheckpointCallback: %s}]"
    berth.train(*task, writes % "{save_freq: 32, save_path: kept}")
    plan = berth.read("plan.json")
    assert (plan["choices"]["data"]["value"], plan["engine_changes"]) == ("tensors", [])
    assert list(berth.cwd.glob("kept/*.zip")) and not list(berth.cwd.glob("assets/*"))
    scored = json.loads(berth("evaluate", "--json", "run", "seed=0").stdout)
    assert scored["mean_return"] == pytest.approx(berth.read("run.json")["eval_return"])


def test_a_replay_buffer_on_the_device_is_checkpointed(berth):
    sac = ("algo=sac", "env.action_limit=1", "policy.net_arch=[16]", "algo.buffer_size=9999")
    berth(*TASK, *sac, "total_timesteps=1280", "env.normalize=true")
    berth("resume", "run", "total_timesteps=2560")
    state = Checkpoints(berth.out).latest()["model"]["replay"]
    state["arrays"]["rewards/"].read_into(rewards := np.zeros((50, 64), np.float32))
    assert (state["pos"], (rewards[:40] < 0).all()) == (40, True)
    assert any("train/critic_loss" in row for row in metrics(berth.out))
