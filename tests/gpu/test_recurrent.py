"""Recurrent policies on a card, where acting is a graph and the update is plain torch."""

import pytest
import torch

from berth.jit.program import Backend
from tests.algorithms.parity import MASKED, start_up_check, trained
from tests.simulators.learning import LSTM, Learner

pytest.importorskip("sb3_contrib")

from tests.algorithms.test_recurrent import assert_remembers_alike

CARD = "cuda:0"
GRAPHS = Backend("eager", cuda_graphs=True)


@pytest.mark.parametrize(
    "case",
    [
        "ppo_lstm box64 algo.use_sde=true policy.n_lstm_layers=2 env.kwargs.observe=dict",
        f"maskable_ppo_lstm multi_binary {MASKED}",
    ],
)
def test_it_matches_sb3_contrib(case, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    fast = trained(case, GRAPHS, CARD, watched=False)
    assert_remembers_alike(fast, trained(case, None, CARD))
    assert (fast.fast_engine.backend, fast.fast_engine.changes) == (GRAPHS, [])
    assert start_up_check(case, GRAPHS, CARD) == ""


def test_beside_a_simulator_an_update_waits_no_more_for_more_minibatches(simulated):
    if not simulated:
        pytest.skip("only the simulated device counts")
    waits = []
    for size in (128, 32):
        learner = Learner(f"maskable_ppo Gridded {LSTM} algo.batch_size={size}", device=CARD)
        learner.learn(1)
        learner.collect()
        simulated.counts.clear()
        learner.steps.update()
        waits.append((simulated.counts["d2h"], simulated.counts["unpinned"]))
    assert waits[0] == waits[1]
