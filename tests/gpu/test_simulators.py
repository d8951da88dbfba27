"""A batch of envs on the card: a step copies nothing to the host, and waits for nothing."""

import my_simulators
import pytest

from berth.jit.program import Backend
from tests.simulators.learning import GRU, LSTM, Learner
from tests.simulators.test_recipe import WHOLE

BACKENDS = [Backend("eager"), Backend("eager", cuda_graphs=True)]


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
@pytest.mark.parametrize(
    "case",
    [
        "ppo Gymnasium",
        "ppo ManiSkill env.kwargs.fault=hasty env.info_keys=[distance]",
        f"ppo isaac_lab {WHOLE}",
        "ppo RslRl",
        f"ppo isaac_lab {GRU} {WHOLE}",
        "maskable_ppo Gridded",
        f"maskable_ppo Gridded {LSTM}",
        "sac isaac_lab",
        "tqc isaac_lab",
        "td3 ManiSkill env.kwargs.fault=hasty algo.action_noise.std=0.1",
    ],
    ids=lambda case: case[:13],
)
def test_a_step_neither_copies_nor_waits(case, backend, simulated):
    between_steps = []

    class Counter(my_simulators.Idle):
        def _on_step(self):
            if simulated:
                between_steps.append((simulated.counts["d2h"], simulated.counts["unpinned"]))
            return True

    learner = Learner(f"{case} env.normalize=true", backend, callbacks=[Counter()], device="cuda:0")
    rollouts = 1 if "ppo" in case else 16
    before = learner.learn(rollouts).policy.parameters_to_vector()
    between_steps.clear()
    after = learner.learn(rollouts).policy.parameters_to_vector()
    assert (learner.data.value, learner.engine.backend) == ("tensors", backend)
    assert (before != after).any()
    if simulated:  # only it counts
        assert between_steps == [between_steps[0]] * 16


def test_crossq_keeps_its_data_on_the_card():
    learner = Learner("crossq Gymnasium env.normalize=true", device="cuda:0")
    before = learner.learn(4).actor.parameters_to_vector()
    after = learner.learn(4).actor.parameters_to_vector()
    assert (learner.data.value, learner.engine.changes) == ("tensors", [])
    assert learner.engine.device_envs
    assert (before != after).any()


def test_a_callback_that_reads_locals_gets_arrays_on_the_host():
    learner = Learner("ppo isaac_lab", callbacks=[my_simulators.Meddler()], device="cuda:0")
    seen = learner.learn(2).seen
    assert {type(step["new_obs"]["policy"]).__name__ for step in seen} == {"ndarray"}
    assert sum(len(step["episodes"]) for step in seen) >= 32


def test_a_simulator_may_make_the_card_torchs_default(berth):
    berth.train("env=my_simulators:Genesis", "vecenv=native", "device=cuda", "env.normalize=true")
    plan = berth.read("plan.json")
    assert (plan["choices"]["data"]["value"], plan["engine_changes"]) == ("tensors", [])
    berth("resume", "run", "total_timesteps=128")
