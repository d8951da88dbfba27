"""On torch's `meta` device, whatever `.to()` does not reach stays on the CPU, as on a GPU."""

import pytest
import torch

from berth.config.algorithms import ALGOS, OffPolicy
from berth.errors import RequestError
from berth.sb3.audit import audit, audit_optimizers, enforce
from berth.sb3.build import build_model
from berth.sb3.compatibility import choose_policy
from tests.making import config, vec_env


def model_on(device, *overrides):
    settings = config(*overrides)
    envs = vec_env(settings)
    return build_model(settings, envs, choose_policy(settings, envs.observation_space), device)


KINDS = {"mlp": "box", "cnn": "image", "multi_input": "dict"}


# ARS copies its weights to the CPU as it is built, which cannot be done from `meta`.
@pytest.mark.parametrize(
    ("algo", "observe"),
    [(a, KINDS[p]) for a in ALGOS for p in ALGOS[a].policies if p in KINDS and a != "ars"],
)
@pytest.mark.slow
def test_every_stock_algorithm_and_policy_passes(algo, observe):
    act = "box64" if "Box" in ALGOS[algo].actions else "discrete"
    overrides = [
        f"algo={algo}",
        "env=my_envs:Shapes-v0",
        f"env.kwargs={{observe:{observe},act:{act}}}",
    ]
    if issubclass(ALGOS[algo], OffPolicy):
        overrides.append("algo.buffer_size=10")
    assert audit(model_on("meta", *overrides)) == []


@pytest.mark.parametrize("algo", ["ppo", "a2c", "sac"])
def test_gsde_noise_passes(algo):
    assert audit(model_on("meta", f"algo={algo}", "env=Pendulum-v1", "algo.use_sde=true")) == []


def test_aliases_and_stateless_modules_pass():
    assert audit(model_on("meta", "policy.features_extractor_class=my_nets.Tidy")) == []


def test_sb3_111_modules_left_on_another_device_are_named():
    findings = audit(model_on("meta", "policy.features_extractor_class=my_nets.Untidy"))
    paths = ["blocks[0]", "offset", "tables['deep'][0]['mask']"]
    assert [f.path for f in findings] == [f"policy.features_extractor.{path}" for path in paths]
    with pytest.raises(RequestError, match=r"blocks\[0\] is a hidden Linear"):
        enforce(findings)


def test_on_the_cpu_they_only_warn(caplog):
    enforce(audit(model_on("cpu", "policy.features_extractor_class=my_nets.Untidy")))
    assert "not moved to the device, trained or saved" in caplog.text


def test_a_parameter_moved_afterwards_is_named():
    model = model_on("meta")
    model.policy.value_net = torch.nn.Linear(64, 1)
    assert [f.path for f in audit(model)] == ["policy.value_net.weight", "policy.value_net.bias"]


def test_optimiser_state_is_checked_but_not_its_step_counter():
    model = model_on("meta")
    state = model.policy.optimizer.state[next(model.policy.parameters())]
    state |= {"step": torch.tensor(1.0), "exp_avg": torch.zeros(3)}
    assert [f.path for f in audit_optimizers(model)] == ["policy.optimizer's exp_avg"]
