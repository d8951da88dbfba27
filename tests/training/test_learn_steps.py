"""The trainer's loop takes SB3's `learn` apart, and must do just what that does."""

import pytest
from my_algos import Loud, TwoPhases
from stable_baselines3.common.callbacks import BaseCallback

from berth.training.learn_steps import FunctionCallback, LearnSteps, has_stock_learn
from tests.algorithms.parity import settings_for
from tests.making import build_from
from tests.running import cut_short, weights


class Events(BaseCallback):
    def __init__(self, stop_at):
        super().__init__()
        self.seen, self.stop_at = [], stop_at

    def note(self, event):
        self.seen.append((event, self.model.num_timesteps, self.model._n_updates))

    def _on_training_start(self):
        self.note(self.locals["total_timesteps"])

    def _on_rollout_start(self):
        self.note("rollout")

    def _on_step(self):
        self.note(self.model._current_progress_remaining)
        return self.num_timesteps != self.stop_at

    def _on_training_end(self):
        self.note("end")


@pytest.mark.parametrize("stop_at", [None, 38])
@pytest.mark.parametrize(
    "case",
    [
        "ppo box algo.learning_rate=lin_1e-3",
        "a2c discrete",
        "dqn discrete",
        "td3 box algo.gradient_steps=-1",
        "sac box algo.gradient_steps=0",
        *("tqc box", "qrdqn discrete", "crossq box"),
    ],
)
@pytest.mark.slow
def test_its_steps_add_up_to_sb3s_learn(case, stop_at):
    theirs, their_events = build_from(settings_for(case)), Events(stop_at)
    theirs.learn(50, their_events)
    ours, our_events = build_from(settings_for(case)), Events(stop_at)
    steps = LearnSteps(ours, 50, FunctionCallback(), [our_events])
    steps.start_callbacks()
    while steps.remain() and steps.collect():
        steps.update()
    steps.end_callbacks()
    assert our_events.seen == their_events.seen
    assert (ours.policy.parameters_to_vector() == theirs.policy.parameters_to_vector()).all()


def test_only_a_learn_of_the_users_own_keeps_the_loop():
    assert has_stock_learn(Loud("MlpPolicy", "CartPole-v1"))
    assert not has_stock_learn(TwoPhases("MlpPolicy", "CartPole-v1"))


def test_an_algorithm_that_overrides_learn_is_evaluated_saved_and_resumed(berth):
    berth.train("algo.class=my_algos.TwoPhases", "checkpoint.every=32", "eval.every=32")
    assert (berth.cwd / "learned").read_text() == "64"
    assert berth.read("run.json")["eval_return"] is not None
    berth("resume", cut := cut_short(berth.out, berth.cwd / "cut", 1))
    assert weights(cut) == weights(berth.out)
