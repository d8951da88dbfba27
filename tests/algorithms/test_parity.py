"""From one seed, the fast engine and stock SB3 collect the same steps and make the same updates."""

import importlib.metadata
import io
import re

import pytest
import stable_baselines3 as sb3
import torch
from packaging.requirements import Requirement
from stable_baselines3.common.logger import Logger

import berth
from berth.devices.learner_setup import ACTIVATIONS, choose_engine
from berth.jit.program import Backend
from berth.learn import ppo
from berth.sb3 import off_policy, on_policy
from berth.sb3.collectors import RolloutCollector
from berth.sb3.compatibility import choose_policy
from berth.sb3.startup_check import TESTED, needs_check
from tests.algorithms.parity import (
    CASES,
    CONTRIB_CASES,
    assert_alike,
    settings_for,
    start_up_check,
    trained,
)
from tests.making import vec_env

ALL_CASES = [
    pytest.param(case, marks=[pytest.mark.slow] if number % 10 else [])
    for number, case in enumerate([*CASES, *CONTRIB_CASES])
]


@pytest.mark.parametrize("case", ALL_CASES)
def test_it_matches_sb3(case):
    stock = trained(case, None)
    settings = settings_for(case)
    engine = choose_engine(settings, choose_policy(settings, stock.observation_space), False)
    assert engine.fast
    for name in {engine.backend, "eager"}:
        fast = trained(case, Backend(name), watched=name == "eager")
        assert_alike(fast, stock)
        is_flat = name == "native" or "my_nets" not in case
        assert (fast.fast_engine.changes, fast.fast_engine.is_flat) == ([], is_flat)


@pytest.mark.parametrize("case", ["ppo discrete", "td3 box64 algo.learning_rate=1e-4"])
@pytest.mark.parametrize("activation", ACTIVATIONS.split())
@pytest.mark.slow
def test_every_activation_that_is_recorded_matches_sb3(case, activation):
    case += f" policy.activation_fn={activation}"
    fast = trained(case, Backend("native"))
    assert_alike(fast, trained(case, None))
    assert fast.fast_engine.changes == []


@pytest.mark.parametrize("n_envs", [1, 2])
def test_many_batches_gathered_at_once_are_sb3s(n_envs, monkeypatch):
    monkeypatch.setattr("berth.sb3.off_policy._GATHERED", 1000)  # so that there are several lots
    case = f"dqn discrete algo.gradient_steps=25 algo.learning_rate=1e-4 vecenv.n_envs={n_envs}"
    assert_alike(trained(case, Backend("native")), trained(case, None))


def test_a_dead_units_moments_never_stay_denormal():
    model = berth.DQN("MlpPolicy", "CartPole-v1", learning_starts=8, device="cpu", seed=0).learn(16)
    first = model.q_net.q_net[0]
    with torch.no_grad():
        first.bias[0] = -1e6
    state, before = model.policy.optimizer.state[first.weight], first.weight[0].clone()
    state["exp_avg"][0], state["exp_avg_sq"][0] = 1e-42, 1e-42
    model.train(64, 8)
    assert state["exp_avg"][0].tolist() == [0] * 4
    assert (state["exp_avg_sq"][0] > torch.finfo(torch.float32).tiny).all()
    assert torch.equal(first.weight[0], before)


@pytest.mark.parametrize("case", ["ppo discrete", "sac box64"])
@pytest.mark.slow
def test_compiled_updates_match_sb3(case):
    case += " algo.batch_size=8"
    fast = trained(case, Backend("compile"))
    assert_alike(fast, trained(case, None))
    assert fast.fast_engine.changes == []


@pytest.mark.parametrize("case", ["ppo box", "a2c box", "dqn discrete", "sac box", "td3 box"])
@pytest.mark.slow
def test_stock_sb3_carries_on_from_a_saved_model_as_it_would_from_its_own(case):
    models = []
    for backend in (Backend("native"), None):
        model, archive = trained(case, backend), io.BytesIO()
        model.save(archive)
        algorithm = getattr(sb3, case.split()[0].upper())
        models.append(algorithm.load(archive, vec_env(settings_for(case)), device="cpu"))
        models[-1].set_logger(Logger(None, []))
        models[-1].learn(48, log_interval=None)
    assert set(vars(models[0])) == set(vars(models[1]))
    for ours, theirs in zip(*(model.policy.parameters() for model in models), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("case", [*CASES[::3], *CONTRIB_CASES[:3]])
@pytest.mark.slow
def test_the_start_up_check_passes_a_right_update(case):
    assert start_up_check(case, Backend()) == ""


@pytest.mark.parametrize(
    ("case", "owner", "name", "spoil", "part"),
    [
        ("ppo box", ppo, "total_loss", lambda loss: -loss, "update"),
        ("ppo box", RolloutCollector, "_values", lambda values: values + 1, "returns"),
        ("ppo box", on_policy, "act", lambda acted: -acted, "actions"),
        ("td3 box", off_policy, "_explore", lambda actions: -actions, "actions"),
    ],
)
@pytest.mark.slow
def test_the_start_up_check_catches_a_wrong_one(monkeypatch, case, owner, name, spoil, part):
    right = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: spoil(right(*arguments)))
    assert start_up_check(case, Backend()).startswith(f"its {part} ")


def test_the_tape_is_checked_on_a_version_that_the_tests_have_not_seen(monkeypatch):
    monkeypatch.setattr(torch, "__version__", f"{TESTED[torch]}0+cpu")
    assert not needs_check(Backend("native"), "cpu")
    monkeypatch.setattr(torch, "__version__", "2.130.0")
    assert needs_check(Backend("native"), "cpu")


@pytest.mark.parametrize(
    ("case", "why"),
    [
        ("ppo box policy.optimizer_class=SGD", "the optimiser is SGD"),
        ("ppo box policy.optimizer_kwargs.amsgrad=true", "has amsgrad"),
    ],
)
def test_the_plan_foresees_what_cannot_be_recorded(case, why):
    engine = choose_engine(settings_for(case), "mlp", False)
    assert (engine.backend, why in engine.backend_why) == ("eager", True)
    fast = trained(case, Backend("native"))
    assert fast.fast_engine.backend == Backend()
    assert_alike(fast, trained(case, None))


def test_no_sb3_is_accepted_but_the_tested_one():
    requirements = map(Requirement, importlib.metadata.requires("berth-rl"))
    ranges = [each.specifier for each in requirements if re.match("stable-b|sb3-", each.name)]
    assert len(ranges) == 2
    for accepted in ranges:
        assert f"{TESTED[sb3]}99" in accepted
        assert not list(accepted.filter(["2.8.9", "2.10.0", "3.0"]))
