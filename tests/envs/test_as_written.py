"""An env gets what its user wrote, and is scored on whole episodes."""

import pytest

from berth import BerthError
from berth.config.schema import USUAL_MAX_STEPS
from berth.envs.make import make_env
from berth.envs.time_limits import declared_limit
from berth.evaluation import episodes
from tests.making import config, played, saved_run
from tests.running import metrics

TINY = ("algo.n_steps=16", "algo.batch_size=16", "algo.n_epochs=1", "vecenv=dummy")


def limit(steps):
    return f"env.wrappers=[{{gymnasium.wrappers.TimeLimit:{{max_episode_steps:{steps}}}}}]"


def length(env):
    env.reset()
    return next(n for n in range(1, 999) if any(env.step(env.action_space.sample())[2:4]))


@pytest.mark.parametrize("name", ["Counted", "Passing"])
def test_the_constructor_gets_the_arguments_that_gymnasium_would_keep(name):
    env, _ = make_env(
        config(f"env=my_wrappers:{name}", "env.kwargs={max_episode_steps:7,id:3}").env
    )
    assert (env.unwrapped.given, length(env)) == ((7, 3), 7)


@pytest.mark.parametrize(
    ("overrides", "steps"),
    [
        (f"env=Pendulum-v1 {limit(300)}", 300),
        (f"env=Pendulum-v1 {limit(30)}", 30),
        (f"env=Pendulum-v1 {limit(300)} env.kwargs.max_episode_steps=400", 300),
        ("env=my_wrappers:Refusing env.kwargs.max_episode_steps=9", 9),
    ],
)
def test_a_time_limit_takes_effect(overrides, steps):
    env, _ = make_env(config(*overrides.split()).env)
    assert length(env) == declared_limit(env) == steps


def test_a_time_limit_that_cannot_take_effect_is_refused():
    with pytest.raises(BerthError, match=r"TimeLimit of 300 .*max_episode_steps of 20 "):
        make_env(config("env=Pendulum-v1", limit(300), "env.kwargs.max_episode_steps=20").env)


def test_evaluation_is_cut_only_beyond_the_envs_own_limit_unless_it_is_told(tmp_path, monkeypatch):
    assert USUAL_MAX_STEPS == 27_000
    monkeypatch.setattr(episodes, "USUAL_MAX_STEPS", 10)
    saved_run(tmp_path, "env=my_wrappers:Counted", *TINY, "eval.episodes=1", steps=0)
    for overrides, expected in (
        ([], (10, True)),
        ([limit(25)], (25, False)),
        ([limit(25), "eval.max_steps=5"], (5, True)),
    ):
        [episode] = played(tmp_path, *overrides)
        assert (episode.length, episode.capped) == expected


@pytest.mark.parametrize(
    "ending", [limit(2), "env.wrappers=[my_wrappers.Ended]", "eval.max_steps=2"]
)
@pytest.mark.parametrize(("n_envs", "resets"), [(1, [1, 2, 3, 4, 5]), (2, [1, 1, 2, 2, 3])])
def test_evaluation_resets_once_an_episode(tmp_path, ending, n_envs, resets):
    task = "env=my_wrappers:Counted", f"vecenv.n_envs={n_envs}", "eval.episodes=5"
    saved_run(tmp_path, *task, *TINY, ending, steps=0)
    assert [episode.reward for episode in played(tmp_path)] == resets


def test_evaluate_plays_other_episodes_than_training_did(tmp_path):
    saved_run(tmp_path, "env=my_wrappers:Arm", *TINY, "seed=4", steps=0)
    own, unseen = ({each.seed for each in played(tmp_path, *more)} for more in (["seed=4"], []))
    assert len(own | unseen) == 20


@pytest.mark.parametrize(
    "name", ["scaled_rewards", "scaled_rewards_each", "scaled_rewards_together"]
)
def test_returns_are_counted_beneath_a_normaliser_in_the_envs_function(tmp_path, name):
    batched = ["vecenv=native"] * (name != "scaled_rewards")
    model = saved_run(tmp_path, f"env=my_wrappers:{name}", *TINY, "vecenv.n_envs=2", *batched)
    assert {episode["r"] for episode in model.ep_info_buffer} == {5}
    assert [episode.reward for episode in played(tmp_path, *batched)] == [5] * 10


def test_a_longer_limit_for_evaluation_that_a_wrapper_would_undo_is_refused(tmp_path):
    saved_run(tmp_path, "env=Pendulum-v1", *TINY, limit(30), steps=0)
    with pytest.raises(BerthError, match="of 40 would not take effect"):
        played(tmp_path, "env.kwargs.max_episode_steps=40")


def test_masks_may_come_one_array_to_a_part(tmp_path):
    task = "env=my_wrappers:Shelves", "algo=maskable_ppo", *TINY
    saved_run(tmp_path, *task, "vecenv.n_envs=3")
    assert [episode.reward for episode in played(tmp_path)] == [1] * 10
    with pytest.raises(BerthError, match=r"arrays of \[3, 2\] flags.*\[2, 3\]"):
        saved_run(tmp_path, *task, "env.kwargs.sizes=[3,2]")


def test_an_episode_without_success_has_failed(berth):
    berth.train("env=my_wrappers:Harbour", "vecenv=dummy", "eval.every=32", "eval.episodes=4")
    rates = {
        key: [row[key] for row in metrics(berth.out) if key in row]
        for key in ("rollout/success_rate", "eval/success_rate")
    }
    assert rates == {"rollout/success_rate": [0.25] * 3, "eval/success_rate": [0.5, 0]}
