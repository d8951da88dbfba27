import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from berth.config.algorithms import Linear, Noise
from berth.config.fields import number, parse_device, whole
from berth.errors import RequestError
from tests.making import config


@pytest.mark.parametrize(
    ("override", "path", "expected"),
    [
        ("device=cuda:3", "device.spec", "cuda:3"),
        ("device=3", "device.spec", "cuda:3"),
        ("device.envs=2", "device.envs", "cuda:2"),
        ("device=GPU-0a1b-22", "device.spec", "GPU-0a1b-22"),
        ("device=MIG-GPU-0a1b/1/0", "device.spec", "MIG-GPU-0a1b/1/0"),
        ("env=LunarLander-v3", "env.id", "LunarLander-v3"),
        ("env=ALE/Pong-v5", "env.id", "ALE/Pong-v5"),
        ("env=my.module:MyEnv-v0", "env.id", "my.module:MyEnv-v0"),
        ("total_timesteps=1e6", "total_timesteps", 1_000_000),
        ("total_timesteps=1_000_000", "total_timesteps", 1_000_000),
        ("algo.learning_rate=lin_3e-4", "algo.learning_rate", Linear(3e-4)),
        ("algo.learning_rate='3e-4'", "algo.learning_rate", 3e-4),
        ("env.kwargs.g=9.8", "env.kwargs", {"g": 9.8}),
        ("+env.kwargs.g=9.8", "env.kwargs", {"g": 9.8}),
        ("env.kwargs={g: 9.8}", "env.kwargs", {"g": 9.8}),
        ("env.kwargs.name=café au lait", "env.kwargs", {"name": "café au lait"}),
        ("env.wrappers=[a.B,{c.D:{e:1}}]", "env.wrappers", (("a.B", {}), ("c.D", {"e": 1}))),
        ("env.normalize.clip_obs=5", "env.normalize.clip_obs", 5),
        ("policy.net_arch={pi:[8],vf:[9]}", "policy.net_arch", {"pi": [8], "vf": [9]}),
    ],
)
def test_overrides_work_as_typed(override, path, expected):
    value = config(override)
    for name in path.split("."):
        value = getattr(value, name)
    assert value == expected


def test_action_noise():
    assert config(
        "algo=td3", "env=Pendulum-v1", "algo.action_noise.std=0.3"
    ).algo.action_noise == Noise("normal", 0.3)


def test_the_preset_is_only_for_its_algo_and_env_and_typed_values_win():
    assert (config().algo.n_epochs, config().vecenv.n_envs) == (20, 8)
    assert config("vecenv=subproc").vecenv.n_envs == 8
    typed = config("algo.n_epochs=3", "vecenv.n_envs=2")
    assert (typed.algo.n_epochs, typed.vecenv.n_envs, typed.algo.n_steps) == (3, 2, 32)
    for other in ("preset=none", "env=my_envs:Shapes-v0"):
        assert (config(other).algo.n_epochs, config(other).vecenv.n_envs) == (10, 1)


def test_a_users_own_options_win_over_the_preset(tmp_path):
    (tmp_path / "vecenv").mkdir()
    (tmp_path / "vecenv/mine.yaml").write_text("name: dummy\nn_envs: 3\n")
    assert config("-cd", str(tmp_path), "vecenv=mine").vecenv.n_envs == 3


def test_the_preset_follows_the_algorithm_and_env_that_files_resolve_to(tmp_path):
    files = {"algo": "defaults: [ppo]\ngamma: 0.999", "env": "id: CartPole-v1"}
    for group, text in files.items():
        (tmp_path / group).mkdir()
        (tmp_path / group / "mine.yaml").write_text(text)
    algo = config("-cd", str(tmp_path), "algo=mine", "env=mine").algo
    assert (algo.gamma, algo.n_steps) == (0.999, 32)
    assert config("env.id=my_envs:Shapes-v0").algo.n_steps == 2048


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("device=gpu", "You may mean cuda"),
        ("device=CUDA:03", "You may mean cuda:3"),
        ("device=-1", "expected auto, cpu"),
        ("device=", "expected auto, cpu"),
        ("device='cuda:0,1'", "one device"),
        ("device.learner=[0,1]", "one device"),
        ("algo=[ppo,sac]", "a run has one algo"),
        ("algo=pp0", "Did you mean ppo?"),
        ("algo=7", "Choose from a2c"),
        ("env=cartpole", "Did you mean CartPole-v"),
        ("algo.gama=0.9", "Did you mean algo.gamma?"),
        ("+algo.gama=0.9", "Did you mean algo.gamma?"),
        ("algo.tua=0.1 algo=sac", "Did you mean algo.tau?"),
        ("total_timestep=5", "Did you mean total_timesteps?"),
        ("algo.gamma=9.9", "algo.gamma=9.9: expected a number from 0 to 1"),
        ("algo.gamma=nan", "from 0 to 1"),
        ("algo.gamma=true", "from 0 to 1"),
        ("algo.learning_rate=cos_0.001", "lin_3e-4"),
        ("algo.n_steps=1.5", "a whole number"),
        ("algo.batch_size=1", "normalised over one sample"),
        ("seed=${nowhere}", "nowhere"),
        ("seed=1,2", "--multirun"),
        ("seed=(1", "Cannot read the override"),
        ("vecenv.n_envs=10000000", "from 1 to 65,536"),
        ("vecenv.workers=9", "more than vecenv.n_envs=8"),
        ("policy.n_critics=3", "ddpg, tqc, crossq, not ppo"),
        ("policy.net_arch={pi:[8],qf:[8]}", "pi and vf"),
        ("policy.activation_fn='os.system(1)'", "a dotted name"),
        ("env.wrappers=a.B", "a list"),
        ("algo=sac", "has Discrete actions. Use algo=ppo or a2c or dqn"),
        ("n_envs=4", "Did you mean vecenv.n_envs?"),
        ("policy=MlpPolicyy", "Choose from auto, cnn"),
        ("tracker.project=x", "need tracker=wandb"),
        ("~seed", "seed has no value"),
    ],
)
def test_bad_input_names_its_cause(overrides, message):
    with pytest.raises(RequestError, match=re.escape(message)):
        config(*overrides.split())


@given(st.text() | st.from_regex(r"(cuda:)?-?[0-9]{1,12}", fullmatch=True))
def test_a_device_is_refused_or_has_one_spelling(text):
    try:
        device = parse_device(text)
    except ValueError:
        return
    assert parse_device(device) == device
    assert device in (text, text.lower(), f"cuda:{text}")


@given(st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.lists(st.none()))
def test_a_number_is_refused_or_in_range(value):
    for parse, kind in ((whole(1, 100), int), (number(1, 100), float)):
        try:
            result = parse(value)
        except ValueError:
            continue
        assert type(result) is kind
        assert 1 <= result <= 100
        assert result == float(value)


@pytest.mark.parametrize(
    ("typed", "names"),
    [
        ("tracker=[wandb,TensorBoard]", ("wandb", "tensorboard")),
        ("tracker=[tensorboard,wandb]", ("tensorboard", "wandb")),
        ("tracker=[wandb]", ("wandb",)),
        ("tracker=[]", ("local",)),
        ("experiment={}", ("tensorboard", "wandb")),
    ],
)
def test_several_trackers(typed, names, tmp_path):
    (file := tmp_path / "both.yaml").write_text("tracker: [tensorboard, wandb]\ntracker.project: p")
    assert config(typed.format(file)).tracker.name == names
