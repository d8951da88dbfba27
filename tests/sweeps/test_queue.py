"""The launcher under an application that is not ours, on the simulated node."""

import itertools
import os
import pty
import signal

import pytest

from berth.devices.host import usable_cores
from berth.stored.journal import read_jobs
from tests.running import alive, assert_all_end, finish, read_until, wait_until
from tests.simgpu import card, mig_slice


@pytest.fixture
def sweep(berth):
    def start(jobs, *more, name="sweep", **options):
        usual = ("-m", "hydra/launcher=gpu", f"hydra.sweep.dir={name}", f"+job={jobs}")
        return berth.start(*usual, *more, program=["my_app.py"], **options)

    return start


def states(berth, name="sweep"):
    exists = (berth.cwd / name / "sweep.jsonl").exists()
    return [job["status"] for job in read_jobs(berth.cwd / name)] if exists else []


def started(berth, count):
    return wait_until(lambda: len(list(berth.cwd.glob("seen-*"))) >= count and berth.seen())


def spans(berth):
    """By card, when each process that opened a context on it was at work."""
    seen = berth.seen()
    return {
        uuid: sorted((seen[pid]["start"], seen[pid]["end"]) for pid in pids)
        for uuid, pids in berth.node.contexts().items()
    }


def test_uneven_jobs_of_several_sweeps_never_overlap_on_a_card(berth, sweep):
    berth.on_node(gpus=3, mixed=True)
    lengths = ["1.5,0.1,0.4,0.2", "0.3,1,0.05,0.6", "0.7,0.01,0.9,0.15"]
    for process in [sweep(jobs, name=str(i)) for i, jobs in enumerate(lengths)]:
        finish(process)
    by_card = spans(berth)
    assert sum(map(len, by_card.values())) == 12
    for on_card in by_card.values():
        assert all(before[1] < after[0] for before, after in itertools.pairwise(on_card))
    assert not any("LEFT_BEHIND" in seen["environ"] for seen in berth.seen().values())


def test_no_card_idles_while_a_job_of_any_sweep_waits(berth, sweep):
    """Two cards are held throughout, so everything else must flow through the third."""
    node = berth.on_node(gpus=3)
    first = sweep("until_a,until_a,until_b,0,0", name="first")
    gated = {seen["job"]: pid for pid, seen in started(berth, 3).items()}
    second = sweep("0.1,0,0.2", name="second")
    assert str(berth.cwd / "first/0") in read_until(second, "first/2")
    (berth.cwd / "b").touch()
    finish(second)
    wait_until(lambda: states(berth, "first") == ["running"] * 2 + ["finished"] * 3)
    [freed] = [pids for pids in node.contexts().values() if gated["until_b"] in pids]
    assert len(freed) == 6
    (berth.cwd / "a").touch()
    finish(first)


@pytest.mark.parametrize(
    ("node", "mask", "settings", "expected"),
    [
        ({}, None, ["hydra.launcher.gpus=[1,3]"], [card(1), card(3)]),
        ({}, "3,2,0", ["hydra.launcher.gpus=[0,1]"], [card(3), card(2)]),
        ({"busy": [0, 2]}, None, [], [card(1), card(3)]),
        ({"gpus": 2, "mig": 2}, None, [], [card(0), mig_slice(0), mig_slice(1)]),
    ],
)
def test_the_pool(berth, sweep, node, mask, settings, expected):
    berth.on_node(**node)
    berth.env |= {"CUDA_VISIBLE_DEVICES": mask} if mask else {}
    finish(sweep("0,0,0,0", *settings))
    assert set(berth.node.contexts()) == set(expected)


def test_jobs_per_gpu(berth, sweep):
    node = berth.on_node(gpus=2)
    process = sweep(",".join(["until_go"] * 5), "hydra.launcher.jobs_per_gpu=2")
    seen = started(berth, 4)
    assert [len(pids) for pids in node.contexts().values()] == [2, 2]
    assert states(berth) == ["running"] * 4 + ["queued"]
    threads = {job["environ"]["OMP_NUM_THREADS"] for job in seen.values()}
    assert threads == {str(max(1, usable_cores() // 4))}
    (berth.cwd / "go").touch()
    finish(process)


def test_each_fault_is_its_jobs_own(berth, sweep):
    berth.on_node(gpus=2)
    process = sweep("until_go,raise,segfault,_exit,exit,oom,0")
    early = read_until(process, "Job 6 (+job=0) finished")  # while job 0 is still running
    causes = ["a job's own bug", "SIGSEGV", "code 7", "code 3", "out of memory"]
    for number, cause in enumerate(causes, 1):
        assert cause in early.split(f"Job {number} (")[2]
        assert f"Log: {berth.cwd}/sweep/{number}/output.log" in early
    (berth.cwd / "go").touch()
    assert "5 of 7 jobs did not finish" in finish(process, 1).stderr
    assert states(berth) == ["finished", *["failed"] * 5, "finished"]
    assert all("in act" in (berth.cwd / f"sweep/{n}/output.log").read_text() for n in (1, 2))


def test_retries(berth, sweep):
    finish(sweep("flaky,raise", "hydra.launcher.retries=2"), 1)
    assert states(berth) == ["finished", "failed"]
    assert sorted(seen["job"] for seen in berth.seen().values()) == ["flaky"] * 2 + ["raise"] * 3


def test_fail_fast(berth, sweep):
    berth.on_node(gpus=2)
    finish(sweep("300,raise,0", "hydra.launcher.fail_fast=true"), 1)
    assert states(berth) == ["stopped", "failed", "cancelled"]


def test_the_queue_stops_when_the_driver_vanishes(berth, sweep):
    node = berth.on_node(gpus=1)
    process = sweep("until_go,0,0")
    started(berth, 1)
    node.lose_driver()
    (berth.cwd / "go").touch()
    assert "driver no longer answers" in finish(process, 1).stdout
    assert states(berth) == ["finished", "cancelled", "cancelled"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_launcher_leaves_no_process_and_no_lease(berth, sweep, number):
    berth.on_node(gpus=2)
    process = sweep("parent,parent,0")
    pids = started(berth, 4)
    assert all(map(alive, pids))
    process.send_signal(number)
    finish(process, -number if number == signal.SIGKILL else 128 + number)
    assert_all_end(pids)
    status = berth.status()
    assert [gpu["holders"] for gpu in status["gpus"]] == [[], []]
    assert status["sweeps"][0]["status"] == ("dead" if number == signal.SIGKILL else "stopped")


def test_a_sweep_waits_for_a_card_that_another_program_has_filled(berth, sweep):
    berth.on_node(gpus=1, busy=[0])
    process = sweep("0")
    read_until(process, "largely filled by another program")
    assert not berth.seen()
    berth.on_node(gpus=1)
    finish(process)
    assert set(berth.node.contexts()) == {card(0)}


def test_a_terminal_gets_a_live_table(berth, sweep):
    ours, theirs = pty.openpty()
    berth.env["TERM"] = "xterm"
    process = sweep("0.6,0", stdout=theirs)
    shown = b""
    while b"2 finished" not in shown:
        shown += os.read(ours, 65536)
    finish(process)
    assert all(part in shown for part in (b"overrides", b"running", b"\x1b["))
