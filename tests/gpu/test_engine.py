"""The fast engine's GPU paths, held against stock SB3 on the same card."""

import pytest
import torch

from app.algorithms.backends.program import Backend
from tests.algorithms.test_parity import CASES, assert_alike, start_up_check, trained


@pytest.fixture(autouse=True)
def full_precision(inventory, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("cuda_graphs", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_it_matches_sb3(case, cuda_graphs):
    fast = trained(case, Backend("eager", cuda_graphs), "cuda:0")
    assert_alike(fast, trained(case, None, "cuda:0"))


@pytest.mark.parametrize("cuda_graphs", [False, True])
@pytest.mark.parametrize("case", ["ppo box", "a2c box", "dqn discrete", "sac box", "td3 box"])
def test_compiled_updates_pass_the_start_up_check(case, cuda_graphs):
    assert start_up_check(case, Backend("compile", cuda_graphs), "cuda:0") == ""


def test_a_run_on_the_card_keeps_the_fast_engine(berth, last):
    assert "failed its check" not in berth.train(f"device={last.uuid}").stderr


def test_a_run_moves_between_the_card_and_the_cpu(berth, last):
    task = ("algo=sac", "env=Pendulum-v1", "total_timesteps=150", "hydra.run.dir=run")
    berth(*task, f"device={last.uuid}")
    berth("resume", "run", "device=cpu", "total_timesteps=200")
    berth("resume", "run", f"device={last.uuid}", "total_timesteps=250")
    assert berth.read("run.json")["timesteps"] == 250
