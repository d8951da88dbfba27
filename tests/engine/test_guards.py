"""Whatever users' code does to a model, the fast engine goes on giving SB3's results."""

import copy
import logging
import random

import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution
from stable_baselines3.common.policies import ActorCriticPolicy

from berth.jit.program import Backend
from tests.algorithms.parity import assert_alike, built, close, train, trained
from tests.engine.changes import ANY, CHANGES, Meddler, compare, random_trial

TAPE = Backend("native")
FAMILIES = ["ppo box", "a2c discrete", "dqn discrete", "sac box", "td3 box"]
# PPO and A2C share their engine's code, as do SAC and TD3, so changes take them in turn.
ALIKE = (["ppo box", "dqn discrete", "td3 box"], ["a2c discrete", "dqn discrete", "sac box"])


def outcomes(model):
    return [change.outcome for change in model.fast_engine.changes]


@pytest.mark.parametrize(
    ("name", "case"),
    [(name, case) for turn, name in enumerate(CHANGES) for case in ALIKE[turn % 2]],
)
@pytest.mark.slow
def test_a_change_is_adopted_or_fallen_back_from(case, name):
    fast, expected = compare(case, [(name, "step", 13, False)], TAPE), CHANGES[name][1]
    if expected is ...:
        assert fast.fast_engine.backend == TAPE
    elif expected is not ANY:
        assert outcomes(fast)[-1:] == ([expected] if expected else [])


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 100))]
)
def test_random_changes_at_random_moments(seed):
    case, plan = random_trial(seed)
    compare(case, plan, random.Random(seed).choice([TAPE, TAPE, Backend()]))


@pytest.mark.parametrize("case", FAMILIES)
@pytest.mark.slow
def test_annealing_needs_no_new_recording(case):
    plan = [(name, "step", 0, True) for name in ("anneal", "anneal_the_optimisers_options")]
    meddler = Meddler(plan)
    model = train(built(case, TAPE), meddler)
    before = model.fast_engine.jit.recorder.recordings
    train(model, meddler, reset_num_timesteps=False)
    assert (model.fast_engine.backend, model.fast_engine.jit.recorder.recordings) == (TAPE, before)


@pytest.mark.slow
def test_a_change_at_every_step_is_said_once_and_ends_the_recording(caplog):
    meddler = Meddler([("load_from_vector", "step", 0, True)])
    with caplog.at_level(logging.INFO, "berth"):
        model = train(built("a2c discrete", TAPE), meddler, steps=64)
    assert outcomes(model) == ["adopted", "eager"]
    assert ["memory was replaced" in caplog.messages[0], len(caplog.messages)] == [True, 2]


@pytest.mark.parametrize("case", FAMILIES)
@pytest.mark.slow
def test_a_second_learn_goes_on_from_what_was_done_in_between(case):
    models = []
    for backend in (None, TAPE):
        model = trained(case, backend, watched=False)
        model.policy.load_from_vector(model.policy.parameters_to_vector() * 0.5)
        models.append(train(model))
    assert_alike(*reversed(models))
    assert models[1].fast_engine.backend == TAPE


@pytest.mark.parametrize(
    ("extractor", "cause"),
    [
        ("Double", "not a contiguous float32"),
        ("SpareHead", None),
        ("Renormed", "replaces a tensor's memory"),
        ("InPlace", "changes its input in place"),
        ("Alternating", "writes to Alternating.calls"),
        ("Fading", "writes to Fading.gain"),
    ],
)
@pytest.mark.parametrize("algo", ["ppo", "sac"])
@pytest.mark.slow
def test_a_users_network(algo, extractor, cause):
    case = (
        f"{algo} box64 env.kwargs.observe=vector policy.optimizer_kwargs.weight_decay=0.1 "
        f"policy.features_extractor_class=my_nets.{extractor}"
    )
    fast = compare(case, [], TAPE)
    assert fast.fast_engine.backend == (Backend() if cause else TAPE)
    assert [cause in change.cause for change in fast.fast_engine.changes] == [True] * bool(cause)


def test_an_input_of_another_dtype_gets_a_recording_of_its_own():
    """The first episode to be cut short ends on an observation of integers."""
    compare("a2c discrete env.kwargs.observe=vector env.wrappers=[my_envs.Wall]", [], TAPE)


@pytest.mark.parametrize(
    ("owner", "name", "outcome"),
    [(sb3.PPO, "train", "sb3"), (ActorCriticPolicy, "evaluate_actions", "eager")],
)
def test_a_method_that_is_replaced_in_sb3s_class_is_used(monkeypatch, owner, name, outcome):
    calls, plain = [], getattr(owner, name)
    model = built("ppo box", TAPE)
    monkeypatch.setattr(owner, name, lambda *arguments: (calls.append(1), plain(*arguments))[1])
    assert (outcomes(train(model)), bool(calls)) == ([outcome], True)


def test_another_of_sb3s_own_distributions_is_not_taken_for_the_usual_one():
    models = []
    for backend in (None, TAPE):
        model = built("ppo box64", backend)
        model.policy.action_dist = SquashedDiagGaussianDistribution(2)
        models.append(train(model))
    assert_alike(*reversed(models))


class Probabilities(BaseCallback):
    def _on_training_start(self):
        self.seen, self.names = [], set()

    def _on_step(self):
        self.seen.append(self.model.policy.action_dist.distribution.probs)
        self.names |= set(self.locals)
        return True


def test_a_callback_finds_sb3s_locals_and_its_last_distribution():
    ours, theirs = Probabilities(), Probabilities()
    trained("ppo discrete", TAPE, callback=ours)
    trained("ppo discrete", None, callback=theirs)
    close(torch.stack(ours.seen), torch.stack(theirs.seen), "probabilities")
    assert "terminal_value" in theirs.names <= ours.names


def test_a_copy_of_a_model_trains_its_own_weights():
    model = trained("ppo box", TAPE)
    before = model.policy.parameters_to_vector()
    twin = train(copy.deepcopy(model, {id(model.env): model.env}))
    assert (model.policy.parameters_to_vector() == before).all()
    assert (twin.policy.parameters_to_vector() != before).any()
