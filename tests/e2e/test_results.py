"""`evaluate` and `export`, and the path from a sweep to a deployed policy."""

import json
import shutil

import imageio_ffmpeg
import numpy as np
import pytest

from berth.errors import RequestError
from tests.making import exported, saved_run
from tests.running import metrics
from tests.simgpu import card
from tests.tracking.wandb_log import of_kind


def evaluate(berth, *arguments):
    """On the episodes that training's evaluation plays."""
    return json.loads(berth("evaluate", "--json", *arguments, "seed=0").stdout)


def frames(path):
    reader = imageio_ffmpeg.read_frames(str(path))
    next(reader)
    return [np.frombuffer(frame, np.uint8) for frame in reader]


def test_each_saved_policy_scores_as_it_did_in_training_from_a_moved_folder(berth):
    task = ("env=my_envs:Simulator-v0", "env.normalize=true", "eval.every=32", "eval.episodes=5")
    berth.train(
        *task,
        "total_timesteps=96",
        "checkpoint.every=32",
        "checkpoint.keep=9",
        "eval.max_steps=40",
        "algo.learning_rate=0.02",
    )
    scores = {
        r["timesteps"]: r["eval/mean_reward"] for r in metrics(berth.out) if "eval/std_reward" in r
    }
    assert len(set(scores.values())) > 1
    berth.cwd = berth.cwd.parent / "elsewhere"  # where my_envs.py is not
    shutil.move(berth.out, berth.cwd / "moved é")
    node = berth.on_node()
    last = evaluate(berth, "moved é", "device.envs=cuda:2")
    assert (last["mean_return"], len(last["returns"])) == (scores[96], 5)
    assert last["interval"][0] <= last["mean_return"] <= last["interval"][1]
    assert set(node.contexts()) == {card(2)}
    assert evaluate(berth, "moved é/best")["mean_return"] == max(scores.values())
    assert evaluate(berth, "moved é", "model=32")["mean_return"] == scores[32]
    capped = evaluate(berth, "moved é", "eval.max_steps=3", "eval.episodes=7")
    assert (capped["capped_episodes"], capped["returns"]) == (7, [3] * 7)
    for wrong, message in (
        ("model=33", "from last, best, 96, 64, 32"),
        ("episodes=3", "Did you mean eval.episodes"),
        ("device=cuda:9", "no such GPU"),
        ("env=Acrobot-v1", "was trained on observations in"),
    ):
        assert message in berth("evaluate", "moved é", wrong, code=2).stderr


def test_mujoco_is_filmed_with_no_display_and_wandb_gets_the_films_and_the_model(berth):
    berth.env.pop("DISPLAY", None)
    berth.env.pop("LD_LIBRARY_PATH")  # with the simulated EGL, which draws nothing
    small = "env.kwargs={width:64,height:48}"
    berth.train(
        "env=InvertedPendulum-v5",
        small,
        "eval.video=true",
        "tracker=wandb",
        "tracker.save_model=true",
    )
    result = evaluate(berth, "run", "video=true")
    for path in (result["video"], berth.out / "videos/64.mp4"):
        film = frames(path)
        assert len(film) == result["lengths"][0]
        assert film[0].std() > 5
        assert (film[0] != film[-1]).any()
    assert list(berth.out.glob("wandb/offline-*/files/media/videos/eval/*.mp4"))
    [artifact] = of_kind(berth.out, "artifact")
    assert {"model.zip", "best/vecnormalize.pkl"} < {e.path for e in artifact.manifest.contents}


def test_tensorboard_gets_the_films(berth):
    berth.train("eval.video=true", "eval.background=true", "tracker=tensorboard")
    [events] = berth.out.glob("tensorboard/*")
    assert b"GIF89a" in events.read_bytes()


SHAPES = "env=my_envs:Shapes-v0 env.kwargs.observe="


def graph_of(folder, overrides):
    off_policy = "algo=" in overrides and "ppo" not in overrides
    small = "algo.buffer_size=99" if off_policy else "algo.n_steps=32"
    saved_run(folder, "vecenv=dummy", "vecenv.n_envs=2", *overrides.split(), small, steps=10)
    return exported(folder)


@pytest.mark.parametrize(
    ("overrides", "ports"),
    [
        (
            "env=Pendulum-v1 env.normalize=true env.frame_stack=3 algo.use_sde=true",
            "past_observation",
        ),
        ("env=Pendulum-v1 algo=sac env.normalize=true env.frame_stack=2", "next_past_observation"),
        (f"{SHAPES}image algo=dqn env.frame_stack=2", "tensor(uint8)"),
        (
            f"{SHAPES}dict env.kwargs.act=multi_discrete env.normalize.norm_obs_keys=[a]",
            "input   b",
        ),
        ("env=my_tasks:Doors-v0 algo=maskable_ppo", "action_masks"),
        (
            "env=Pendulum-v1 env.frame_stack=2 policy.features_extractor_class=my_nets.ByLength",
            "[batch, 1]",
        ),
    ],
)
@pytest.mark.slow
def test_an_export_passes_its_own_check(tmp_path, overrides, ports):
    graph, description = graph_of(tmp_path, overrides)
    assert graph
    assert ports in description


@pytest.mark.parametrize(
    ("extractor", "message"),
    [
        ("Branching", "cannot be written"),
        ("Noisy", "acts differently"),
        ("OneSize", "fixes its batch size"),
    ],
)
@pytest.mark.slow
def test_what_cannot_be_exported_is_refused_by_name(tmp_path, extractor, message):
    with pytest.raises(RequestError, match=f"{extractor} {message}"):
        graph_of(tmp_path, f"env=Pendulum-v1 policy.features_extractor_class=my_nets.{extractor}")


def test_a_recurrent_policy_is_exported_and_evaluated(berth):
    berth.train("policy=lstm", "policy.lstm_hidden_size=4")
    assert "next_past_lstm_cell" in berth("export", "run").stdout
    assert evaluate(berth, "run")["mean_return"] == metrics(berth.out)[-1]["eval/mean_reward"]


def test_an_env_that_cannot_be_filmed_is_refused_before_training(berth):
    assert (
        "cannot be filmed" in berth.train("env=my_tasks:Blind-v0", "eval.video=true", code=2).stderr
    )
    assert berth.read("run.json")["timesteps"] == 0
