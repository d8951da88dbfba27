import pytest
import torch

from berth.errors import RequestError
from tests.making import build

SHAPES = "env=my_envs:Shapes-v0"


def test_policy_keys_reach_sb3():
    policy = build(
        "policy.net_arch=[5,6]",
        "policy.activation_fn=nn.ELU",
        "policy.optimizer_class=torch.optim.SGD",
        "policy.features_extractor_class=my_nets.Tidy",
        "policy.features_extractor_kwargs.features_dim=3",
    ).policy
    first, activation, second, _ = policy.mlp_extractor.policy_net
    assert (first.in_features, first.out_features, second.out_features) == (3, 5, 6)
    assert (type(activation), type(policy.optimizer)) == (torch.nn.ELU, torch.optim.SGD)


def test_a_linear_schedule_stops_at_zero():
    schedule = build("algo.learning_rate=lin_0.5").lr_schedule
    assert [schedule(left) for left in (1, 0.5, 0, -0.6)] == [0.5, 0.25, 0, 0]


@pytest.mark.parametrize(
    ("observe", "extractor"),
    [("box", "FlattenExtractor"), ("image", "NatureCNN"), ("dict", "CombinedExtractor")],
)
def test_auto_policy(observe, extractor):
    model = build(SHAPES, f"env.kwargs.observe={observe}")
    assert type(model.policy.features_extractor).__name__ == extractor


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (f"algo=sac {SHAPES}", "Use algo=ppo or a2c or dqn"),
        (f"algo=dqn {SHAPES} env.kwargs.act=box", "Use algo=ppo or a2c or sac"),
        ("algo.use_sde=true", "needs continuous actions"),
        ("policy=cnn", "Use policy=mlp"),
        (f"{SHAPES} env.kwargs.observe=dict policy=mlp", "Use policy=multi_input"),
        (f"{SHAPES} env.kwargs.observe=dict env.normalize=true", "norm_obs_keys"),
        ("env=FrozenLake-v1 env.frame_stack=2", "needs Box observations"),
        ("env=Blackjack-v1", "FlattenObservation"),
        ("policy.activation_fn=Linear", "cannot be made without arguments"),
        ("policy.activation_fn=Relu", "Did you mean ReLU"),
        ("policy.optimizer_kwargs.speed=1", "Check policy.optimizer_kwargs"),
    ],
)
def test_what_does_not_fit_is_refused(overrides, message):
    with pytest.raises(RequestError, match=message):
        build(*overrides.split())
