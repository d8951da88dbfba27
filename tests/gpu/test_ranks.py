"""Runs with a rank on each of two cards. On a node with one card, they share it."""

import os

import pytest

from tests.ranks import parity
from tests.running import SHORT, metrics

CASES = ("ppo", "ppo, recipe", "ppo, extra loss in Python", "ppo, batch norm", "dqn", "sac")


@pytest.fixture
def pair(inventory):
    return (inventory.usable * 2)[-1:-3:-1]


def train_on(berth, gpus, *overrides, **named):
    listed = f"device=[{gpus[0].uuid},{gpus[1].uuid}]"
    return berth.train(listed, "device.share=true", *overrides, **named)


def test_ranks_on_a_card_make_one_process_s_update(last, tmp_path):
    env = os.environ | {"CUDA_VISIBLE_DEVICES": last.uuid}
    results = parity.results_of(2, tmp_path, "cuda:0", CASES, env)
    assert {name: each["error"] for name, each in results.items() if not each["error"] < 0.03} == {}


@pytest.mark.parametrize("collectives", ["gloo", "auto"])
def test_each_rank_and_its_worker_compute_on_their_own_card_alone(berth, pair, collectives):
    workers = ("env=my_envs:Simulator", "vecenv=subproc", "eval.every=0")
    train_on(berth, pair, *workers, f"device.collectives={collectives}", "engine.cuda_graphs=true")
    plan = berth.read("plan.json")
    found = [(p["role"], p["observed"]["contexts"]) for p in plan["processes"]]
    assert found == [(role, [gpu.uuid]) for role in ("learner", "env") for gpu in pair]
    has_nccl = collectives == "auto" and pair[0] != pair[1]
    assert plan["choices"]["collectives"]["value"] == ("nccl" if has_nccl else "gloo")
    assert plan["engine_changes"] == []
    assert metrics(berth.out)[-1]["train/n_updates"] == 4


def test_a_simulator_s_data_stays_on_each_rank_s_card(berth, pair):
    task = ("env=my_simulators:IsaacLab", "vecenv=native", "vecenv.n_envs=8", "env.normalize=true")
    train_on(berth, pair, *task, "total_timesteps=256", "device.collectives=gloo")
    assert berth.read("plan.json")["choices"]["data"]["value"] == "tensors"


@pytest.mark.parametrize(
    ("fault", "cause"), [("fails", "unhandled cuda error"), ("hangs", "did not answer in 10 s")]
)
def test_gloo_takes_over_from_an_nccl_that_fails_its_test(berth, pair, simulated, fault, cause):
    if simulated is None:
        pytest.skip("only the simulated NCCL can be made to fail")
    berth.env |= {"SIMGPU_NCCL": fault, "BERTH_PATIENCE": "10"}
    if fault == "fails":
        assert cause in train_on(berth, pair, "device.collectives=nccl", code=2).stderr
        return
    assert cause in train_on(berth, pair, *SHORT).stdout
    assert berth.read("plan.json")["choices"]["collectives"]["value"] == "gloo"


def test_a_rank_whose_env_opens_the_other_s_card_stops_the_run(berth, pair):
    if pair[0] == pair[1]:
        pytest.skip("needs two cards")
    stray = f"env.kwargs.mask={pair[0].uuid}"
    own = ("env=my_envs:Simulator", "vecenv=subproc", "eval.every=0", "device.collectives=gloo")
    told = train_on(berth, pair, *own, stray, code=1).stderr
    assert "The rank 1 env worker 0" in told
    assert "opened a CUDA context on" in told


def test_doctor_tries_both_kinds_of_collectives(berth, pair):
    if pair[0] == pair[1]:
        pytest.skip("needs two cards")
    code = "from berth.doctor.trials import _try_ranks; from berth.cli.train import main;"
    code += "from berth.devices.inventory import take_inventory as node;"
    code += "[print(found.subject, found.verdict) for found in _try_ranks(node(), main)]"
    printed = berth.python(code).splitlines()
    assert [line.split()[-2:] for line in printed] == [["gloo", "ok"], ["nccl", "ok"]]
