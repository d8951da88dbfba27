"""Evaluation on a simulator is a fair sample, and neither it nor a resume moves the curriculum."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from berth.envs.interface import Interface
from berth.envs.wrapped import WrappedEnvs
from berth.errors import RequestError
from berth.evaluation.episodes import EvaluationEnvs, share_episodes
from tests.making import config, evaluation_pool, node, plan_for, vec_env
from tests.simulators.learning import Learner

NATIVE = ("vecenv=native", "vecenv.n_envs=64")


@given(st.integers(1, 200), st.integers(1, 5000), st.integers(0, 2**31))
def test_each_part_of_a_batch_plays_its_share(episodes, n_envs, seed):
    shares = share_episodes(episodes, n_envs, seed)
    assert sorted(number for share in shares for number in share) == list(range(episodes))
    assert len(shares) == n_envs and shares[0][0] == 0
    counts = [len(share) for share in shares]
    assert max(counts) - min(counts) <= 1
    if episodes < n_envs:
        half = n_envs // 2
        assert sum(counts[:half]) == pytest.approx(episodes * half / n_envs, abs=2)


def test_terrains_that_are_dealt_in_turn_are_all_played():
    played = [index for index, share in enumerate(share_episodes(64, 4096, 0)) if share]
    kinds = Counter(index % 4 for index in played)
    assert len(kinds) == 4 and min(kinds.values()) >= 8


@pytest.mark.parametrize(
    ("overrides", "workers"),
    [
        ("env=my_simulators:RslRl", 1),
        ("env=my_simulators:RslRl eval.shared=true", 0),
        ("env=my_simulators:RslRl eval.shared=true vecenv.step_timeout=9", 0),
        ("env=CartPole-v1", 0),
    ],
)
def test_a_simulator_of_the_users_is_evaluated_in_a_process_of_its_own(overrides, workers):
    plan = plan_for(config(*NATIVE, *overrides.split()), node([]))
    assert (len(plan.eval_workers), plan.eval_envs) == (workers, 10)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("vecenv=dummy", "eval.shared is for a simulator"),
        ("vecenv=native eval.background=true", "eval.background needs a second"),
        ("vecenv=native eval.kwargs.a=1", "eval.kwargs needs a second"),
    ],
)
def test_what_cannot_be_shared_is_refused(overrides, message):
    with pytest.raises(RequestError, match=message):
        config("eval.shared=true", *overrides.split())


@pytest.mark.parametrize("count", ["", "env.kwargs.num_envs=4096"])
def test_evaluations_simulator_is_small_whatever_count_its_function_has(count):
    settings = config("env=my_simulators:Rough", "vecenv=native", "eval.episodes=4", *count.split())
    assert EvaluationEnvs(settings, evaluation_pool(settings)).envs.num_envs == 4


@pytest.mark.parametrize("shape", ["isaac_lab", "RslRl", "ManiSkill"])
@pytest.mark.slow
def test_an_evaluation_does_not_depend_on_those_before(shape):
    settings = config(f"env=my_simulators:{shape}", "vecenv=native", "vecenv.n_envs=4")
    envs = EvaluationEnvs(settings, evaluation_pool(settings))
    policy = Learner(f"ppo {shape}").model.policy
    interface = Interface().with_spaces(policy.observation_space, policy.action_space)
    first, second = (envs.play(policy, interface) for _ in range(2))
    assert [episode.reward for episode in first] == [episode.reward for episode in second]
    assert (first[0].success is not None) == (shape == "ManiSkill")


def test_evaluations_simulator_has_what_a_wrapper_learnt_in_training_and_holds_it_still():
    settings = config("env=my_simulators:Centred", *NATIVE)
    training = WrappedEnvs(vec_env(settings), settings)
    training.envs.reset()
    training.read()
    for _ in range(3):
        training.envs.step(np.zeros((64, 2), np.float32))
    statistics = training.read()
    assert statistics["Centred"]["frozen"] == ["mean"]
    mean = training.envs.get_attr("mean", 0)[0].running_mean.numpy()

    envs = EvaluationEnvs(settings, evaluation_pool(settings))
    spaces = training.envs.observation_space, training.envs.action_space
    for _ in range(2):
        envs.prepare(Interface(statistics=statistics).with_spaces(*spaces))
        seen = [envs.start([1] * 10)]
        seen += [envs.step(np.zeros((10, 2), np.float32))[0] for _ in range(3)]
        for each in seen:
            assert each["policy"] == pytest.approx(each["critic"][:, :2] + 5 - mean, abs=1e-5)
        clock = envs.envs.get_attr("clock", 0)[0]
        envs.step(np.zeros((10, 2), np.float32))
        assert envs.envs.get_attr("clock", 0) == [clock + 0.5]


@pytest.mark.parametrize("n_envs", [2, 8])
def test_moments_in_a_tasks_own_class_are_found_whatever_the_count_of_envs(n_envs):
    settings = config("env=my_simulators:Standardised", *NATIVE, f"vecenv.n_envs={n_envs}")
    training = WrappedEnvs(vec_env(settings), settings)
    training.envs.reset()
    training.read()
    training.envs.step(np.zeros((n_envs, 2), np.float32))
    assert training.read()["Standardised"]["frozen"] == ["obs_mean", "obs_var"]


def test_episodes_are_whole_though_a_reset_spreads_their_ages():
    settings = config("env=my_simulators:Spread", *NATIVE)
    envs = EvaluationEnvs(settings, evaluation_pool(settings))
    policy = Learner("ppo Spread").model.policy
    interface = Interface().with_spaces(policy.observation_space, policy.action_space)
    assert {episode.length for episode in envs.play(policy, interface)} == {7}


def test_ages_are_written_to_the_simulator_beneath_a_wrapper():
    model = Learner("ppo Centred vecenv.n_envs=64 algo.random_episode_ages=true").model
    assert len(model.env.get_attr("task", 0)[0].episode_length_buf.unique()) == 7


def test_a_last_observation_that_a_wrapper_has_passed_by_is_not_used():
    model = Learner("sac Stacked").collect(7)
    buffer = model.replay_buffer
    cut = buffer.timeouts.astype(bool)
    assert cut.any() and (buffer.next_observations[cut] == buffer.observations[cut]).all()


def test_a_simulators_own_state_outlasts_the_reset_of_a_resume():
    settings = config("env=my_simulators:Staged", *NATIVE)
    stopped, resumed = vec_env(settings), vec_env(settings)
    actions = stopped.action_space.sample()[None].repeat(64, 0).clip(-1, 1)
    stopped.reset()
    for _ in range(5):
        stopped.step(actions)
    resumed.pool.each("resume", stopped.pool.each("save", {0: None}))
    resumed.reset()
    resumed.step(actions)
    assert resumed.env_method("take_logs", indices=0) == [{"stage": 5}]


def test_a_curriculum_in_plain_attributes_outlasts_that_reset_too():
    settings = config("env=my_simulators:Promoting", *NATIVE)
    stopped, resumed = vec_env(settings), vec_env(settings)
    stopped.reset()
    stopped.reset()
    stopped.step(np.zeros((64, 2), np.float32))
    resumed.pool.each("resume", stopped.pool.each("save", {0: None}))
    resumed.reset()
    for name in ("stage", "reach", "grades"):
        assert np.array_equal(resumed.get_attr(name, 0)[0], stopped.get_attr(name, 0)[0]), name
    assert resumed.get_attr("noise", 0)[0].tolist() == [1] * 64  # that is the new episodes'
