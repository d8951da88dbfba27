"""Experiment and hyperparameter files as people write them, and what is said of the wrong ones."""

import errno
import os
import re
from pathlib import Path

import pytest

from berth.cli import report
from berth.config.algorithms import Linear
from berth.errors import RequestError
from berth.hydra_adapter.request import CommandLine, check_request
from tests.making import config, node, plan_for
from tests.running import ROOT


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(group, text, *overrides):
        Path("mine.yaml").write_text(text)
        return check_request(CommandLine([f"{group}=mine.yaml", *overrides]).compose_single())

    return read


def test_a_flat_hyperparameter_file_is_the_entry(read):
    text = "seed: 7\nn_timesteps: !!float 2e4\npolicy: MLPPOLICY\npolicy_kwargs: {net_arch: [24]}"
    flat = read("preset", text)
    assert (flat.seed, flat.total_timesteps, flat.preset.source) == (7, 20_000, "mine.yaml")
    assert (flat.policy.name, flat.policy.class_, flat.policy.net_arch) == ("mlp", None, [24])


def test_the_old_form_of_net_arch(read):
    old = read("preset", 'default: {policy_kwargs: "dict(net_arch=[dict(pi=[16], vf=[8])])"}')
    assert old.policy.net_arch == {"pi": [16], "vf": [8]}


def test_dotted_keys_are_nested_except_in_names(read):
    text = """
algo: sac
algo.gamma: 0.5
env.id: Pendulum-v1
env: {kwargs.g: 3, kwargs: {a.b: 1}}
hydra.job.env_set.LEVEL: hard
"""
    settings = read("experiment", text)
    assert (settings.algo.name, settings.algo.gamma) == ("sac", 0.5)
    assert (settings.env.id, settings.env.kwargs) == ("Pendulum-v1", {"g": 3, "a.b": 1})


def test_an_option_may_be_an_interpolation_and_still_be_overruled(read, monkeypatch):
    monkeypatch.setenv("TASK", "Acrobot-v1")
    assert read("experiment", "env: ${oc.env:TASK}").env.id == "Acrobot-v1"
    assert read("experiment", "env: ${oc.env:TASK}", "env=Pendulum-v1").env.id == "Pendulum-v1"


def test_keywords_in_any_letter_case(read):
    text = """
algo: {name: A2C, learning_rate: LIN_1e-3}
policy: MLPPOLICY
device: CPU
vecenv: {workers: AUTO}
engine: {backend: Eager}
"""
    typed = ("algo=a2c", "policy=mlp", "device=cpu", "engine.backend=eager")
    assert read("experiment", text) == config(*typed, "algo.learning_rate=lin_1e-3")
    assert config("algo=A2C", "preset=TUNED", "device=CUDA:1") == config("algo=a2c", "device=1")
    assert config("algo.learning_rate=Lin_1e-3").algo.learning_rate == Linear(1e-3)


def test_a_users_own_option_keeps_its_capitals(tmp_path):
    (tmp_path / "algo").mkdir()
    (tmp_path / "algo/PPO.yaml").write_text("defaults: [ppo]\ngamma: 0.5")
    assert config("-cd", str(tmp_path), "algo=PPO").algo.gamma == 0.5


def test_an_empty_experiment_gets_one_warning(tmp_path, caplog):
    (tmp_path / "empty.yaml").write_text("# algo: sac\n")
    assert config(f"experiment={tmp_path / 'empty.yaml'}") == config()
    assert caplog.text.count("empty.yaml sets nothing") == 1


def doubling(first, step, lines=30):
    rest = (f"    a{i + 1}: {step.replace('@', f'a{i}')}\n" for i in range(lines))
    return f"env:\n  kwargs:\n    a0: {first}\n{''.join(rest)}"


@pytest.mark.parametrize(
    ("group", "text", "message"),
    [
        ("experiment", "algo: {gamma: 9}", "algo.gamma is set in mine.yaml."),
        ("experiment", "algo.gama: 0.9", "algo.gama is set in mine.yaml."),
        ("experiment", "speed: {of: 1}", "speed is set in mine.yaml."),
        ("experiment", "seed: ${nowhere}", "seed is set in mine.yaml."),
        ("experiment", "env: Cartpol-v1", "env.id is set in mine.yaml."),
        ("experiment", "algo: sac", "algo.name is set in mine.yaml."),
        ("experiment", "algo: sack", "experiment mine.yaml: algo=sack"),
        ("experiment", "device: gpu7", "mine.yaml: device=gpu7: expected auto"),
        ("experiment", "seed: '${'", "mine.yaml, seed: "),
        ("experiment", "algo.gamma: 1\nalgo: {gamma: 0}", "mine.yaml: algo.gamma is set twice"),
        ("experiment", "callbacks: {a.B: {}}", "mine.yaml: callbacks takes a list"),
        ("experiment", "env: {kwargs: [1]}", "mine.yaml: env.kwargs takes `key: value` lines"),
        ("experiment", "env: {kwargs: {a: '${env.kwargs}'}}", "nterpolation"),
        ("experiment", "hydra.launcher.gpus: [2]", "hydra.launcher.gpus is set in mine.yaml."),
        ("experiment", "hydra.sweeper.params.algo.gamma: 0,1", "params takes effect only in a"),
        ("experiment", "hydra.job.env_set.CUDA_VISIBLE_DEVICES: '7'", "Use device="),
        ("experiment", "hydra.job.env_copy: [NO_SUCH_THING]", "'NO_SUCH_THING', which is not set"),
        ("experiment", doubling("x", "${.@}${.@}"), "mine.yaml, env.kwargs.a12: interpolations"),
        ("experiment", doubling("x", "['${..@}', '${oc.select:..@}']"), "10,000 values"),
        ("experiment", doubling("x" * 9999, "${env.kwargs.@}" * 9, 2), "256 KiB"),
        ("experiment", doubling("x", "${.@}", 99), "32 deep"),
        (
            "preset",
            doubling("x", "${.@}${.@}").replace("env:\n  ", "env_"),
            "in mine.yaml, as env_",
        ),
        ("preset", "default: {n_timesteps: many}", "mine.yaml, entry default, as n_timesteps."),
        ("preset", "policy_kwargs: {net_arch: [8, {pi: [8]}]}", "no longer shares layers"),
        ("preset", "policy_kwargs: {net_arch: [0]}", "net_arch is set in mine.yaml, as policy_kw"),
    ],
    ids=lambda value: value[:24],
)
def test_a_refusal_names_the_file_and_the_key(read, group, text, message):
    with pytest.raises(RequestError, match=re.escape(message)):
        read(group, text)


def test_a_file_is_not_blamed_for_what_was_typed_over_it(read):
    with pytest.raises(RequestError, match=r"algo\.gamma=9") as refusal:
        read("experiment", "algo: {gamma: 0.5, n_steps: 8}", "algo.gamma=9")
    assert "mine.yaml" not in str(refusal.value)


def test_a_python_preset_is_to_be_put_into_yaml():
    with pytest.raises(RequestError, match=r"Python files are not read.*into a YAML file"):
        config("preset=tuning.py")


def test_the_plan_says_how_often_an_off_policy_algorithm_updates():
    def updates(*overrides):
        settings = config("algo=sac", "env=Pendulum-v1", "vecenv.n_envs=8", *overrides)
        return plan_for(settings, node([])).choices["updates"]

    assert updates().value == "1 per 8 samples"
    assert "tuned for 1 per sample, as algo.gradient_steps=8 would" in updates().why
    assert "one env would make 1 per sample" in updates("preset=none").why
    assert updates("algo.gradient_steps=8").value == "1 per sample"
    assert "tuned" not in updates("algo.gradient_steps=8").why
    assert "updates" not in plan_for(config(), node([])).choices


def test_a_report_on_a_full_disk_does_not_advise_a_resume(tmp_path):
    (tmp_path / ".report.html.partial").symlink_to("/dev/full")
    with pytest.raises(RequestError, match=f"{os.strerror(errno.ENOSPC)}.*has room") as refusal:
        report.main([str(tmp_path), str(ROOT / "tests/fixtures/format-1")])
    assert "resume" not in str(refusal.value)
