"""Ranks that torchrun, Slurm or Ray has started. Each agent or node stands for a machine."""

import json
import os
import signal

import pytest

from berth.stored.folder import read_record
from tests.running import SHORT, assert_all_end, finish, wait_until, weights
from tests.simgpu import card

RUN = (*SHORT, "vecenv.n_envs=4", "total_timesteps=512", "checkpoint.every=128", "eval.every=0")
ON_CARDS = ("env=my_envs:Simulator", "vecenv=dummy", "device=cuda", "device.learner=cpu")
SWEEP = ("-m", *RUN, *ON_CARDS, "hydra.sweep.dir=sweep")


def strike(how, who=1):
    return f"callbacks=[{{my_ranks.Strike:{{how:{how},who:{who},at:320}}}}]"


def agents(berth, port, *arguments):
    options = "--nnodes=2", "--nproc-per-node=1", "--master-addr=192.0.2.1", f"--master-port={port}"
    torchrun = ("-m", "torch.distributed.run", *options)
    programs = ([*torchrun, f"--node-rank={node}", "-m", "app"] for node in range(2))
    return [berth.start(*arguments, program=program) for program in programs]


def learners(folder):
    processes = json.loads((folder / "plan.json").read_text())["processes"]
    return [p["observed"] for p in processes if p["role"] == "learner"]


def test_two_agents_train_the_run_that_one_command_does_through_a_death_and_a_stop(berth):
    berth.on_node(gpus=2)
    given = (
        *RUN,
        *ON_CARDS,
        "schedule=[{timesteps:128,algo.ent_coef:0.1}]",
        strike("wait_at_gate"),
    )
    first, second = agents(berth, 29501, *given, "hydra.run.dir=run")
    wait_until((berth.cwd / "gate").exists)
    ranks = learners(berth.out)
    assert sorted(rank["contexts"] for rank in ranks) == sorted([[card(0)], [card(1)]])
    os.kill(ranks[1]["pid"], signal.SIGKILL)
    assert f"Rank 1 (pid {ranks[1]['pid']}) was killed by SIGKILL" in finish(first, 1).stderr
    finish(second, 1)
    assert_all_end([rank["pid"] for rank in ranks])

    (berth.cwd / "gate").unlink()
    first, second = agents(berth, 29502, "resume", "run")
    wait_until((berth.cwd / "gate").exists)
    second.terminate()
    wait_until(lambda: read_record(berth.out)["status"] == "stopped")
    (berth.cwd / "go").touch()
    for agent in (first, second):
        finish(agent, 1)

    told = [finish(agent).stdout for agent in agents(berth, 29503, "resume", "run")]
    assert "Resuming exactly from 256" in told[0]
    assert told[1] == ""
    berth(*given, "device.count=2", "hydra.run.dir=calm")
    assert weights(berth.out) == weights(berth.cwd / "calm")


def test_every_agent_ends_when_rank_0_refuses_the_command(berth):
    first, second = agents(berth, 29504, *RUN, "device=cpu", "device.count=4")
    assert "torchrun has started 2 ranks" in finish(first, 1).stderr
    finish(second, 1)


@pytest.mark.parametrize("scheduler", ["slurm", "ray"])
def test_a_scheduler_gives_a_job_all_its_cards_at_once(berth, scheduler, request):
    berth(*SWEEP, *request.getfixturevalue(scheduler), "device.count=2")
    seen = [rank["contexts"] for rank in learners(berth.cwd / "sweep/0")]
    assert sorted(seen) == sorted([[card(0)], [card(1)]])


def test_slurm_spreads_a_job_s_ranks_over_its_nodes(berth, slurm):
    spread = (*SWEEP, *slurm, "hydra.launcher.nodes=2", "hydra.launcher.partition=both")
    assert "cannot share 1 rank(s)" in berth(*spread, code=2).stderr
    berth(*spread, "device.count=4")
    seen = [rank["contexts"] for rank in learners(berth.cwd / "sweep/0")]
    assert sorted(seen[:2]) == sorted(seen[2:]) == sorted([[card(0)], [card(1)]])
    assert read_record(berth.cwd / "sweep/0")["status"] == "finished"
