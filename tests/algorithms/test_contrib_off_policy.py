"""What TQC, QRDQN and CrossQ have beyond the cases of parity and of random changes."""

import inspect
import io
import logging
import math
import random

import pytest
import sb3_contrib
import torch
from sb3_contrib.common.utils import quantile_huber_loss
from stable_baselines3.common.env_util import make_vec_env

import berth
from berth.devices.learner_setup import choose_engine
from berth.jit.program import Backend
from berth.learn.quantiles import quantile_huber
from tests.algorithms.parity import assert_alike, built, settings_for, train, trained
from tests.api.test_algorithms import OFF_POLICY, learned
from tests.engine.changes import compare

TAPE = Backend("native")
USUAL_BACKENDS = {"TQC": TAPE, "QRDQN": TAPE, "CrossQ": Backend()}
slow = pytest.mark.slow


def with_gradient(loss, quantiles):
    quantiles = quantiles.clone().requires_grad_()
    value = loss(quantiles)
    return value.detach(), torch.autograd.grad(value, quantiles)[0]


def both_losses(quantiles, targets):
    """Berth's and sb3-contrib's, each with its gradient."""
    ours = with_gradient(lambda q: quantile_huber(q, targets), quantiles)
    theirs = with_gradient(
        lambda q: quantile_huber_loss(q, targets[:, None], sum_over_quantiles=False), quantiles
    )
    return ours, theirs


@pytest.mark.parametrize("seed", range(40))
def test_the_quantile_loss_and_its_gradient_are_sb3_contribs(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    rows, networks = draw.randint(1, 9), draw.randint(1, 3)
    scale, centre = 10 ** draw.uniform(-3, 4), draw.choice([0, 0, -1000])
    quantiles = centre + scale * torch.randn(rows, networks, draw.choice([1, 2, 25, 200]))
    targets = centre + scale * torch.randn(rows, draw.choice([1, 3, 46, 200]))
    if seed % 3 == 0:  # errors of exactly 0 and 1, where the loss changes its form
        quantiles, targets = quantiles.round(), targets.round()
    for ours, theirs in zip(*both_losses(quantiles, targets), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5 * theirs.abs().max().item())


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("spoiled", [0, 1])
def test_the_quantile_loss_hides_no_value_that_is_not_finite(spoiled, value):
    tensors = torch.randn(3, 2, 4), torch.randn(3, 5)
    tensors[spoiled].view(-1)[6] = value
    (loss, ours), (_, theirs) = both_losses(*tensors)
    assert not loss.isfinite()
    torch.testing.assert_close(ours, theirs, equal_nan=True)


def envs_for(name):
    return make_vec_env("CartPole-v1" if name == "QRDQN" else "Pendulum-v1", 2, seed=0)


def made(kind, name):
    settings = {"learning_rate": 1e-4, "policy_kwargs": {"net_arch": [16]}, **OFF_POLICY}
    return kind("MlpPolicy", envs_for(name), seed=0, device="cpu", **settings)


@slow
@pytest.mark.parametrize("name", USUAL_BACKENDS)
def test_a_script_gets_what_sb3_contrib_would_give_it_and_no_warning(name, caplog):
    def script(first, second):
        """Each class goes on from the other's file."""
        model = learned(made(first, name))
        model.save(archive := io.BytesIO())
        return model, learned(second.load(archive, envs_for(name), device="cpu"))

    ours, theirs = getattr(berth, name), getattr(sb3_contrib, name)
    with caplog.at_level(logging.INFO, "berth"):
        (fast, from_fast), (stock, from_stock) = script(ours, theirs), script(theirs, ours)
    assert_alike(fast, stock)
    assert_alike(from_stock, from_fast)
    for model in (fast, from_stock):
        engine = model.fast_engine
        assert (engine.backend, engine.is_flat) == (USUAL_BACKENDS[name], True)
    assert caplog.messages == []


@pytest.mark.parametrize("name", USUAL_BACKENDS)
def test_it_is_sb3_contribs_class_with_its_signatures(name):
    def outline(method):
        return [(p.name, p.default, p.kind) for p in inspect.signature(method).parameters.values()]

    ours, theirs = getattr(berth, name), getattr(sb3_contrib, name)
    assert (issubclass(ours, theirs), ours.__name__) == (True, name)
    for method in ("__init__", "learn", "train", "load", "predict", "collect_rollouts", "save"):
        assert outline(getattr(ours, method)) == outline(getattr(theirs, method)), method


class Decayed:
    """Each extra loss is the term that Adam's `weight_decay` adds."""

    DECAY = 0.5

    def decay(self, parameters):
        return self.DECAY / 2 * sum(parameter.square().sum() for parameter in parameters)


class DecayedQ(Decayed):
    def extra_loss(self, batch):
        return self.decay(self.quantile_net.parameters())


class DecayedSoft(Decayed):
    def extra_actor_loss(self, batch):
        return self.decay(self.actor.parameters())

    def extra_critic_loss(self, batch):
        return self.decay(self.critic.parameters())

    def extra_ent_coef_loss(self, batch):
        return self.decay([self.log_ent_coef])


@slow
@pytest.mark.parametrize("name", USUAL_BACKENDS)
def test_an_extra_loss_is_the_same_as_a_term_in_the_loss(name):
    losses = DecayedQ if name == "QRDQN" else DecayedSoft
    ours = made(type("Decayed", (losses, getattr(berth, name)), {}), name)
    theirs = made(getattr(sb3_contrib, name), name)
    optimizers = [theirs.policy.optimizer] if name == "QRDQN" else [theirs.ent_coef_optimizer]
    optimizers += [] if name == "QRDQN" else [theirs.actor.optimizer, theirs.critic.optimizer]
    for optimizer in optimizers:
        optimizer.param_groups[0]["weight_decay"] = Decayed.DECAY
    for model in (ours, theirs):
        model.set_random_seed(0)
        if name != "QRDQN":
            model.log_ent_coef.data.fill_(-1)
        learned(model, 96)
    found, expected = ours.get_parameters(), theirs.get_parameters()
    torch.testing.assert_close(found.pop("policy"), expected["policy"], rtol=1e-3, atol=1e-5)
    for part, optimizer in found.items():
        for index, state in expected[part]["state"].items():
            moments = optimizer["state"][index]["exp_avg"], state["exp_avg"]
            torch.testing.assert_close(*moments, rtol=1e-3, atol=1e-4)


@slow
@pytest.mark.parametrize(
    ("case", "name", "values"),
    [
        ("tqc box", "top_quantiles_to_drop_per_net", (5, 0)),
        ("qrdqn discrete", "max_grad_norm", (0.01, None)),
        ("crossq box", "policy_delay", (1, 2)),
        ("crossq box", "ent_coef_optimizer", (None,)),
    ],
)
def test_an_option_of_its_own_may_change_between_updates(case, name, values):
    models = []
    for backend in (None, TAPE):
        model = trained(case, backend)
        for value in values:
            setattr(model, name, value)
            train(model, steps=12, reset_num_timesteps=False)
        models.append(model)
    assert_alike(*reversed(models))
    assert models[1].fast_engine.is_flat


@slow
@pytest.mark.parametrize("dropped", [7, 9])
def test_tqc_that_drops_every_quantile_does_as_sb3_contribs(dropped):
    compare(f"tqc box algo.top_quantiles_to_drop_per_net={dropped}", [], TAPE)


@slow
@pytest.mark.parametrize("case", ["tqc box", "qrdqn discrete"])
def test_a_patch_of_sb3_contribs_loss_is_used(case, monkeypatch):
    def doubled(*arguments, **named):
        return 2 * quantile_huber_loss(*arguments, **named)

    fast = built(case, TAPE)
    name = case.split()[0]
    monkeypatch.setattr(f"sb3_contrib.{name}.{name}.quantile_huber_loss", doubled)
    assert_alike(train(fast), trained(case, None))
    assert fast.fast_engine.backend is None


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("asked", ["auto", "native", "tape", "compile"])
def test_the_plan_says_that_crossq_is_never_recorded(asked, on_gpu):
    settings = settings_for(f"crossq box engine.backend={asked} engine.cuda_graphs=true")
    engine = choose_engine(settings, "mlp", on_gpu)
    assert (engine.fast, engine.backend, engine.graphs) == (True, "eager", False)
    assert "batch renormalisation" in engine.backend_why
