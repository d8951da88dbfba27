"""`algo=custom`, with the manual's PQN and with other ways to write an algorithm."""

import json
import signal

import numpy as np
import pytest

from berth import Run
from berth.errors import RequestError
from berth.stored.checkpoints import Checkpoints
from berth.stored.folder import read_record
from tests.making import config
from tests.manual import commands
from tests.running import cut_short, finish, metrics, timeless, wait_until, weights

USUAL = (
    *("algo=custom", "vecenv.n_envs=2", "vecenv=dummy", "total_timesteps=384", "eval.every=128"),
    *("eval.episodes=1", "eval.max_steps=10", "checkpoint.every=128", "checkpoint.keep=9"),
)
PPO_ARGUMENTS = "algo.kwargs={n_steps:32,batch_size:64,n_epochs:1}"
DISCRETE = "env.wrappers=[{gymnasium.wrappers.DiscretizeAction:{bins:3}}]"


@pytest.fixture
def manual(berth):
    """The commands of the page that have `algo=custom`. Its files are in the working folder."""
    lines = commands("your-own-method.md", berth.cwd)
    return [line[1:] for line in lines if "algo=custom" in line]


def train(berth, name, *more, code=0):
    named = f"algo.class=my_methods.{name}"
    return berth(*USUAL, named, "hydra.run.dir=run", *more, code=code)


def test_the_manuals_pqn_is_stopped_and_killed_and_ends_on_the_same_bits(berth, manual):
    task = [*manual[0], "total_timesteps=12288", "eval.episodes=1", "checkpoint.every=1024"]
    berth(*task, "hydra.run.dir=run")
    other = berth.cwd / "other"
    process = berth.start(*task, "hydra.run.dir=other")
    wait_until(Checkpoints(other).files)
    process.send_signal(signal.SIGTERM)
    assert "Saved at" in finish(process, 143).stdout
    stopped_at = Checkpoints(other).files()[0]
    process = berth.start("resume", other)
    wait_until(lambda: Checkpoints(other).files()[0] != stopped_at)
    process.kill()
    process.wait()
    assert "Resuming exactly" in berth("resume", other).stdout
    assert read_record(other)["exact"] is True
    assert weights(other) == weights(berth.out)
    assert timeless(other) == timeless(berth.out)
    logged = [row for row in metrics(other) if "train/loss" in row]
    assert len(logged) > 10 and all("rollout/ep_rew_mean" in row for row in logged)
    assert logged[0]["train/learning_rate"] > 5 * logged[-1]["train/learning_rate"]


def test_it_is_planned_swept_reported_evaluated_and_exported(berth, manual, monkeypatch):
    assert "algo.class" in berth.plan(*manual[1][1:-1])["choices"]["engine"]["why"]
    berth(*manual[1], "total_timesteps=1024", "eval.episodes=1", "hydra.sweep.dir=sweep")
    first = berth.cwd / "sweep/0"
    assert weights(first) != weights(berth.cwd / "sweep/1")
    assert "algo.kwargs.q_lambda=0.9" in berth("report", "sweep").stdout
    score = json.loads(berth("evaluate", first, "seed=0", "--json").stdout)["mean_return"]
    assert score == read_record(first)["eval_return"]
    assert "onnxruntime's actions are within 0" in berth("export", first).stdout
    monkeypatch.syspath_prepend(berth.cwd)
    actions, _ = Run(first).policy().predict(np.zeros((3, 4), np.float32))
    assert actions.shape == (3,)


@pytest.mark.parametrize(
    ("name", "more", "engine"),
    [
        ("Reinforce", ["env.normalize=true"], "sb3"),
        ("Greedy", ["algo.kwargs={buffer_size:200,train_freq:[8,step]}"], "sb3"),
        ("Wrapped", [PPO_ARGUMENTS], "fast"),
        ("Masked", [PPO_ARGUMENTS, "env=my_tasks:Doors-v0"], "fast"),
        ("Hoarder", ["env=InvertedPendulum-v5", DISCRETE], "sb3"),
    ],
)
def test_other_kinds_resume_exactly(berth, manual, name, more, engine):
    train(berth, name, *more)
    assert berth.read("plan.json")["choices"]["engine"]["value"] == engine
    copy = cut_short(berth.out, berth.cwd / "copy", 2)
    assert "Resuming exactly" in berth("resume", copy).stdout
    assert weights(copy) == weights(berth.out)


def test_state_in_the_locals_of_learn_is_never_called_exact(berth, manual):
    said = train(berth, "Counting")
    assert "cannot hold the `for` loop of learn in my_methods.py" in said.stdout + said.stderr
    copy = cut_short(berth.out, berth.cwd / "copy", 2)
    said = berth("resume", copy)
    assert "the local `scale` of learn" in said.stdout + said.stderr
    assert weights(copy) != weights(berth.out)
    assert read_record(copy)["exact"] is None
    assert read_record(copy)["timesteps"] == 384


def test_evaluation_leaves_the_training_mode_alone(berth, manual):
    task = *USUAL, "algo.class=pqn.PQN", "policy.class=my_methods.Dropping"
    berth(*task, "hydra.run.dir=run")
    berth(*task, "hydra.run.dir=unjudged", "eval.every=0")
    assert weights(berth.out) == weights(berth.cwd / "unjudged")


@pytest.mark.parametrize(
    ("name", "more", "message"),
    [
        ("Silent", [], "has not called callback.on_training_start()"),
        ("Planning", [], "Move that code into the policy's _predict"),
        ("Drifting", [], "Move that code into the policy's _predict"),
        ("Demanding", ["algo.kwargs.depth=2"], "give other arguments defaults"),
        ("Unbuilt", [], "has no `policy`"),
        ("PQN", ["algo.kwargs.lamda=1"], "defaults are: learning_rate, n_steps, gamma, q_lambda"),
        ("PQN", ["env=Pendulum-v1"], "Choose an env with such actions"),
    ],
)
def test_a_class_that_lacks_something_is_refused_at_once(berth, manual, name, more, message):
    assert message in train(berth, name, *more, code=2).stderr
    assert read_record(berth.out)["timesteps"] <= 64


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([], "needs your class"),
        (["algo.class=json.Mine", "algo.gamma=0.9"], "no key algo.gamma"),
        (["algo.class=json.Mine", "algo.kwargs.seed=1"], "Set seed= instead"),
    ],
)
def test_it_has_no_other_keys(overrides, message):
    with pytest.raises(RequestError, match=message):
        config("algo=custom", *overrides)
