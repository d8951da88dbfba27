"""A method of one's own in the application: said to be recorded or not, and resumed exactly."""

import io
import zipfile

import pytest
import torch

from tests.manual import commands
from tests.running import cut_short, timeless, weights

USUAL = (
    *("total_timesteps=320", "device=cpu", "vecenv=dummy", "vecenv.n_envs=2", "preset=none"),
    *("algo.n_steps=16", "algo.batch_size=16", "algo.n_epochs=2", "eval.every=0"),
    *("checkpoint.every=64", "checkpoint.keep=99"),
)


def extra_weights(folder):
    with zipfile.ZipFile(folder / "model.zip") as archive:
        saved = torch.load(io.BytesIO(archive.read("berth_extra_modules.pt")))
    return saved["extra_modules"]


def test_the_manuals_rnd_resumes_exactly_and_a_new_run_starts_from_its_modules(berth):
    [task] = [line[1:] for line in commands("your-own-method.md", berth.cwd) if "rnd" in line[1]]
    said = berth(*task, *USUAL, "hydra.run.dir=run").stdout
    assert said.count("recorded your code (RndPPO.extra_loss, RndPPO.novelty)") == 1
    copy = cut_short(berth.out, berth.cwd / "copy", 2)
    assert "Resuming exactly" in berth("resume", copy).stdout
    assert weights(copy) == weights(berth.out)
    assert timeless(copy) == timeless(berth.out)
    torch.testing.assert_close(extra_weights(copy), extra_weights(berth.out), rtol=0, atol=0)
    berth(*task, *USUAL, "seed=7", "init_from=run/model.zip", "hydra.run.dir=next")
    targets = (
        extra_weights(folder)["target.0.weight"] for folder in (berth.cwd / "next", berth.out)
    )
    torch.testing.assert_close(*targets)


@pytest.mark.parametrize(
    ("own", "cause"),
    [
        ("policy.features_extractor_class=my_nets.Tiring", "writes to Tiring.calls"),
        ("algo.class=my_algos.Fading", "keeps changing (Fading._current_progress_remaining"),
    ],
)
def test_a_resume_falls_back_where_the_whole_run_did(berth, own, cause):
    berth(own, *USUAL, "hydra.run.dir=run")
    [change] = berth.read("plan.json")["engine_changes"]
    assert cause in change["cause"]
    for checkpoints in (1, 4):
        copy = cut_short(berth.out, berth.cwd / f"copy-{checkpoints}", checkpoints)
        assert "Resuming exactly" in berth("resume", copy).stdout
        assert weights(copy) == weights(berth.out)


@pytest.mark.parametrize(
    "own",
    [
        "algo.class=my_algos.Patient",
        "algo=dqn algo.replay_buffer_class=my_algos.Growing algo.n_steps=1 algo.learning_starts=20",
    ],
)
def test_what_is_kept_on_sb3s_own_objects_is_resumed(berth, own):
    usual = [each for each in USUAL if "n_epochs" not in each]
    berth(*usual, *own.split(), "hydra.run.dir=run")
    copy = cut_short(berth.out, berth.cwd / "copy", 2)
    assert "Resuming exactly" in berth("resume", copy).stdout
    assert weights(copy) == weights(berth.out)
    assert timeless(copy) == timeless(berth.out)
