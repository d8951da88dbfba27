"""Given the same weights and the same rollout, an update is the installed rsl_rl's."""

import dataclasses

import mjlab.rl
import my_simulators
import pytest
import torch
from rsl_rl.algorithms import PPO
from tensordict import TensorDict

from berth.jit.program import Backend
from tests.simulators.learning import RNNS, Learner

ENVS, STEPS = 64, 16
COLUMNS = {"actor": slice(3, 5), "critic": slice(0, 3)}  # among the features: critic, then policy


def their_ppo(observations, rnns):
    settings = mjlab.rl.RslRlOnPolicyRunnerCfg(num_steps_per_env=STEPS)
    settings.obs_groups = {"actor": ["policy"], "critic": ["critic"]}
    settings.actor.hidden_dims = settings.critic.hidden_dims = (16,)
    plain = dataclasses.asdict(settings) | {"multi_gpu": None}
    for name in COLUMNS:
        plain[name] = {k: v for k, v in plain[name].items() if v is not None and "rnn" not in k}
        if kind := rnns.get(name):
            sizes = {"rnn_hidden_dim": 6 + len(name), "rnn_num_layers": 2}
            plain[name] |= {"class_name": "RNNModel", "rnn_type": kind, **sizes}
    return PPO.construct_algorithm(observations, my_simulators.RslRl(ENVS), plain, "cpu")


def pairs(policy, theirs):
    """Each weight and bias of ours, with rsl_rl's."""
    hidden = policy.mlp_extractor
    ours = {
        "actor": (hidden.policy_net[0], policy.action_net),
        "critic": (hidden.value_net[0], policy.value_net),
    }
    for name, (first, last) in ours.items():
        their_first, _, their_last = getattr(theirs, name).mlp
        rnn = getattr(getattr(policy, f"lstm_{name}", None), "core", None)
        inputs = [*(rnn.parameters() if rnn else ()), first.weight]
        their_rnn = getattr(getattr(theirs, name), "rnn", None)
        their_inputs = [*(their_rnn.parameters() if their_rnn else ()), their_first.weight]
        yield from zip([inputs[0][:, COLUMNS[name]], *inputs[1:]], their_inputs, strict=True)
        yield from ((first.bias, their_first.bias), (last.bias, their_last.bias))
        yield last.weight, their_last.weight


def policy_with(rnns):
    described = (f"{n}_rnn:{{kind:{kind},units:{6 + len(n)},layers:2}}" for n, kind in rnns.items())
    return f"{RNNS}{{{','.join(described)}}}" if rnns else ""


@pytest.mark.parametrize("rnns", [{}, {"actor": "gru", "critic": "lstm"}, {"actor": "lstm"}])
@pytest.mark.parametrize("backend", ["native", "eager"])
@torch.no_grad()
def test_two_updates_agree(backend, rnns):
    sizes = f"vecenv.n_envs={ENVS} algo.n_steps={STEPS} algo.n_epochs=5 algo.batch_size=256"
    sizes += f" {policy_with(rnns)}"
    learner = Learner(f"ppo RslRl preset=rsl_rl env.normalize=false {sizes}", Backend(backend))
    model, env = learner.model, my_simulators.RslRl(ENVS)

    def observed(parts):
        return TensorDict({key: part.clone() for key, part in parts.items()}, [ENVS])

    observations = observed(env.get_observations())
    theirs = their_ppo(observations, rnns)
    for ours, other in pairs(model.policy, theirs):
        other.copy_(ours)
    rates = []
    for seed in range(2):
        torch.manual_seed(seed)
        learner.collect()
        torch.manual_seed(seed)
        for _ in range(STEPS):
            parts, *results = env.step(theirs.act(observations))
            theirs.process_env_step(observations := observed(parts), *results)
        theirs.compute_returns(observations)
        returns = model.rollout_buffer.uploaded()["returns"]
        torch.testing.assert_close(returns, theirs.storage.returns[..., 0], rtol=1e-4, atol=1e-4)

        before = model.policy.action_net.weight.clone()
        for update in (learner.steps.update, theirs.update):
            torch.manual_seed(seed)
            with torch.enable_grad():
                update()
        assert (model.policy.action_net.weight - before).abs().max() > 1e-2
        for ours, other in pairs(model.policy, theirs):
            torch.testing.assert_close(ours, other, rtol=1e-4, atol=1e-5)
        [deviation] = theirs.actor.distribution.parameters()
        torch.testing.assert_close(model.policy.log_std.exp(), deviation)
        rates.append(model.policy.optimizer.param_groups[0]["lr"])
        assert rates[-1] == pytest.approx(theirs.learning_rate)
    assert rates != pytest.approx([1e-3] * 2)
