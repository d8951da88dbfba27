"""Research code in the application: its envs, its evaluation, and its state across a resume."""

import json

import numpy as np
import pytest

from berth import Run
from tests.running import cut_short, metrics, timeless, weights

EVERY_UPDATE = ("total_timesteps=160", "checkpoint.every=32", "checkpoint.keep=9", "preset=none")


def last(berth, name):
    return [row[name] for row in metrics(berth.out) if name in row][-1]


@pytest.mark.parametrize(
    "overrides",
    [
        "env=my_levels:Reacher callbacks=[my_research.Curriculum] vecenv=subproc",
        "env=my_levels:Reacher callbacks=[my_research.Direct] vecenv=dummy "
        "algo.class=my_research.Auxiliary",
        "env=my_levels:Ageing env.wrappers=[my_levels.Fading] callbacks=[my_research.Generous] "
        "vecenv.wrappers=[my_research.Bonus] algo.class=my_research.Shrinking",
        "env.wrappers=[gymnasium.wrappers.NormalizeObservation,gymnasium.wrappers.NormalizeReward] "
        "callbacks=[my_research.sb3s_callbacks] algo.learning_rate=my_research.ramp",
    ],
)
def test_it_keeps_the_engine_and_resumes_to_the_same_bits(berth, overrides):
    berth.train(*EVERY_UPDATE, *overrides.split())
    plan = berth.read("plan.json")
    outcomes = [change["outcome"] for change in plan["engine_changes"]]
    assert plan["choices"]["backend"]["value"] == "native"
    assert outcomes == ["python"] * ("Shrinking" in overrides)
    scores = berth.cwd / "scores/evaluations.npz"
    evaluated = scores.exists() and np.load(scores)["results"].tolist()
    copy = cut_short(berth.out, berth.cwd / "copy", 3)
    said = berth("resume", copy)
    assert json.loads((copy / "run.json").read_text())["exact"] is True, said.stderr
    assert weights(copy) == weights(berth.out)
    assert timeless(copy) == timeless(berth.out)
    assert evaluated == (scores.exists() and np.load(scores)["results"].tolist())


@pytest.mark.parametrize(
    ("change", "overrides"),
    [
        ("noise", "algo=td3 env=Pendulum-v1 algo.action_noise.std=0.1 algo.learning_starts=8"),
        ("normaliser", "env.normalize=true algo.learning_rate=my_research.counting"),
        (
            "hook",
            "env.wrappers=[my_levels.Forgetful] policy.features_extractor_class=my_nets.Fading",
        ),
        ("data", "env=Swimmer-v5 env.kwargs.max_episode_steps=5"),
    ],
)
def test_a_resume_keeps_what_a_callback_or_schedule_has_changed(berth, change, overrides):
    callbacks = f"callbacks=[{{my_research.Once:{{change:{change}}}}}]"
    usual = "device=cpu vecenv=dummy vecenv.n_envs=2 total_timesteps=48 eval.every=0 preset=none"
    usual += " algo.batch_size=16 checkpoint.every=16 checkpoint.keep=9 policy.net_arch=[8]"
    short = "" if "td3" in overrides else "algo.n_steps=8"
    berth(*f"{usual} {short} {callbacks} {overrides} hydra.run.dir=run".split())
    copy = cut_short(berth.out, berth.cwd / "copy", 1)
    said = berth("resume", copy)
    assert "Resuming exactly" in said.stdout, said.stderr
    assert weights(copy) == weights(berth.out)


def test_a_state_dict_that_cannot_be_stored_costs_only_the_exactness(berth):
    said = berth.train("callbacks=[my_research.Unsaveable]")
    assert said.stderr.count("cannot hold Unsaveable.state_dict()") == 1
    assert "it holds a StringIO" in berth("resume", "run", "total_timesteps=96").stderr
    assert berth.read("run.json")["exact"] is False


def test_evaluation_has_its_own_env_and_arguments(berth):
    own = ("env=my_levels:Reacher", "env.kwargs.level=2", "eval.env=my_levels:short")
    snapshots = "stable_baselines3.common.callbacks.CheckpointCallback"
    snapshots = f"callbacks=[{{{snapshots}:{{save_freq:32,save_path:'${{run_dir:}}/snaps'}}}}]"
    berth.train(*own, "eval.kwargs.level=9", "tracker=[wandb,TensorBoard]", snapshots)
    assert last(berth, "rollout/ep_rew_mean") == pytest.approx(20, abs=0.2)
    assert berth.read("run.json")["best_return"] == pytest.approx(45, abs=0.1)
    for pattern in ("tensorboard/events.*", "wandb/offline-run-*", "snaps/*.zip"):
        assert list(berth.out.glob(pattern)), pattern
    for typed, expected in (((), 45), (("env.kwargs.level=3",), 15)):
        scored = json.loads(berth("evaluate", "--json", "run", *typed).stdout)
        assert scored["mean_return"] == pytest.approx(expected, abs=0.1)


def test_an_evaluation_env_of_another_shape_is_refused_before_training(berth):
    said = berth.train("env=my_levels:Reacher", "eval.kwargs.size=3", code=2)
    assert "eval.kwargs" in said.stderr
    assert berth.read("run.json")["timesteps"] == 0


def test_a_wrong_argument_for_evaluation_is_named_as_that(berth):
    said = berth.train("env=my_levels:Reacher", "eval.kwargs.levle=3", code=2)
    assert "eval.kwargs laid over env.kwargs" in said.stderr


def test_a_vec_env_is_supplied_with_its_own_count_and_normaliser(berth):
    task = ("env=my_research:vec_env", "env.kwargs={normalize:true}", "vecenv=native")
    berth.train(*task, "vecenv.n_envs=1", "callbacks=[my_research.Curriculum]", "preset=none")
    assert berth.read("plan.json")["processes"][0]["planned"]["envs"] == [0, 1, 2]
    assert last(berth, "timesteps") == 96
    [moments] = Run(berth.out).policy().interface.normalizer.observations.values()
    assert moments["count"] == pytest.approx(99, abs=0.01)
    berth("resume", "run", "total_timesteps=144")
    episodes = [r["rollout/ep_rew_mean"] for r in metrics(berth.out) if "rollout/ep_rew_mean" in r]
    assert episodes[-1] > 17  # the fourth episode was on level 3


@pytest.mark.parametrize("more", ["", "vecenv.step_timeout=60"])
def test_pettingzoo_trains_through_supersuit(berth, more):
    berth.train("env=my_research:spread", "vecenv=native", "vecenv.n_envs=1", *more.split())
    assert (last(berth, "timesteps"), last(berth, "eval/mean_ep_length")) == (96, 6)
    assert last(berth, "rollout/ep_rew_mean") < 0
