"""The fast engine's GPU paths, held against stock SB3 on the same card."""

import gc

import pytest
import torch

from berth.jit.program import Backend
from berth.learn.critics import Target
from tests.algorithms.parity import (
    CASES,
    CONTRIB_CASES,
    Unseeing,
    as_if_of,
    assert_alike,
    built,
    start_up_check,
    train,
    trained,
)
from tests.api.test_algorithms import penalised
from tests.engine.changes import compare, random_trial
from tests.engine.own_layers import PURE
from tests.engine.test_auxiliary import assert_heads_alike, on, predicting
from tests.engine.test_own_code import compared

CARD = "cuda:0"
EAGER, GRAPHS = Backend("eager"), Backend("eager", cuda_graphs=True)


@pytest.fixture(autouse=True)
def full_precision(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("case", [*CASES, *CONTRIB_CASES[:7], "crossq box64 algo.use_sde=true"])
def test_it_matches_sb3_with_and_without_graphs(case):
    stock = trained(case, None, CARD)
    for backend in (EAGER, GRAPHS):
        fast = trained(case, backend, CARD, watched=backend == EAGER)
        assert_alike(fast, stock)
        # The last makes a tensor on the host, which no graph can hold.
        parts = ("crossq", "full_std=false")
        stays_eager = any(part in case for part in parts)
        assert fast.fast_engine.backend == (EAGER if stays_eager else backend)


@pytest.mark.parametrize("seed", range(1000, 1024))
def test_random_changes_under_graphs(seed):
    compare(*random_trial(seed), GRAPHS, CARD)


@pytest.mark.parametrize("case", ["ppo box", "a2c box", "sac box", "td3 box"])
def test_graphs_follow_annealed_numbers(case):
    plan = [(name, "step", 0, True) for name in ("anneal", "anneal_the_optimisers_options")]
    assert compare(case, plan, GRAPHS, CARD).fast_engine.backend == GRAPHS


def test_a_users_python_state_is_not_frozen_by_graphs():
    case = "ppo box env.kwargs.observe=vector policy.features_extractor_class=my_nets.Fading"
    assert compare(case, [], GRAPHS, CARD).fast_engine.backend == EAGER


@pytest.mark.parametrize(
    "names",
    [
        ["Residual", "Dropped", "BatchNormed", "Embedded"],
        ["Attending", "Convolved", "RunningMean", "Reversed", "Configured"],
        ["CountsInTraining"],
        ["ReadsInSecret"],
    ],
    ids="-".join,
)
def test_a_users_network_is_captured_if_it_is_pure(names):
    engine = compared("PPO", names, [13], GRAPHS, device=CARD)
    assert engine.backend == (GRAPHS if names[0] in PURE else EAGER), engine.changes


@pytest.mark.parametrize("algo", ["PPO", "DQN", "SAC"])
def test_extra_modules_are_placed_and_their_loss_is_captured(algo):
    kind = predicting(algo)
    reference = train(on(None, kind, algo, device=CARD))
    fast = train(on(GRAPHS, kind, algo, device=CARD))
    assert_heads_alike(fast, reference)
    assert (fast.head.weight.is_cuda, fast.fast_engine.changes) == (True, [])


def test_a_capture_that_fails_leaves_the_run_on_eager(monkeypatch):
    fast = built("sac box", GRAPHS, CARD)
    update = Target.update

    def waiting(target, tau):
        """Reading a value is allowed everywhere but in a capture."""
        float(tau)
        update(target, tau)

    monkeypatch.setattr(Target, "update", as_if_of(Target, waiting))
    assert train(fast).fast_engine.backend == EAGER
    assert "capturing" in fast.fast_engine.changes[0].cause
    assert_alike(fast, trained("sac box", None, CARD))


@pytest.mark.parametrize("case", ["ppo box64 algo.use_sde=true", "sac box", "dqn discrete"])
def test_compiled_graphs_pass_the_start_up_check(case):
    assert start_up_check(case, Backend("compile", cuda_graphs=True), CARD) == ""


@pytest.mark.parametrize("algo", ["ppo", "a2c", "sac"])
def test_the_start_up_check_takes_gsde_and_leaves_no_graph(algo):
    def graphs():
        return sum(type(thing) is torch.cuda.CUDAGraph for thing in gc.get_objects())

    gc.collect()
    before = graphs()
    assert start_up_check(f"{algo} box64 algo.use_sde=true", GRAPHS, CARD) == ""
    assert graphs() == before


def test_the_simulated_card_faults_on_a_graph_that_outlives_its_streams_other(simulated):
    if not simulated:
        pytest.skip("a real card would be left unusable")
    stream, matrix = torch.cuda.Stream(), torch.ones(2, 2, device=CARD)
    graphs = [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()]
    for number in range(2):
        with torch.cuda.graph(graphs[number], stream=stream):
            matrix @ matrix
    graphs[0].replay()
    del graphs[1]
    with pytest.raises(RuntimeError, match="illegal memory access"):
        graphs[0].replay()


def test_a_models_graphs_outlive_other_models():
    survivor = trained("ppo box", GRAPHS, CARD)
    for _ in range(31):  # torch has 32 streams, so its next is the survivor's
        torch.cuda.Stream()
    trained("sac box", GRAPHS, CARD)
    gc.collect()
    assert train(survivor).fast_engine.backend == GRAPHS


@pytest.mark.parametrize("backend", [EAGER, GRAPHS, Backend("native")], ids=str)
@pytest.mark.parametrize("case", ["ppo box", "sac box", "dqn discrete"])
def test_a_script_may_set_torchs_default_device(case, backend):
    device = "cpu" if backend.name == "native" else CARD
    stock = trained(case, None, device)
    fast = built(case, backend, device)
    torch.set_default_device(CARD)
    try:
        train(fast)
    finally:
        torch.set_default_device(None)
    assert fast.fast_engine.backend == backend
    assert_alike(fast, stock)


# For 16 steps: copies to the card, reads from it, and replays if there are graphs. Each step acts,
# and so takes one of each. Episodes that are cut short would add to them, so these have no limit.
TRAFFIC = {
    # 2 rollouts end with a value, and have 2 epochs of 3 minibatches; their figures are 1 read.
    "ppo discrete": (16 + 2 + 12, 16 + 2 + 2, 16 + 2 + 12),
    "a2c discrete": (16 + 2 + 2, 16 + 2 + 2, 16 + 2 + 2),
    # 8 updates of 1 gradient step.
    "sac box": (16 + 8, 16 + 8, 16 + 8),
    "sac box env.normalize=true": (16 + 8, 16 + 8, 16 + 8),
    "sac box64 env.kwargs.observe=dict": (16 + 8, 16 + 8, 16 + 8),
    "sac box algo.learning_rate=lin_1e-3": (16 + 2 * 8, 16 + 8, 16 + 8),
    "td3 box": (16 + 8, 16 + 8, 16 + 8),
    "tqc box": (16 + 8, 16 + 8, 16 + 8),
    "dqn discrete algo.exploration_final_eps=0": (16 + 2 * 8, 16 + 8, 16 + 2 * 8),
}


@pytest.mark.parametrize("backend", [EAGER, GRAPHS], ids=str)
@pytest.mark.parametrize("case", TRAFFIC)
def test_copies_and_waits(case, backend, simulated):
    if not simulated:
        pytest.skip("only the simulated device counts")
    model = trained(f"{case} env.kwargs.max_episode_steps=99", backend, CARD, watched=False)
    simulated.counts.clear()
    train(model, Unseeing(), steps=16, reset_num_timesteps=False)
    counts, (copies, reads, replays) = simulated.counts, TRAFFIC[case]
    assert (counts["h2d"], counts["d2h"]) == (copies, reads)
    assert counts["graph"] == (replays if backend.cuda_graphs else 0)
    assert (counts["unpinned"], counts["triton"]) == (0, 0)


@pytest.mark.parametrize("name", ["PPO", "DQN", "SAC"])
def test_extra_losses_count_under_graphs(name):
    fast, slow = (penalised(name, backend, device=CARD) for backend in (GRAPHS, None))
    assert_alike(fast, slow)
    assert fast.fast_engine.backend == (EAGER if name == "SAC" else GRAPHS)
