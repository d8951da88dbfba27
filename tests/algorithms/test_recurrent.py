"""Berth's RecurrentPPO collects and updates as sb3-contrib's does."""

import io

import numpy as np
import pytest
import sb3_contrib
import torch
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from torch import nn

import berth
from berth.devices.learner_setup import choose_engine
from berth.jit.program import Backend
from berth.learn import lstm as shortcuts
from berth.sb3 import memory
from berth.sb3.compatibility import choose_policy
from berth.sb3.recurrent_buffers import STATE_COLUMNS
from tests.algorithms.parity import (
    assert_alike,
    built,
    close,
    settings_for,
    start_up_check,
    train,
    trained,
)

TAPE = Backend("native")
NO_CRITIC = "policy.enable_critic_lstm=false"
WIDE = f"policy.lstm_hidden_size={memory._WIDE}"
CASES = [
    "box policy.n_lstm_layers=2 algo.ent_coef=0.1 env.normalize=true algo.learning_rate=lin_1e-3",
    f"multi_discrete {NO_CRITIC} policy.shared_lstm=true algo.batch_size=16",
    f"box64 {NO_CRITIC} env.kwargs.observe=dict algo.normalize_advantage=false algo.batch_size=5",
    "discrete env.kwargs.observe=image policy.share_features_extractor=false",
    "box64 algo.use_sde=true algo.sde_sample_freq=3 policy.squash_output=true vecenv.n_envs=1",
    "box algo.target_kl=0.001 algo.learning_rate=3e-3 algo.n_epochs=6 algo.clip_range_vf=0.01",
    f"discrete {WIDE} policy.n_lstm_layers=2",
    "discrete policy.kwargs.lstm_kwargs.bias=false",
    # The padding counts in its statistics.
    "box64 env.kwargs.observe=box64 policy.features_extractor_class=my_nets.Normed "
    "algo.batch_size=16",
]


def assert_remembers_alike(fast, stock):
    assert_alike(fast, stock)
    for name in STATE_COLUMNS:
        close(getattr(fast.rollout_buffer, name), getattr(stock.rollout_buffer, name), name)
    ours, theirs = (torch.stack(sum(m._last_lstm_states, ())) for m in (fast, stock))
    close(ours, theirs, "the last states")


@pytest.mark.parametrize(
    "case", ["discrete", *(pytest.param(case, marks=pytest.mark.slow) for case in CASES)]
)
def test_it_matches_sb3_contrib(case):
    case = f"ppo_lstm {case}"
    stock = trained(case, None)
    assert type(stock) is sb3_contrib.RecurrentPPO
    settings = settings_for(case)
    engine = choose_engine(settings, choose_policy(settings, stock.observation_space), False)
    for name in {engine.backend, "eager"}:
        fast = trained(case, Backend(name), watched=name == "eager")
        assert_remembers_alike(fast, stock)
        assert fast.fast_engine.changes == []
        assert fast.fast_engine.stores_in(fast.rollout_buffer)
        assert fast.fast_engine._skips_padding == (WIDE in case)


@pytest.mark.parametrize("seed", range(6))
def test_the_shortcuts_give_torchs_outputs_and_gradients(seed):
    draw = np.random.default_rng(seed)
    torch.manual_seed(seed)
    layers, count = int(draw.integers(1, 4)), 1 + 2 * seed
    lengths, are_fresh = draw.geometric(0.2, count), draw.random(count) < 0.7
    lstm = nn.LSTM(3, 5, layers, bias=bool(seed % 2))
    features = (3 * torch.randn(count, lengths.max(), 3)).requires_grad_()
    states = tuple(torch.randn(2, layers, count, 5) * torch.from_numpy(~are_fresh)[:, None])
    is_real = torch.from_numpy(np.arange(lengths.max()) < lengths[:, None])
    expected = lstm(features.transpose(0, 1), states)[0].transpose(0, 1) * is_real[..., None]
    found = shortcuts.skipping_padding(lstm, features.flatten(0, 1), states, lengths, are_fresh)
    torch.testing.assert_close(found, expected.flatten(0, 1))
    assert seed < 3 or shortcuts._lay_out(lengths, are_fresh)[1].any()
    weights = torch.randn_like(found)
    leaves = [features, *lstm.parameters()]
    gradients = [
        torch.autograd.grad((each.reshape(-1, 5) * weights).sum(), leaves)
        for each in (found, expected)
    ]
    torch.testing.assert_close(*gradients)
    outputs, following = lstm(features[None, :, 0], states)
    torch.testing.assert_close(
        shortcuts.one_step(lstm, features[:, 0], states), (outputs[0], following)
    )


def hook_the_lstm(model, monkeypatch):
    model.policy.lstm_actor.register_forward_hook(lambda _, given, out: (out[0].cumsum(0), out[1]))


def patch_the_lstm(model, monkeypatch):
    plain = nn.LSTM.forward
    monkeypatch.setattr(nn.LSTM, "forward", lambda self, x, state: plain(self, x * 2, state))


def never_forget(model, monkeypatch):
    plain = RecurrentActorCriticPolicy._process_sequence
    own = staticmethod(lambda x, states, starts, lstm: plain(x, states, starts * 0, lstm))
    monkeypatch.setattr(RecurrentActorCriticPolicy, "_process_sequence", own)


def drop_out_between_layers(model, monkeypatch):
    model.policy.lstm_critic.dropout = 0.5


def normalise_over_the_padding(model, monkeypatch):
    model.policy.mlp_extractor.value_net.append(nn.BatchNorm1d(12, affine=False))


def start_episodes_anywhere(model, monkeypatch):
    plain = model.rollout_buffer._get_samples

    def restarting(*arguments):
        samples = plain(*arguments)
        samples.episode_starts[1::2] = 1
        return samples

    model.rollout_buffer._get_samples = restarting


def halve_the_memory(model, monkeypatch):
    model._last_lstm_states.pi[1].mul_(0.5)


@pytest.mark.parametrize(
    "change",
    [
        *(hook_the_lstm, patch_the_lstm, never_forget, drop_out_between_layers),
        *(normalise_over_the_padding, start_episodes_anywhere, halve_the_memory),
    ],
)
@pytest.mark.slow
def test_what_the_shortcuts_rest_on_may_change_within_a_rollout(change):
    class Changing(BaseCallback):
        def _on_step(self):
            if self.n_calls == 11:
                change(self.model, patches)
            return True

    models = []
    for backend in (TAPE, None):
        with pytest.MonkeyPatch.context() as patches:
            patches.setattr(memory, "_WIDE", 1)
            case = "ppo_lstm box policy.n_lstm_layers=2 algo.batch_size=8"
            models.append(trained(case, backend, callback=Changing()))
    assert_remembers_alike(*models)


class Reader(BaseCallback):
    """It also wipes a part of the memory, as some do at a change of task."""

    def _on_training_start(self):
        self.seen, self.names = [], set()

    def _on_step(self):
        states = self.locals["lstm_states"]
        self.seen += [self.locals["episode_starts"], *map(torch.clone, sum(states, ()))]
        self.seen.append(self.model.policy.action_dist.distribution.probs)
        self.names |= set(self.locals)
        states.vf[0][:, 0] = 0
        return True


@pytest.mark.slow
def test_a_callback_finds_the_memory_in_its_locals():
    ours, theirs = Reader(), Reader()
    fast = trained("ppo_lstm discrete", TAPE, callback=ours)
    assert_remembers_alike(fast, trained("ppo_lstm discrete", None, callback=theirs))
    for mine, other in zip(ours.seen, theirs.seen, strict=True):
        assert (mine.shape, mine.dtype) == (other.shape, other.dtype)
        close(mine, other, "a local")
    assert "terminal_lstm_state" in theirs.names <= ours.names


class Forgetting(BaseCallback):
    def _on_step(self):
        self.locals["lstm_states"].vf[1].mul_(0.1)
        return True


@pytest.mark.slow
def test_a_shared_memory_is_one_in_the_locals_too():
    case = f"ppo_lstm discrete {NO_CRITIC} policy.shared_lstm=true"
    fast, stock = (trained(case, each, callback=Forgetting()) for each in (TAPE, None))
    assert_remembers_alike(fast, stock)


@pytest.mark.slow
def test_where_a_library_stands_in_the_way_its_function_is_named():
    more = {"n_lstm_layers": 2, "lstm_hidden_size": 4, "lstm_kwargs": {"dropout": 0.1}}
    model = berth.RecurrentPPO("MlpLstmPolicy", "CartPole-v1", n_steps=8, policy_kwargs=more)
    [change] = model.learn(8).fast_engine.changes
    assert "_process_sequence (" in change.cause
    assert change.cause.endswith("reads a tensor's value into Python")


class Cautious(berth.RecurrentPPO):
    def extra_loss(self, batch):
        given = batch.observations, batch.lstm_states.vf, batch.episode_starts
        return (self.policy.predict_values(*given).flatten() * batch.mask).square().mean()


@pytest.mark.slow
def test_an_extra_loss_gets_the_padded_batch():
    case = f"ppo_lstm box algo.class={__name__}.Cautious"
    fast = trained(case, TAPE)
    assert_remembers_alike(fast, trained(case, None))
    assert fast.logger.name_to_value["train/extra_loss"] > 0
    plain = trained("ppo_lstm box", TAPE)
    assert not torch.allclose(plain.policy.value_net.weight, fast.policy.value_net.weight)


@pytest.mark.slow
def test_one_changed_import_gives_a_file_that_sb3_contrib_loads():
    models = []
    for kind in (berth.RecurrentPPO, sb3_contrib.RecurrentPPO):
        small = {"n_steps": 16, "n_epochs": 2, "policy_kwargs": {"lstm_hidden_size": 8}}
        model = kind("MlpLstmPolicy", "CartPole-v1", seed=0, device="cpu", **small).learn(32)
        archive = io.BytesIO()
        model.save(archive)
        models.append(sb3_contrib.RecurrentPPO.load(archive, model.env, device="cpu"))
        models[-1].set_logger(Logger(None, []))
        train(models[-1], steps=48)
        if kind is berth.RecurrentPPO:
            assert (model.fast_engine.backend, model.fast_engine.changes) == (TAPE, [])
    assert set(vars(models[0])) == set(vars(models[1]))
    assert_remembers_alike(*models)


@pytest.mark.slow
def test_the_start_up_check_tells_a_wrong_memory_from_a_right_one(monkeypatch):
    assert start_up_check("ppo_lstm box", TAPE) == ""
    step = memory.one_step
    monkeypatch.setattr(memory, "one_step", lambda lstm, x, s: step(lstm, x, (s[0] * 0, s[1] * 0)))
    assert start_up_check("ppo_lstm box", Backend()).startswith("its ")


@pytest.mark.slow
def test_a_minibatch_of_one_fails_as_in_sb3_contrib():
    for backend in (None, TAPE):
        with pytest.raises(ValueError, match="nan"), pytest.warns(UserWarning, match="freedom"):
            train(built("ppo_lstm box algo.batch_size=5", backend))
