"""Masks and memory together. sb3-contrib has no such algorithm to hold it to."""

import copy
import io
import itertools
import pickle
import runpy
import subprocess
import sys

import gymnasium as gym
import my_envs
import numpy as np
import pytest
import torch
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import Monitor

import berth
from berth.errors import RequestError
from berth.jit.program import Backend
from berth.stored.sb3_file import algorithm_of
from tests.algorithms.parity import MASKED, built, close, start_up_check, trained
from tests.algorithms.test_recurrent import assert_remembers_alike
from tests.making import config, played, saved_run
from tests.manual import commands

TAPE = Backend("native")
KINDS = ["discrete", "multi_discrete", "multi_binary"]
SMALL = {"n_steps": 16, "n_epochs": 2, "device": "cpu", "policy_kwargs": {"lstm_hidden_size": 8}}


def masked_env(act="discrete"):
    return my_envs.Masked(gym.make("my_envs:Shapes-v0", act=act))


def test_where_all_is_allowed_it_is_sb3_contribs_recurrent_ppo():
    fast = trained("maskable_ppo_lstm discrete algo.ent_coef=0.1", TAPE)
    assert_remembers_alike(fast, trained("ppo_lstm discrete algo.ent_coef=0.1", None))
    assert (type(fast), fast.fast_engine.changes) == (berth.MaskableRecurrentPPO, [])
    assert config("algo=maskable_ppo", "policy=lstm").algo.name == "maskable_ppo_lstm"


@pytest.mark.parametrize("case", [*KINDS, "discrete env.kwargs.observe=dict algo.batch_size=5"])
@pytest.mark.slow
def test_each_back_end_gives_what_plain_torch_does(case):
    """The env itself refuses an action that it has masked."""
    case = f"maskable_ppo_lstm {case} {MASKED} algo.ent_coef=0.1"
    plain = trained(case, None)
    for backend in (TAPE, Backend()):
        fast = trained(case, backend, watched=backend != TAPE)
        assert_remembers_alike(fast, plain)
        assert fast.fast_engine.changes == []
        assert fast.fast_engine.stores_in(fast.rollout_buffer)


def reference_step(policy, rollout, counts):
    """One step of gradient descent on a rollout, written out for each env and each step."""
    log_probs, values, entropies = [], [], []
    for env in range(rollout.n_envs):
        states = {}
        for name in ("pi", "vf"):
            first = (getattr(rollout, f"{part}_states_{name}") for part in ("hidden", "cell"))
            states[name] = tuple(torch.tensor(part[0, :, env]) for part in first)
        for step in range(rollout.buffer_size):
            seen = torch.tensor(rollout.observations[step, env]).reshape(1, -1)
            outputs = {}
            for name, lstm in (("pi", policy.lstm_actor), ("vf", policy.lstm_critic)):
                earlier = None if rollout.episode_starts[step, env] else states[name]
                outputs[name], states[name] = lstm(seen, earlier)
            values.append(policy.value_net(policy.mlp_extractor.value_net(outputs["vf"]))[0, 0])
            logits = policy.action_net(policy.mlp_extractor.policy_net(outputs["pi"]))[0]
            if len(logits) < sum(counts):  # one for each bit
                logits = torch.stack([torch.zeros_like(logits), logits], 1).flatten()
            allowed = torch.tensor(rollout.action_masks[step, env]).bool().split(counts)
            log_prob = entropy = 0
            parts = zip(logits.split(counts), allowed, rollout.actions[step, env], strict=True)
            for part, flags, action in parts:
                part = part - part[flags].logsumexp(0)
                log_prob += part[int(action)]
                entropy -= (part[flags].exp() * part[flags]).sum()
            log_probs.append(log_prob)
            entropies.append(entropy)
    old, advantages, returns = (
        torch.tensor(column).T.flatten()
        for column in (rollout.log_probs, rollout.advantages, rollout.returns)
    )
    close(torch.stack(log_probs), old, "the log-probabilities with which it acted")
    advantages = (advantages - advantages.mean()) / advantages.std()
    loss = -(advantages * (torch.stack(log_probs) - old).exp()).mean()
    loss += 0.5 * (torch.stack(values) - returns).square().mean() - torch.stack(entropies).mean()
    gradients = torch.autograd.grad(loss, list(policy.parameters()))
    return [weight - step for weight, step in zip(policy.parameters(), gradients, strict=True)]


@pytest.mark.parametrize(("kind", "counts"), [*zip(KINDS, ([4], [3, 4], [2, 2, 2]), strict=True)])
@pytest.mark.slow
def test_an_update_is_the_gradient_of_the_masked_loss(kind, counts, monkeypatch):
    class Reference(BaseCallback):
        def _on_step(self):
            return True

        def _on_rollout_end(self):
            self.weights = reference_step(self.model.policy, self.model.rollout_buffer, counts)

    def every_other_step(env):
        return np.concatenate(
            [(np.arange(n) != env.steps % n) | (env.steps % 3 == 0) for n in counts]
        )

    monkeypatch.setattr(my_envs.Masked, "action_masks", every_other_step)
    monkeypatch.setattr(np.random, "randint", lambda *_: 0)  # so that it cuts no sequence in two
    plain = "algo.n_epochs=1 algo.batch_size=16 algo.max_grad_norm=1e9 policy.optimizer_class=SGD"
    case = f"maskable_ppo_lstm {kind} {MASKED} {plain} algo.learning_rate=1 algo.ent_coef=1"
    reference = Reference()
    model = built(case, Backend()).learn(32, reference)
    for ours, expected in zip(model.policy.parameters(), reference.weights, strict=True):
        close(ours, expected, "a weight")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_it_never_predicts_a_masked_action_however_much_it_prefers_one(kind):
    env = masked_env(kind)
    model = berth.MaskableRecurrentPPO("MlpLstmPolicy", env, **SMALL)
    model.policy.action_net.bias.data[0] = 1e4
    model = pickle.loads(pickle.dumps(model))
    observation, state = env.reset(seed=0)[0], None
    for step in range(12):
        masks = env.action_masks()
        action, state = model.predict(observation, state, None, step % 5 == 0, action_masks=masks)
        observation = env.step(action)[0]
    with pytest.raises(RequestError, match=f"Give {len(masks)} flags"):
        model.predict(observation, action_masks=masks[1:])


@pytest.mark.slow
def test_sb3_contribs_evaluation_keeps_its_memory():
    model = berth.MaskableRecurrentPPO("MlpLstmPolicy", masked_env(), **SMALL)
    seen = []
    evaluate_policy(
        model,
        Monitor(masked_env()),
        3,
        callback=lambda names, _: seen.append(
            copy.deepcopy([names[key] for key in ("observations", "episode_starts", "state")])
        ),
    )
    assert len(seen) > 3
    for (observations, starts, earlier), (*_, state) in itertools.pairwise(seen):
        close(np.array(state), np.array(model.policy.predict(observations, earlier, starts)[1]), "")


@pytest.mark.slow
def test_sb3_contrib_loads_its_file_without_berth(tmp_path):
    overrides = "algo=maskable_ppo policy=lstm env=my_tasks:Doors-v0 vecenv=dummy algo.n_steps=32"
    model = saved_run(tmp_path, *overrides.split(), "policy.lstm_hidden_size=4")
    script = (
        "import sys; sys.modules['berth'] = None; import sb3_contrib; "
        "print(sb3_contrib.RecurrentPPO.load('model.zip').predict([0.5])[1][0].sum())"
    )
    said = subprocess.run(
        [sys.executable, "-W", "error::UserWarning", "-c", script],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=True,
    )
    assert float(said.stdout) == pytest.approx(model.predict([0.5])[1][0].sum(), rel=1e-4)
    # The env refuses a masked action.
    assert algorithm_of(tmp_path / "model.zip") == "maskable_ppo_lstm"
    assert len(played(tmp_path, "eval.episodes=2")) == 2
    action, state = berth.Run(tmp_path).policy().predict([0.5], action_masks=np.arange(5) == 3)
    assert (action, state[0].shape) == (3, (1, 1, 4))
    policy = berth.Run(tmp_path).policy()
    later = policy.predict([0.5], state)[1]
    np.testing.assert_array_equal(policy.predict([0.5], None)[1], state)
    assert not np.array_equal(later, state)


class Shifted(RecurrentActorCriticPolicy):
    def _get_action_dist_from_latent(self, latent):
        return self.action_dist.proba_distribution(self.action_net(latent) + torch.arange(4))


class Bypassing(RecurrentActorCriticPolicy):
    def forward(self, observations, states, starts):
        zeros = torch.zeros(len(starts))
        return zeros.long(), zeros[:, None], zeros, states


@pytest.mark.slow
def test_a_users_policy_is_masked_or_refused():
    model = berth.MaskableRecurrentPPO(Shifted, masked_env(), **SMALL).learn(32)
    model.save(archive := io.BytesIO())
    assert berth.MaskableRecurrentPPO.load(archive, masked_env()).learn(16).num_timesteps == 16
    with pytest.raises(RequestError, match="Bypassing cannot be masked"):
        berth.MaskableRecurrentPPO(Bypassing, masked_env(), **SMALL).learn(16)


@pytest.mark.parametrize(
    ("env", "message"), [("CartPole-v1", "needs an env with"), ("Pendulum-v1", "cannot be masked")]
)
def test_an_env_without_masks_is_refused(env, message):
    with pytest.raises(RequestError, match=message):
        berth.MaskableRecurrentPPO("MlpLstmPolicy", env, **SMALL).learn(16)


@pytest.mark.slow
def test_the_manuals_script_runs(tmp_path):
    commands("your-own-method.md", tmp_path, "Memory and masks")
    assert runpy.run_path(tmp_path / "remembering.py")["state"][0].any()


@pytest.mark.slow
def test_the_start_up_check_passes_it():
    assert start_up_check("maskable_ppo_lstm multi_binary " + MASKED, TAPE) == ""
