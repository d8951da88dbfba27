"""Networks of one's own give SB3's weights: recorded if they are pure, and else as Python."""

import functools
import inspect
import logging
import random
import re
import signal
import subprocess
import sys
import threading

import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.distributions import DiagGaussianDistribution
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.policies import ActorCriticPolicy

import berth
from berth.jit.native.calls import Calls
from berth.jit.program import Backend
from berth.jit.recording import validating
from berth.jit.watching import Watch
from tests.algorithms.parity import as_if_of, assert_alike, train
from tests.engine import own_layers
from tests.engine.own_layers import IMPURE, PURE, Layer, Stack

TAPE = Backend("native")
OFF_POLICY = {"learning_starts": 16, "batch_size": 8, "train_freq": 4, "buffer_size": 64}
SMALL = {
    "PPO": ("CartPole-v1", {"n_steps": 8, "batch_size": 8, "n_epochs": 2}),
    "A2C": ("Pendulum-v1", {"n_steps": 8}),
    "DQN": (
        "CartPole-v1",
        OFF_POLICY | {"target_update_interval": 10, "exploration_fraction": 0.1},
    ),
    "SAC": ("Pendulum-v1", OFF_POLICY),
    "TD3": ("Pendulum-v1", OFF_POLICY | {"learning_rate": 1e-4}),
}


class Meddles(BaseCallback):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps

    def _on_step(self):
        for layer in self.model.policy.modules() if self.n_calls in self.steps else ():
            if isinstance(layer, Layer):
                layer.meddle()
        return True


def made(kind, algo, names=None, policy="MlpPolicy", device="cpu", **settings):
    own_layers.reset_globals()
    env, usual = SMALL[algo]
    # Where a gradient is only rounding errors, a smaller epsilon would step along those.
    arguments = {"net_arch": [8], "optimizer_kwargs": {"eps": 1e-3}}
    if names is not None:
        arguments |= {"features_extractor_class": Stack}
        arguments |= {"features_extractor_kwargs": {"names": names}}
    envs = make_vec_env(env, 2, env_kwargs={"max_episode_steps": 11})
    model = kind(policy, envs, policy_kwargs=arguments, seed=0, device=device, **usual | settings)
    model.set_logger(Logger(None, []))
    return model


def compared(algo, names=None, steps=(), backend=None, **settings):
    """Train on SB3 and on Berth, and return the second's engine."""
    stock = train(made(getattr(sb3, algo), algo, names, **settings), Meddles(steps))
    fast = made(getattr(berth, algo), algo, names, **settings)
    if backend:
        fast.fast_engine.start(backend)
    assert_alike(train(fast, Meddles(steps)), stock)
    return fast.fast_engine


def random_stack(seed):
    draw = random.Random(seed)
    names = draw.sample(sorted(PURE), draw.randint(1, 3))
    if seed % 2:
        names.insert(draw.randint(0, len(names)), draw.choice(sorted(IMPURE)))
    return draw.choice(sorted(SMALL)), names, draw.sample(range(1, 24), draw.randint(0, 2))


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 24))]
)
def test_random_networks_get_sb3s_weights(seed):
    algo, names, steps = random_stack(seed)
    engine = compared(algo, names, steps)
    if PURE.keys() >= set(names):
        assert engine.backend == TAPE, engine.changes


@pytest.mark.parametrize("name", PURE)
@pytest.mark.slow
def test_a_function_of_its_tensors_is_recorded_and_follows_what_it_reads(name):
    engine = compared("PPO", [name], steps=[13])
    assert (engine.backend, engine.is_flat) == (TAPE, True), engine.changes


@pytest.mark.parametrize("name", IMPURE)
@pytest.mark.slow
def test_anything_else_runs_as_python_and_its_line_is_named(name):
    engine = compared("PPO", [name])
    [change] = engine.changes
    assert (engine.backend, engine.is_flat) == (Backend(), False)
    line = int(re.search(r"own_layers\.py, line (\d+)", change.cause)[1])
    sources = map(inspect.getsourcelines, IMPURE[name].__mro__[:-3])
    assert any(first <= line < first + len(lines) for lines, first in sources), change.cause


def test_a_number_that_changes_at_every_step_ends_the_recording():
    engine = compared("A2C", ["Residual"], steps=range(24))
    assert (engine.backend, "Keep it in a tensor" in engine.changes[-1].cause) == (Backend(), True)


class Laplacian(DiagGaussianDistribution):
    def proba_distribution(self, mean_actions, log_std):
        self.distribution = torch.distributions.Laplace(mean_actions, log_std + self.floor)
        return self


class Squashed(DiagGaussianDistribution):
    def proba_distribution(self, mean_actions, log_std):
        gaussian = torch.distributions.Normal(mean_actions, 0.3 * log_std.exp())
        transforms = [
            torch.distributions.TanhTransform(),
            torch.distributions.AffineTransform(0, 2),
        ]
        self.distribution = torch.distributions.TransformedDistribution(gaussian, transforms)
        return self

    def entropy(self):
        return None


class Smoothed(DiagGaussianDistribution):
    latest = None

    def proba_distribution(self, mean_actions, log_std):
        shift = 0 if self.latest is None else self.latest
        self.latest = mean_actions.detach().mean()
        return super().proba_distribution(mean_actions + shift, log_std)


def policy_with(distribution, floor=1.0):
    class Policy(ActorCriticPolicy):
        def _build(self, lr_schedule):
            self.action_dist = distribution(1)
            self.action_dist.floor = floor
            super()._build(lr_schedule)

        def evaluate_actions(self, observations, actions):
            values, log_probs, entropies = super().evaluate_actions(observations, actions)
            return 2 * values, log_probs, entropies

    return Policy


@pytest.mark.parametrize(
    ("distribution", "backend"), [(Laplacian, TAPE), (Squashed, TAPE), (Smoothed, Backend())]
)
@pytest.mark.slow
def test_a_policy_and_a_distribution_of_ones_own(distribution, backend):
    assert compared("A2C", policy=policy_with(distribution), ent_coef=0.1).backend == backend


@pytest.mark.slow
def test_a_recorded_distribution_still_refuses_what_torch_does():
    model = train(made(berth.A2C, "A2C", policy=policy_with(Laplacian)))
    model.policy.log_std.data.fill_(-2)
    with pytest.raises(ValueError, match="scale"):
        train(model)
    assert model.fast_engine.backend == TAPE


def test_a_distribution_in_a_network_that_runs_as_python_is_validated():
    class Stashing(Stack):
        def forward(self, observations):
            self.latest = super().forward(observations)
            return torch.distributions.Normal(self.latest, 1 - 2.0 * self.training).mean

    arguments = {"features_extractor_class": Stashing, "features_extractor_kwargs": {"names": []}}
    with pytest.raises(ValueError, match="scale"):
        berth.A2C("MlpPolicy", "CartPole-v1", policy_kwargs=arguments, device="cpu").learn(5)


RECEIVED = 0


def test_a_signal_in_a_dry_run_reaches_its_handler_and_is_no_part_of_the_code(monkeypatch):
    def handler(number, frame):
        global RECEIVED
        RECEIVED += 1

    sent = []
    extend = Watch._extend

    send = functools.partial(sys.call_tracing, signal.raise_signal, (signal.SIGUSR2,))

    def interrupted(watch):
        extend(watch)
        sent.append(1)
        send()

    monkeypatch.setattr(Watch, "_extend", as_if_of(Watch, interrupted))
    earlier = signal.signal(signal.SIGUSR2, handler)
    try:
        model = train(made(berth.A2C, "A2C", policy=policy_with(Laplacian)))
    finally:
        signal.signal(signal.SIGUSR2, earlier)
    assert (model.fast_engine.changes, RECEIVED) == ([], len(sent))
    assert sent


def test_a_script_is_told_once_how_its_code_runs(caplog):
    with caplog.at_level(logging.INFO, "berth"):
        train(train(made(berth.A2C, "A2C", [])))
        eager = made(berth.A2C, "A2C", [])
        eager.fast_engine.start(Backend())
        train(eager)
    assert caplog.messages == [
        "Berth has recorded your code (Stack.forward), and replays it.",
        "Your Stack runs as Python, since the back end is eager.",
    ]


def test_a_view_that_a_network_keeps_of_its_weights_stays_one():
    class Tied(Stack):
        def __init__(self, space):
            super().__init__(space, [])
            self.view = self.first.weight.detach()[0]

    arguments = {"features_extractor_class": Tied}
    model = berth.A2C("MlpPolicy", "CartPole-v1", policy_kwargs=arguments, device="cpu").learn(20)
    extractor = model.policy.features_extractor
    assert torch.equal(extractor.view, extractor.first.weight[0])


@pytest.mark.slow
def test_what_torch_imports_at_a_layers_first_call_is_not_taken_for_the_users_code(tmp_path):
    script = """
import sys, berth, torch
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

class Hook:
    asked = []
    def find_spec(self, name, *_):
        self.asked.append(name)

class Masked(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 8)
        self.attend = torch.nn.MultiheadAttention(2, 1, batch_first=True)

    def forward(self, x):
        tokens = torch.stack([x, -x], -1)
        return self.attend(tokens, tokens, tokens, key_padding_mask=x > 9)[0].flatten(1)

model = berth.A2C("MlpPolicy", "CartPole-v1", policy_kwargs={"features_extractor_class": Masked})
sys.meta_path.insert(0, Hook())
model.learn(5)
print(model.fast_engine.backend, "torch.fx.experimental.symbolic_shapes" in Hook.asked)
"""
    (tmp_path / "train.py").write_text(script)
    printed = subprocess.check_output([sys.executable, "train.py"], cwd=tmp_path, text=True)
    assert printed.split()[-2:] == ["native", "True"]


def test_threads_that_train_at_once_leave_torchs_validation_on():
    entered = threading.Event()
    left = threading.Event()

    def overlap():
        with validating(allowed=False):
            entered.set()
            left.wait(5)

    thread = threading.Thread(target=overlap)
    with validating(allowed=False):
        thread.start()
        entered.wait(0.1)
    left.set()
    thread.join()
    assert torch.distributions.Distribution._validate_args


def test_a_ctrl_c_during_an_epoch_leaves_adams_count_right(monkeypatch):
    model = made(berth.PPO, "PPO").learn(16)
    run = Calls.run

    def interrupted(calls):
        stopped = run(calls)
        if model.policy.training:
            signal.raise_signal(signal.SIGINT)
        return stopped

    monkeypatch.setattr(Calls, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.learn(16)
    assert {int(state["step"]) for state in model.policy.optimizer.state.values()} == {4 + 2}
