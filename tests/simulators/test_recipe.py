"""rsl_rl's recipe as options of PPO. tests/real_simulators holds it to rsl_rl itself."""

import io

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch

from berth.config.algorithms import Adaptive
from berth.jit.program import Backend
from berth.sb3.observation_groups import unseen_by_actor
from tests.algorithms.parity import assert_alike, trained
from tests.making import config
from tests.simulators.learning import Learner

WHOLE = (
    "algo.learning_rate=adaptive_1e-3 algo.normalize_advantage=rollout algo.clip_range_vf=0.05 "
    "algo.pessimistic_value_clip=true algo.clip_networks_apart=true algo.linear_std=true "
    "algo.ent_coef=0.01 algo.desired_kl=0.001"
)


@pytest.mark.parametrize("backend", ["native", "eager"])
@pytest.mark.parametrize(
    "case",
    [
        f"ppo box {WHOLE}",
        f"ppo discrete {WHOLE} algo.shuffle_once=true",
        f"ppo box64 env.kwargs.observe=dict {WHOLE} algo.target_kl=0.01",
    ],
)
@pytest.mark.slow
def test_each_back_end_gives_what_sb3s_own_policy_and_optimiser_do(case, backend):
    fast, plain = trained(case, Backend(backend)), trained(case, None)
    rates = [model.policy.optimizer.param_groups[0]["lr"] for model in (fast, plain)]
    assert rates[0] == pytest.approx(rates[1]) != 1e-3
    assert_alike(fast, plain)
    assert fast.fast_engine.changes == []


def test_with_one_minibatch_and_nothing_else_on_it_is_sb3s_update():
    case = "ppo box algo.batch_size=16 algo.n_epochs=3 algo.clip_range_vf=0.1"
    ours = trained(f"{case} algo.shuffle_once=true algo.normalize_advantage=rollout", Backend())
    assert_alike(ours, trained(case, None))


@pytest.mark.parametrize(("desired", "rate"), [(1e-12, 1e-3 / 1.5**3), (1e3, 1e-3 * 1.5**3)])
def test_the_rate_follows_the_kl(desired, rate):
    case = f"ppo RslRl algo.learning_rate=adaptive_1e-3 algo.desired_kl={desired}"
    model = Learner(case).learn(1)  # four minibatches, of which the first has a KL of about 0
    assert model.logger.name_to_value["train/learning_rate"] == pytest.approx(rate, rel=0.51)


@pytest.mark.parametrize("case", ["ppo", "ppo engine=sb3", "a2c", "sac", "td3 engine=sb3"])
@pytest.mark.slow
def test_the_actor_never_learns_from_the_critics_observations(case):
    algo, *more = case.split()
    model = Learner(" ".join([algo, "isaac_lab", *more])).learn(4)
    model.save(archive := io.BytesIO())
    stock = getattr(sb3, algo.upper()).load(archive, device="cpu")
    assert (unseen_by_actor(stock.policy), model._n_updates > 0) == (["critic"], True)
    seen = {"policy": np.float32([0.3, -0.2]), "critic": np.float32([1, 2, 3])}
    actions, _ = model.predict(seen, deterministic=True)
    for other in (seen, seen | {"critic": -seen["critic"]}):
        assert stock.predict(other, deterministic=True)[0] == pytest.approx(actions)
    if algo == "ppo":
        values = [
            stock.policy.predict_values(stock.policy.obs_to_tensor(each)[0])
            for each in (
                seen,
                seen | {"policy": -seen["policy"]},
                seen | {"critic": -seen["critic"]},
            )
        ]
        assert (torch.equal(*values[:2]), torch.equal(*values[1:])) == (True, False)


def test_nested_groups_are_kept_apart_too():
    assert unseen_by_actor(Learner("ppo Nested").learn(2).policy) == ["critic_secret"]


def test_the_presets_sizes_follow_the_count_of_envs():
    settings = config(
        "preset=rsl_rl", "env=my_simulators:RslRl", "vecenv=native", "vecenv.n_envs=64"
    )
    assert (settings.algo.batch_size, settings.total_timesteps) == (64 * 6, 64 * 24 * 1000)
    assert settings.algo.learning_rate == Adaptive(1e-3)
