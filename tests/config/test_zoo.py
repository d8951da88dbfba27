import contextlib

import gymnasium
import pytest
from hypothesis import given
from hypothesis import strategies as st

from berth.config.algorithms import Linear, Noise
from berth.config.schema import Atari, Normalize
from berth.config.zoo import parse_literal
from berth.errors import RequestError
from tests.making import config

FILE = """
default:
  n_timesteps: !!float 3e3
atari:
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper: {clip_reward: false}
  frame_stack: 3
Pendulum-v0: &base
  n_timesteps: !!float 5e4
  n_envs: 3
  policy: 'MlpPolicy'
  learning_rate: lin_2e-3
  gamma: 9e-1
  noise_type: ornstein-uhlenbeck
  noise_std: 0.3
  normalize: "{'norm_obs': True, 'norm_reward': False}"
  policy_kwargs: "dict(net_arch=[64], activation_fn=nn.ELU,
                       optimizer_kwargs=dict(eps=1e-5))"
Reach-v0:
  <<: *base
  policy: MultiInputPolicy
  replay_buffer_class: HerReplayBuffer
  replay_buffer_kwargs: "dict(n_sampled_goal=2)"
  monitor_kwargs: "dict(info_keywords=('is_success',))"
  env_kwargs: {level: 2}
  callback: {my_algos.Diary: {path: here}}
  env_wrapper:
    - rl_zoo3.wrappers.FrameSkip: {skip: 2}
    - gymnasium.wrappers.time_limit.TimeLimit: {max_episode_steps: 5}
"""


@pytest.fixture
def read(tmp_path):
    def read(text, *overrides, name="tuned by mé.yml"):
        (tmp_path / name).write_text(text)
        return config.__wrapped__(f"preset={tmp_path / name}", *overrides)

    return read


def test_an_entry_is_read_across_versions_and_typed_values_win(read):
    settings = read(FILE, "algo=td3", "env=Pendulum-v1", "algo.gamma=0.5", name="td3.yaml")
    algo, policy = settings.algo, settings.policy
    assert (settings.total_timesteps, settings.vecenv.n_envs, algo.gamma) == (50_000, 3, 0.5)
    assert (algo.learning_rate, algo.action_noise) == (
        Linear(2e-3),
        Noise("ornstein_uhlenbeck", 0.3),
    )
    assert (policy.net_arch, policy.activation_fn) == ([64], "nn.ELU")
    assert settings.env.normalize == Normalize(norm_reward=False)
    assert settings.preset.source == "the entry Pendulum-v0 of td3.yaml"


def test_anchors_her_wrappers_and_callbacks(read):
    settings = read(FILE, "algo=td3", "env=my_tasks:Reach-v0")
    assert (settings.algo.gamma, settings.policy.name) == (0.9, "multi_input")
    assert settings.algo.replay_buffer_kwargs == {"n_sampled_goal": 2}
    assert (settings.env.kwargs, settings.env.info_keys) == ({"level": 2}, ("is_success",))
    assert settings.callbacks == (("my_algos.Diary", {"path": "here"}),)
    skipping = "gymnasium.wrappers.RepeatAction", {"num_repeats": 2}
    if not hasattr(gymnasium.wrappers, "RepeatAction"):
        skipping = "rl_zoo3.wrappers.FrameSkip", {"skip": 2}
    assert settings.env.wrappers == (
        skipping,
        ("gymnasium.wrappers.TimeLimit", {"max_episode_steps": 5}),
    )


def test_the_atari_and_default_entries(read):
    game = read(FILE, "env=ALE/Breakout-v5").env
    assert (game.atari, game.frame_stack, game.wrappers) == (Atari(clip_reward=False), 3, ())
    other = read(FILE)
    assert (other.total_timesteps, other.algo.n_steps) == (3000, 2048)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("n_stepz: 3, tau: 1", "(?s)Did you mean n_steps.*tau cannot be honoured"),
        ("noise_std: 1", "ppo takes no action noise"),
        ("model_class: sac", "replay_buffer_class: HerReplayBuffer"),
        ("learning_rate: cos_0.1", "linear schedule"),
        ("policy_kwargs: \"__import__('os').mkdir('ran')\"", "would have to be run"),
        ("policy_kwargs: 'dict(net_arch=[8]*2)'", r"`\[8\] \* 2` would have to be run"),
        ("policy_kwargs: 'dict('", "not a Python expression"),
        ("gamma: !!python/object/apply:os.mkdir [ran]", "os.mkdir would have to be run"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(read, entry, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RequestError, match=message):
        read(f"CartPole-v1: {{{entry}}}")
    assert not (tmp_path / "ran").exists()


def test_the_wrong_file(read):
    with pytest.raises(RequestError, match="Add algo=a2c"):
        read(FILE, name="a2c.yml")
    with pytest.raises(RequestError, match="no entry for CartPole-v1"):
        read("Acrobot-v1: {gamma: 0.9}")
    with pytest.raises(RequestError, match=r"There is no file .*nowhere\.yml"):
        config("preset=../nowhere.yml")


LEAVES = st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text()


@given(st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner)))
def test_any_literal_reads_back(value):
    assert parse_literal(repr(value)) == value


@given(st.text("dict()[]{}=,.:*-'1ax \n\0"))
def test_other_text_is_read_or_refused(text):
    with contextlib.suppress(ValueError):
        assert "ast." not in repr(parse_literal(text))


def test_vec_env_wrappers_are_taken_over(read):
    settings = read("default:\n  vec_env_wrapper:\n    - my_research.Bonus: {size: 2}\n")
    assert settings.vecenv.wrappers == (("my_research.Bonus", {"size": 2}),)


def test_isaac_labs_keys(read):
    text = "n_steps: 24\nn_minibatches: 4\nnormalize_input: True\nnormalize_value: False\n"
    settings = read(text, "vecenv.n_envs=8")
    assert settings.algo.batch_size == 48
    assert settings.env.normalize == Normalize(True, False, clip_obs=100, clip_reward=1e30)
    assert read(text + "clip_obs: 5.0").env.normalize.clip_obs == 5
    assert read("normalize_input: False\nclip_obs: 5.0").env.normalize is None


@pytest.mark.parametrize(
    ("net_arch", "fault"),
    [("{pi:[8],qf:[8]}", "has the key qf, and lacks vf"), ("{pi:[8],vf:8}", "in its key vf")],
)
def test_a_refused_net_arch_names_the_key_at_fault(net_arch, fault):
    with pytest.raises(RequestError, match=fault):
        config(f"policy.net_arch={net_arch}")
