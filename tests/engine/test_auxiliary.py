"""Extra losses, modules and rewards give what a hand-written version on SB3 gives."""

import copy
import io
import random

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

import berth
from berth.jit.program import Backend
from tests.algorithms.parity import assert_alike, close, train
from tests.engine.test_own_code import SMALL, TAPE, made
from tests.simulators.learning import Learner
from tests.simulators.test_recipe import WHOLE

slow = pytest.mark.slow
METHODS = {"PPO": "extra_loss", "A2C": "extra_loss", "DQN": "extra_loss"}
METHODS |= {"SAC": "extra_actor_loss", "TD3": "extra_critic_loss"}


def predicting(algo, scale=lambda model: 1):
    """A class whose head learns to tell the next observation from the policy's features."""

    def extra_modules(self):
        size = self.observation_space.shape[0]
        return {"head": nn.Linear(8, size), "fixed": nn.Linear(size, size).requires_grad_(False)}

    def loss(self, batch):
        network = getattr(self, "critic" if algo == "TD3" else "actor", None)
        network = network or getattr(self, "q_net", self.policy)
        guess = self.head(network.features_extractor(batch.observations))
        return scale(self) * (guess - self.fixed(batch.next_observations)).square().mean()

    members = {"extra_modules": extra_modules, METHODS[algo]: loss, "needs_next_observations": True}
    return type("Predicting", (getattr(berth, algo),), members)


def on(backend, kind, algo, **settings):
    model = made(kind, algo, [], **settings)
    model.fast_engine.start(backend)
    return model


def assert_heads_alike(ours, theirs):
    assert_alike(ours, theirs)
    close(ours.head.weight, theirs.head.weight, "the head")


@pytest.mark.parametrize("algo", ["PPO", *(pytest.param(a, marks=slow) for a in list(METHODS)[1:])])
def test_a_head_is_trained_alike_on_every_back_end(algo):
    kind = predicting(algo)
    fresh = made(kind, algo, [])
    reference = train(on(None, kind, algo))
    assert not torch.equal(reference.head.weight, fresh.head.weight)
    assert torch.equal(reference.fixed.weight, fresh.fixed.weight)
    for backend in (TAPE, Backend()):
        fast = train(on(backend, kind, algo))
        assert_heads_alike(fast, reference)
        assert fast.fast_engine.changes == []
        recorded = fast.fast_engine.jit.examiner.users_functions
        assert any(code.co_name == "loss" for code in recorded) == (backend == TAPE)


def test_a_head_gets_adams_steps_at_the_models_rate():
    batches = []

    class Fitting(berth.A2C):
        def extra_modules(self):
            return {"head": nn.Linear(3, 1)}

        def extra_loss(self, batch):
            batches.append(batch.observations)
            return self.head(batch.observations).square().mean()

    model = made(Fitting, "A2C", learning_rate=0.01)
    head = copy.deepcopy(model.head)
    train(model)
    optimizer = torch.optim.Adam(head.parameters(), 0.01)
    for observations in batches:
        optimizer.zero_grad()
        head(observations).square().mean().backward()
        optimizer.step()
    assert len(batches) == 3
    close(model.head.weight, head.weight, "the head")


@pytest.mark.parametrize("algo", ["PPO", "DQN", "SAC", "TD3"])
@pytest.mark.parametrize(
    "scale", [lambda model: random.random(), lambda model: 1 + model._n_updates % 3]
)
@slow
def test_a_loss_that_cannot_be_recorded_runs_as_python(algo, scale):
    kind = predicting(algo, scale)
    reference = train(on(None, kind, algo), steps=48)
    fast = train(on(TAPE, kind, algo), steps=48)
    assert_heads_alike(fast, reference)
    if algo in ("PPO", "DQN") and fast.fast_engine.changes:
        assert fast.fast_engine.backend == TAPE


@pytest.mark.parametrize("algo", ["PPO", "SAC"])
@slow
def test_a_head_rests_once_its_loss_is_switched_off(algo):
    base = predicting(algo)
    loss = getattr(base, METHODS[algo])
    switched = {METHODS[algo]: lambda self, batch: loss(self, batch) if self.is_on else 0.0}
    model = on(TAPE, type("Switched", (base,), switched | {"is_on": True}), algo)
    before = train(model).head.weight.clone()
    model.is_on = False
    assert torch.equal(train(model).head.weight, before)
    assert [change.outcome for change in model.fast_engine.changes] == ["adopted"]


@pytest.mark.parametrize("is_replaced", [False, True])
@slow
def test_a_loss_may_call_an_earlier_copy_of_the_policy(is_replaced):
    class Anchored(berth.PPO):
        earlier = None

        def train(self):
            if is_replaced or self.earlier is None:
                self.policy.action_dist.distribution = None  # which holds a graph
                self.earlier = copy.deepcopy(self.policy).requires_grad_(False)
            super().train()

        def extra_loss(self, batch):
            then = self.earlier.get_distribution(batch.observations).distribution
            return torch.distributions.kl_divergence(
                then, self.policy.action_dist.distribution
            ).mean()

    fast, reference = (train(on(backend, Anchored, "PPO"), steps=56) for backend in (TAPE, None))
    assert_alike(fast, reference)
    assert fast.fast_engine.backend == TAPE
    assert [change.outcome for change in fast.fast_engine.changes] == ["python"] * is_replaced


def test_a_loss_that_runs_as_python_sees_the_last_steps_gradients():
    class Watching(berth.PPO):
        def extra_loss(self, batch):
            gradient = self.policy.action_net.weight.grad
            self.seen.append(0 if gradient is None else gradient.norm().item())
            return self.policy.value_net.weight.square().sum()

    models = []
    for backend in (TAPE, None):
        models.append(on(backend, Watching, "PPO"))
        models[-1].seen = []
        train(models[-1])
    close(models[0].seen, models[1].seen, "the norms")
    assert all(models[1].seen[1:])


@slow
def test_a_loss_that_draws_is_not_computed_for_a_step_that_is_dropped():
    kind = predicting("PPO", lambda model: torch.rand(()))
    settings = {"target_kl": 1e-7, "learning_rate": 0.01}
    reference = train(on(None, kind, "PPO", **settings))
    assert_heads_alike(train(on(TAPE, kind, "PPO", **settings)), reference)


@pytest.mark.parametrize("backend", [TAPE, Backend(), None])
@pytest.mark.slow
def test_a_parameter_that_nothing_trains_is_an_error(backend):
    class Forgetful(berth.A2C):
        def extra_loss(self, batch):
            return self.head(batch.observations).mean()

    model = on(backend, Forgetful, "A2C")
    model.head = nn.Linear(3, 1)
    with pytest.raises(berth.BerthError, match=r"head\.\w+ a gradient.*extra_modules"):
        train(model)
    model.own_optimizer = torch.optim.SGD(model.head.parameters())
    assert train(model).head.weight.grad.any()


@slow
def test_the_modules_are_saved_beside_what_stock_sb3_loads(tmp_path):
    kind = predicting("PPO")
    model = train(on(TAPE, kind, "PPO"))
    model.save(tmp_path / "model")
    assert not hasattr(sb3.PPO.load(tmp_path / "model", device="cpu"), "head")
    other = made(kind, "PPO", [])
    other.set_parameters(str(tmp_path / "model"), device="cpu")
    content = io.BytesIO()
    model.save(content)
    twin = made(kind, "PPO", [])
    twin.set_parameters(model.get_parameters())
    for loaded in (
        twin,
        other,
        kind.load(tmp_path / "model.zip"),
        kind.load(content, device="cpu"),
    ):
        torch.testing.assert_close(loaded.head.state_dict(), model.head.state_dict())
        torch.testing.assert_close(loaded.fixed.state_dict(), model.fixed.state_dict())
        states = (each.extra_optimizer.state_dict()["state"] for each in (loaded, model))
        torch.testing.assert_close(*states)


def test_modules_that_the_constructor_makes_are_taken():
    class Late(berth.A2C):
        def __init__(self, *arguments, **named):
            super().__init__(*arguments, **named)
            self.head = nn.Linear(3, 1)

        def extra_modules(self):
            return {"head": self.head, "features": self.policy.mlp_extractor}

    model = made(Late, "A2C")
    assert model.extra_optimizer.param_groups[0]["params"] == list(model.head.parameters())


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ([nn.ReLU()], "dict of modules"),
        ({"weight": nn.Parameter(torch.ones(1))}, "Put a parameter"),
        ({"policy": nn.ReLU()}, "has another policy"),
    ],
)
def test_what_is_no_dict_of_new_modules_is_refused(modules, message):
    kind = type("Odd", (berth.A2C,), {"extra_modules": lambda self: modules})
    with pytest.raises(berth.BerthError, match=message):
        made(kind, "A2C")


class Rewarded(gym.Wrapper):
    def reset(self, **options):
        self.before, info = super().reset(**options)
        return self.before, info

    def step(self, action):
        after, reward, *rest = super().step(action)
        bonus = self.before[0] - 2 * after[1]
        self.before = after
        return after, reward + bonus, *rest


class OwnEstimate(RolloutBuffer):
    def compute_returns_and_advantage(self, last_values, dones):
        self.rewards = np.tanh(self.rewards / 10)
        super().compute_returns_and_advantage(last_values, dones)


def with_bonus(algo):
    def extra_reward(self, batch):
        return batch.observations[:, 0] - 2 * batch.next_observations[:, 1]

    return type("Curious", (getattr(berth, algo),), {"extra_reward": extra_reward})


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("PPO", {}),
        pytest.param("A2C", {"rollout_buffer_class": OwnEstimate}, marks=slow),
        pytest.param("DQN", {"n_steps": 2}, marks=slow),
        pytest.param("TD3", {}, marks=slow),
    ],
)
@pytest.mark.parametrize("backend", [TAPE, None])
@pytest.mark.slow
def test_a_bonus_trains_as_the_envs_reward_would_and_is_no_part_of_the_returns(
    algo, settings, backend
):
    env, usual = SMALL[algo]

    def build(kind, wrapper):
        envs = make_vec_env(env, 2, wrapper_class=wrapper, env_kwargs={"max_episode_steps": 11})
        model = kind("MlpPolicy", envs, seed=0, device="cpu", **usual | settings)
        model.set_logger(Logger(None, []))
        return model

    stock = train(build(getattr(sb3, algo), Rewarded))  # its Monitor lies beneath the wrapper
    fast = build(with_bonus(algo), None)
    fast.fast_engine.start(backend)
    train(fast).logger.name_to_value.pop("rollout/extra_reward")
    assert_alike(fast, stock)
    close(*([each["r"] for each in model.ep_info_buffer] for model in (fast, stock)), "returns")


def test_a_bonus_reaches_a_replay_buffer_beneath_a_normaliser():
    kind = type("Flat", (berth.DQN,), {"extra_reward": lambda self, b: torch.full((2,), 0.5)})
    envs = VecNormalize(make_vec_env("CartPole-v1", 2))
    model = kind("MlpPolicy", envs, buffer_size=20, device="cpu").learn(20)
    assert (model.replay_buffer.rewards == 1.5).all()


def test_a_bonus_of_another_shape_is_refused():
    kind = type("Mean", (berth.A2C,), {"extra_reward": lambda self, b: b.observations.mean()})
    with pytest.raises(berth.BerthError, match=r"each of the 16 transitions.*shape \(\)"):
        train(made(kind, "A2C"))


@pytest.mark.parametrize("name", ["PPO", pytest.param("RecurrentPPO", marks=slow)])
def test_each_row_has_the_observation_that_followed_it(name):
    class Counting(gym.Env):
        observation_space = gym.spaces.Box(0, 99, (1,))
        action_space = gym.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            self.count = np.ones(1, np.float32)
            return self.count, {}

        def step(self, action):
            self.count = self.count + 1
            return self.count, 0.0, self.count[0] == 6, False, {}

    steps = []

    class Checking(getattr(berth, name)):
        needs_next_observations = True

        def extra_loss(self, batch):
            real = batch.observations > 0  # and not padding
            steps.extend((batch.next_observations - batch.observations)[real].tolist())
            return 0.0

    policy = "MlpPolicy" if name == "PPO" else "MlpLstmPolicy"
    envs = make_vec_env(Counting, 3)
    Checking(policy, envs, n_steps=8, batch_size=6, n_epochs=1, device="cpu").learn(48)
    assert steps == [1] * 48


@pytest.mark.parametrize("recipe", ["", WHOLE], ids=["plain", "recipe"])
@slow
def test_on_a_device_the_transitions_are_the_hosts(recipe):
    case = f"ppo Gymnasium algo.class=my_algos.Curious env.normalize=true {recipe}"
    case = case.replace("algo.random_episode_ages=true", "")
    on_host = Learner(case, TAPE, on_host=True).collect()
    learner = Learner(case, TAPE)
    on_device = learner.collect()
    for name in ("rewards", "advantages", "returns"):
        close(getattr(on_device.rollout_buffer, name), getattr(on_host.rollout_buffer, name), name)
    before = on_device.guess.weight.clone()
    learner.steps.update()
    assert (learner.data.value, learner.engine.changes) == ("tensors", [])
    assert not torch.equal(on_device.guess.weight, before)
