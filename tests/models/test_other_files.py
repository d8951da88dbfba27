"""Models that other tools saved, and envs that are not quite the model's."""

import json
import shutil
import zipfile
from collections import OrderedDict

import my_wrappers
import numpy as np
import pytest
import torch
import yaml
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from berth import BerthError, Run
from berth.envs.wrapped import WrappedEnvs
from berth.models.model_file import ModelFile
from berth.sb3.warm_start import WarmStart
from berth.snapshots.warm_start import copy_warm_start
from berth.stored.checkpoints import Checkpoints
from tests.making import build_model, choose_policy, config, played, saved_run, vec_env
from tests.running import ROOT, weights

ARM = "env=my_wrappers:Arm"
TWO = "eval.episodes=2"
pytestmark = pytest.mark.slow


def theirs(algorithm=PPO, layers="", env=my_wrappers.Arm, seed=0, **kwargs):
    envs = make_vec_env(env, seed=seed, env_kwargs=kwargs)
    for layer in layers.split():
        envs = VecFrameStack(envs, 2) if layer == "stack" else VecNormalize(envs, clip_obs=0.7)
    small = (
        {"n_steps": 16, "batch_size": 16, "n_epochs": 1}
        if algorithm is PPO
        else {"buffer_size": 99}
    )
    policy = "MultiInputPolicy" if env is my_wrappers.Parts else "MlpPolicy"
    return algorithm(policy, envs, seed=seed, policy_kwargs={"net_arch": [8]}, **small).learn(16)


def assert_scores_as_in_sb3(model, episodes):
    envs = model.env
    if normalizer := model.get_vec_normalize_env():
        normalizer.training = False
    for each in episodes:
        envs.seed(each.seed)
        seen, dones = envs.reset(), [False]
        while not dones[0]:
            seen, _, dones, infos = envs.step(model.predict(seen, deterministic=True)[0])
        assert each.reward == pytest.approx(infos[0]["episode"]["r"], rel=1e-4)


def started_from(path, *overrides):
    """The model of a new run with `init_from`, before it trains."""
    settings = config("preset=none", "vecenv=dummy", f"init_from={path}", *overrides)
    copy_warm_start(settings, path.parent / "run")
    start = WarmStart.read(path.parent / "run/init_from.zip", settings)
    envs = start.interface.fitted(WrappedEnvs(vec_env(settings), settings), settings, training=True)
    settings = start.adopted(settings)
    model = build_model(settings, envs, choose_policy(settings, envs.observation_space), "cpu")
    start.load_into(model)
    return model


def assert_starts_as_it_was(model, started):
    for each in (model, started):
        if normalizer := each.get_vec_normalize_env():
            normalizer.training = False
    model.env.seed(5)
    started.env.unwrapped.use_seeds([5])
    actions = [each.predict(each.env.reset(), deterministic=True)[0] for each in (model, started)]
    np.testing.assert_allclose(*actions, rtol=1e-5)


@pytest.mark.parametrize(
    ("algorithm", "layers", "name"),
    [
        (PPO, "normalise", "vec_normalize.pkl"),
        (PPO, "stack normalise", "stats"),
        (PPO, "normalise stack", "Arm-v0/vecnormalize.pkl"),
        (SAC, "stack normalise", "model_env.pickle"),
    ],
)
def test_a_normalised_zip_finds_its_statistics_or_is_refused(tmp_path, algorithm, layers, name):
    model, path = theirs(algorithm, layers), tmp_path / "model.zip"
    model.save(path)
    overrides = ARM, f"env.frame_stack={1 + ('stack' in layers)}"
    if algorithm is PPO:
        with pytest.raises(BerthError, match=r"was trained under VecNormalize.*vecnormalize=PATH"):
            played(path, *overrides)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    model.get_vec_normalize_env().save(tmp_path / name)
    theirs(PPO, "normalise", "CartPole-v1").env.save(tmp_path / "vecnormalize.pkl")  # no fit
    assert_scores_as_in_sb3(model, played(path, *overrides, TWO))
    algo = (f"algo={algorithm.__name__.lower()}", *["algo.buffer_size=9"] * (algorithm is SAC))
    assert_starts_as_it_was(model, started_from(path, *overrides, *algo))


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_a_zip_that_was_not_normalised_reads_no_statistics(tmp_path, algorithm):
    model = theirs(algorithm)
    model.save(tmp_path / "model.zip")
    theirs(PPO, "normalise").env.save(tmp_path / "vecnormalize.pkl")
    assert_scores_as_in_sb3(model, played(tmp_path / "model.zip", ARM, TWO))
    asked = ARM, f"algo={algorithm.__name__.lower()}", "env.normalize=true"
    assert_starts_as_it_was(model, started_from(tmp_path / "model.zip", *asked))


def test_among_several_files_the_models_own_is_taken_or_asked_for(tmp_path):
    model, path = theirs(PPO, "normalise"), tmp_path / "rl_model_16_steps.zip"
    model.save(path)
    for seed, name in enumerate(("a.pkl", "b.pkl"), 1):
        theirs(PPO, "normalise", seed=seed).env.save(tmp_path / name)
    with pytest.raises(BerthError, match=r"several files beside it fit.*a.pkl, b.pkl"):
        played(path, ARM)
    assert ModelFile.read(path).normalizer("none") is None
    assert ModelFile.read(path).normalizer(str(tmp_path / "b.pkl")) == tmp_path / "b.pkl"
    by_name = shutil.copy(tmp_path / "a.pkl", tmp_path / "rl_model_vecnormalize_16_steps.pkl")
    assert ModelFile.read(path).normalizer(None) == by_name
    model.env.save(tmp_path / "c.pkl")
    assert ModelFile.read(path).normalizer(None) == tmp_path / "c.pkl"


def test_statistics_that_another_run_saved_are_not_taken_but_later_ones_of_its_own_are(tmp_path):
    first, second = theirs(PPO, "normalise", limit=1), theirs(PPO, "normalise")  # from one seed
    first.save(tmp_path / "first.zip")
    second.learn(32, CheckpointCallback(8, tmp_path)).save(tmp_path / "second.zip")
    second.env.save(tmp_path / "vecnormalize.pkl")
    assert (
        ModelFile.read(tmp_path / "rl_model_8_steps.zip").normalizer(None).name
        == "vecnormalize.pkl"
    )
    with pytest.raises(BerthError, match="no file beside it holds its own"):
        ModelFile.read(tmp_path / "first.zip").normalizer(None)


def test_a_file_of_statistics_runs_no_code(tmp_path):
    theirs().save(tmp_path / "model.zip")
    (tmp_path / "odd.pkl").write_bytes(f"cos\nmkdir\n(V{tmp_path / 'ran'}\ntR.".encode())
    with pytest.raises(BerthError, match="cannot be read as the statistics"):
        played(tmp_path / "model.zip", ARM, f"vecnormalize={tmp_path / 'odd.pkl'}")
    assert not (tmp_path / "ran").exists()


def test_an_rl_zoo_folder_gives_its_env_and_its_wrappers(tmp_path):
    def wrapped(**kwargs):
        return my_wrappers.Halved(my_wrappers.Arm(**kwargs))

    model, folder = theirs(PPO, "normalise stack", wrapped, limit=0.5), tmp_path / "Arm"
    model.save(tmp_path / "best_model.zip")
    folder.mkdir()
    model.get_vec_normalize_env().save(folder / "vecnormalize.pkl")
    saved = OrderedDict(env_wrapper="my_wrappers.Halved", frame_stack=2, normalize=True, gamma=0.9)
    saved["policy_kwargs"] = {"activation_fn": torch.nn.ELU, "net_arch": (8,)}
    arguments = OrderedDict(env="Arm", gym_packages=["my_wrappers"], env_kwargs={"limit": 0.5})
    (folder / "config.yml").write_text(yaml.dump(saved))
    (folder / "args.yml").write_text(yaml.dump(arguments | {"other": tmp_path}))
    assert_scores_as_in_sb3(model, played(tmp_path / "best_model.zip", TWO))
    preset = config(f"preset={folder / 'config.yml'}")
    assert (preset.algo.gamma, preset.policy.net_arch, preset.env.frame_stack) == (0.9, [8], 2)
    (folder / "code.yml").write_text(yaml.dump(saved | {"gamma": tmp_path}))
    with pytest.raises(BerthError, match=r"gamma cannot be honoured.*would have to be run"):
        config(f"preset={folder / 'code.yml'}")


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_a_policy_alone_is_evaluated_and_trained(tmp_path, algorithm):
    model, path = theirs(algorithm), tmp_path / "cloned.pt"
    model.policy.save(path)
    assert_scores_as_in_sb3(model, played(path, ARM, TWO))
    assert_starts_as_it_was(model, started_from(path, ARM, f"algo={algorithm.__name__.lower()}"))


def test_a_file_that_cannot_be_used_is_called_what_it_is(tmp_path):
    with zipfile.ZipFile(tmp_path / "jax.zip", "w") as archive:
        archive.writestr("data", json.dumps({"policy_class": {"__module__": "sbx.ppo.policies"}}))
    model = DQN("MlpPolicy", "CartPole-v1", buffer_size=9)
    model.q_net.save(tmp_path / "part.pt")
    torch.save(model.policy.state_dict(), tmp_path / "weights.pt")
    shutil.copy(Checkpoints(ROOT / "tests/fixtures/format-1").files()[0], tmp_path / "state.zip")
    kinds = {"jax.zip": "SBX", "part.pt": "a part of", "weights.pt": "torch.save"}
    for name, kind in (kinds | {"state.zip": "berth resume"}).items():
        with pytest.raises(BerthError, match=f"{name} is .*{kind}"):
            played(tmp_path / name, ARM)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("env.kwargs.limit=30", r"actions in Box\(-3.0, 3.0.*Box\(-30.0, 30.0"),
        ("env.kwargs.reach=1e3", r"observations in Box\(-50.0.*Box\(-1000.0"),
        ("env.frame_stack=2", r"\(3,\).*\(6,\).*env.frame_stack=1"),
    ],
)
def test_an_env_that_does_not_match_is_refused_with_both_sides(tmp_path, change, message):
    theirs().save(tmp_path / "model.zip")
    for use in (played, started_from):
        with pytest.raises(BerthError, match=message):
            use(tmp_path / "model.zip", ARM, change)


def test_keys_in_another_order_are_put_right_unless_a_wrapper_has_joined_them(tmp_path):
    model, parts = theirs(env=my_wrappers.Parts, order="ba"), "env=my_wrappers:Parts"
    model.save(tmp_path / "model.zip")
    assert_scores_as_in_sb3(model, played(tmp_path / "model.zip", parts, TWO))
    assert_starts_as_it_was(model, started_from(tmp_path / "model.zip", parts))
    flat = "env.wrappers=[gymnasium.wrappers.FlattenObservation]"
    saved_run(tmp_path / "flat", parts, flat, "algo.n_steps=64", "vecenv=dummy", steps=0)
    with pytest.raises(BerthError, match=r"order \['a', 'b'\].*order \['b', 'a'\]"):
        played(tmp_path / "flat", "env.kwargs.order=ba")


def test_statistics_that_were_never_saved_are_not_made_up(tmp_path):
    theirs(env=my_wrappers.normalised_arm).save(tmp_path / "model.zip")
    with pytest.raises(BerthError, match="saved without that wrapper's statistics"):
        played(tmp_path / "model.zip", "env=my_wrappers:normalised_arm")


def test_a_run_of_format_1_has_its_wrappers_statistics_in_its_checkpoint(tmp_path):
    run = Run(shutil.copytree(ROOT / "tests/fixtures/format-1-wrappers", tmp_path / "run"))
    assert run.config.eval.max_steps == "auto"
    env = run.make_env()
    assert (round(env.obs_rms.count), env.update_running_mean) == (33, False)
    assert env.obs_rms.var[2] > 1.5
    with pytest.raises(BerthError, match="under NormalizeObservation"):
        run.policy()
    assert run.policy(wrappers="inside").predict([1.0, 0.0, 0.0])[0].shape == (1,)
    shutil.rmtree(run.path / "checkpoints")
    with pytest.raises(BerthError, match="saved without that wrapper's statistics"):
        played(run.path)


def test_what_a_run_took_over_from_its_model_outlasts_a_resume(berth):
    model = theirs(PPO, "stack normalise")
    model.save(berth.cwd / "old.zip")
    model.env.save(berth.cwd / "elsewhere")
    task = (ARM, "env.frame_stack=2", "init_from=old.zip", "vecnormalize=elsewhere", "vecenv=dummy")
    berth.train(*task, "total_timesteps=32")
    assert "Resuming exactly" in berth("resume", "run", "total_timesteps=64").stdout
    berth.train(*task, "hydra.run.dir=whole")
    assert weights(berth.out) == weights(berth.cwd / "whole")
    normalizer = Run(berth.out).policy().interface.normalizer
    assert (normalizer.settings["clip_obs"], normalizer.moments("observation")["mean"].shape) == (
        0.7,
        (6,),
    )
