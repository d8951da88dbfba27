import pytest

from berth.config.algorithms import ALGOS, Linear, Noise
from berth.config.presets import ATARI, catalogue
from berth.config.schema import Atari
from berth.errors import RequestError
from tests.making import config, node, plan_for


def why(settings):
    return plan_for(settings, node([])).choices["preset"].why


def test_a_preset_is_found_by_itself_and_says_where_it_is_from():
    settings = config("algo=sac", "env=Hopper-v5")
    assert (settings.total_timesteps, settings.algo.learning_starts) == (1_000_000, 10_000)
    assert "RL Baselines3 Zoo" in why(settings)
    assert config("algo=sac", "env=Hopper-v4").algo == settings.algo
    assert "SB3's defaults apply" in why(config("algo=sac", "env=Pusher-v5"))


def test_the_catalogue_covers_every_algorithm_that_has_been_tuned():
    assert {algo for algo, _ in catalogue()} == set(ALGOS) - {"maskable_ppo", "maskable_ppo_lstm"}
    assert {algo for algo, env in catalogue() if env == ATARI} == {
        *("a2c", "dqn", "ppo", "ppo_lstm", "qrdqn")
    }


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("algo=crossq env=Humanoid-v5 policy.net_arch=[8]", [8]),
        ("env=Hopper-v5 policy.net_arch={pi:[4],vf:[5]}", {"pi": [4], "vf": [5]}),
        ("env=Hopper-v5 policy.net_arch=null", None),
        ("env=Hopper-v5", [256, 256]),
    ],
)
def test_a_typed_net_arch_wins_whatever_its_shape(overrides, expected):
    assert config(*overrides.split()).policy.net_arch == expected


def test_atari_is_preprocessed_with_or_without_a_preset():
    assert config("env=ALE/Pong-v5").env.frame_stack == 4
    assert config("env=PongNoFrameskip-v4", "preset=none").env.atari == Atari()
    assert config("env=ALE/Pong-v5", "env.atari.noop_max=3").env.atari == Atari(noop_max=3)
    assert config("env=ALE/Pong-v5", "env.kwargs.obs_type=ram").env.atari is None
    assert config().env.atari is None


def test_the_lstm_policy_makes_ppo_recurrent():
    settings = config("policy=lstm")
    assert (settings.algo.name, settings.algo.n_epochs) == ("ppo_lstm", 20)
    with pytest.raises(RequestError, match="Use algo=ppo_lstm"):
        config("policy=lstm", "algo=a2c")


EXPERIMENT = """
algo: {name: td3, tau: 0.5, learning_rate: lin_1e-2}
env: Pendulum-v1
device: cpu
policy: {net_arch: {pi: [3], qf: [4]}}
seed: 7
"""


@pytest.mark.parametrize(
    ("file", "chosen"),
    [
        ("conf/experiment/mine.yaml", ["experiment=mine"]),
        ("experiment/mine.yaml", ["+experiment=mine"]),
        ("my set-ups/é.yaml", ["experiment=my set-ups/é.yaml"]),
        ("elsewhere/experiment/mine.yaml", ["-cd", "elsewhere", "experiment=mine"]),
    ],
)
def test_an_experiment_lies_over_the_preset_and_under_what_is_typed(
    tmp_path, monkeypatch, file, chosen
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(EXPERIMENT)
    settings = config.__wrapped__(*chosen)
    assert (settings.algo.tau, settings.algo.learning_rate) == (0.5, Linear(1e-2))
    assert settings.algo.action_noise == Noise("normal", 0.1)  # the preset's
    assert (settings.policy.net_arch, settings.seed) == ({"pi": [3], "qf": [4]}, 7)
    assert (settings.device.spec, settings.env.id) == ("cpu", "Pendulum-v1")
    typed = config.__wrapped__(*chosen, "env=Hopper-v5", "device=cuda:1", "algo.tau=0.1")
    assert (typed.env.id, typed.device.spec, typed.algo.tau) == ("Hopper-v5", "cuda:1", 0.1)
    with pytest.raises(RequestError, match=r"Did you mean mine|There is no file"):
        config.__wrapped__(*chosen[:-1], chosen[-1].replace("mine", "mien").replace("é", "e"))
