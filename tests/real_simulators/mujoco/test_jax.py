"""Brax and MuJoCo Playground on the CPU."""

import pytest

from berth.simulators.tasks import make_task
from tests.real_simulators.runs import from_the_manual, logged, stopped_and_resumed
from tests.simulators import contracts


def test_a_brax_task_learns_and_is_stopped_resumed_and_evaluated(berth):
    task = (*from_the_manual(berth, "brax/inverted_pendulum"), "env.kwargs.episode_length=200")
    sizes = ("vecenv.n_envs=128", "policy.net_arch=[64,64]", "eval.every=3072")
    stopped_and_resumed(berth, *task, *sizes, more=122880)
    scores = logged(berth, "eval/mean_reward")
    assert scores[0] < 100 and max(scores) == 200


def test_the_manuals_function_for_brax_logs_its_metrics(berth):
    from_the_manual(berth, "brax/inverted_pendulum")
    task = ("env=sims:brax", "env.kwargs.task=hopper", "vecenv=native", "preset=rsl_rl")
    sizes = ("vecenv.n_envs=4", "eval.episodes=2", "eval.max_steps=20", "eval.every=96")
    stopped_and_resumed(berth, *task, *sizes, more=96)
    assert logged(berth, "env/reward_forward")


def test_a_playground_task_learns_and_is_stopped_resumed_evaluated_and_filmed(berth):
    task = ("env=playground/CartpoleBalance", "env.kwargs.episode_length=100", "vecenv.n_envs=256")
    stopped_and_resumed(berth, *task, "policy.net_arch=[64,64]", "eval.every=30720", more=220000)
    returns = logged(berth, "rollout/ep_rew_mean")
    assert returns[-1] > max(90, returns[4] + 10)
    berth("evaluate", "run", "video=true", "eval.episodes=1")
    assert (berth.out / "videos/last.mp4").stat().st_size > 1000


def test_playgrounds_budget_of_contacts_follows_the_count_of_envs():
    def budget(n_envs, **settings):
        return make_task("playground/CheetahRun", n_envs, 0, settings)._config.naconmax

    assert budget(8192) == 4 * budget(2048) > 0
    assert budget(8192, naconmax=77) == 77


@pytest.mark.parametrize(
    ("name", "message"),
    [("playground/CartpoleBalanse", "Did you mean CartpoleBalance"), ("brax/aunt", "mean ant")],
)
def test_a_wrong_name_is_refused(berth, name, message):
    assert message in berth(f"env={name}", "vecenv.n_envs=2", code=2).stderr


class TestJax(contracts.AnySimulator):
    gives_last = True

    @pytest.fixture(params=["brax/reacher", "playground/CartpoleBalance"])
    def env(self, request):
        return make_task(request.param, 4, 0, {"episode_length": 7})
