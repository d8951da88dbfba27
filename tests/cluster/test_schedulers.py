import json
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from berth.stored.folder import read_record
from berth.stored.journal import read_jobs
from tests.running import SHORT, assert_all_end, finish, wait_until, weights
from tests.simgpu import card

SWEEP = ("-m", *SHORT, "device.learner=cpu", "hydra.sweep.dir=sweep")
GATED = ("env=my_tasks:Gated-v0", "vecenv=subproc", "vecenv.workers=1", "checkpoint.every=32")


def placement(folder):
    processes = json.loads((folder / "plan.json").read_text())["processes"]
    return {p["name"]: (p["planned"]["mask"], p["observed"]["contexts"]) for p in processes}


def at_gate(berth, count):
    """The workers that are standing at their gate."""
    wait_until(lambda: len(list(berth.cwd.glob("gate-*"))) >= count)
    return [int(path.name[5:]) for path in berth.cwd.glob("gate-*")]


def states(berth):
    return [job["status"] for job in read_jobs(berth.cwd / "sweep")]


def undisturbed(berth):
    berth(*SWEEP[1:-1], *GATED, "hydra.run.dir=calm")
    return berth.cwd / "calm"


@pytest.mark.parametrize("scheduler", ["slurm", "ray"])
def test_jobs_get_distinct_cards_and_a_failing_one_spares_the_rest(berth, scheduler, request):
    launcher = request.getfixturevalue(scheduler)
    sweep = berth.start(*SWEEP, *launcher, *GATED, "env.kwargs.fail=false,true", "seed=1,2")
    first_two = at_gate(berth, 2)
    held = {uuid: pids & set(first_two) for uuid, pids in berth.node.contexts().items()}
    assert {uuid: len(pids) for uuid, pids in held.items()} == {card(0): 1, card(1): 1}
    assert not list(berth.cwd.parent.glob("leases/*.lease"))
    assert [job["status"] for job in berth.status()["sweeps"][0]["jobs"]][2:] == ["queued"] * 2
    (berth.cwd / "go").touch()
    assert "2 finished, 2 failed" in finish(sweep, 1).stdout
    assert states(berth) == ["finished", "finished", "failed", "failed"]
    assert "asked to fail" in read_record(berth.cwd / "sweep/2")["error"]
    berth("report", "sweep")
    assert card(1) in (berth.cwd / "sweep/report.html").read_text()


@pytest.mark.parametrize("scheduler", ["slurm", "ray"])
def test_a_job_that_is_granted_no_gpu_takes_none(berth, scheduler, request):
    launcher = request.getfixturevalue(scheduler)
    none = "hydra.launcher.gres=null" if scheduler == "slurm" else "hydra.launcher.num_gpus=0"
    for device, message in (("cuda", "no GPU to reserve"), ("cuda:1", "no GPU to reserve")):
        assert message in berth(*SWEEP, *launcher, none, f"device={device}", code=2).stderr
    assert "as device=cuda" in berth(*SWEEP, *launcher, "device=cuda:1", code=2).stderr
    berth(*SWEEP, *launcher, none, "env=my_envs:Simulator-v0")
    assert berth.node.contexts() == {}


def test_slurm_requeues_a_job_at_its_time_limit_and_it_ends_as_if_undisturbed(berth, slurm):
    sweep = berth.start(*SWEEP, *slurm, *GATED, "hydra.launcher.mem_gb=2")
    [worker] = at_gate(berth, 1)
    name = read_jobs(berth.cwd / "sweep")[0]["slurm_id"]
    subprocess.run(["scancel", "--signal=USR2", name], env=berth.env, check=True)
    job = psutil.Process(worker).parent()
    for process in (job, *job.children()):  # as a site that tracks processes by cgroup would
        process.send_signal(signal.SIGUSR2)
    (berth.cwd / "slowly").touch()
    finish(sweep)
    record = read_record(berth.cwd / "sweep/0")
    assert (len(record["stays"]), record["exact"]) == (2, True)
    assert "Resuming exactly" in (berth.cwd / "sweep/0/output.log").read_text()
    (berth.cwd / "go").touch()
    assert weights(berth.cwd / "sweep/0") == weights(undisturbed(berth))


def test_a_job_whose_ray_worker_is_killed_ends_as_if_undisturbed(berth, ray):
    berth.env["CUDA_VISIBLE_DEVICES"] = card(1)
    sweep = berth.start(*SWEEP, *ray, *GATED)
    [worker] = at_gate(berth, 1)
    psutil.Process(worker).parent().parent().kill()
    assert_all_end([worker])
    (berth.cwd / "go").touch()
    finish(sweep)
    assert "Resuming exactly from 32" in (berth.cwd / "sweep/0/output.log").read_text()
    calm = undisturbed(berth)
    assert weights(berth.cwd / "sweep/0") == weights(calm)
    # Ray #50053: the same overrides give the same placement with and without Ray.
    assert placement(berth.cwd / "sweep/0") == placement(calm)
    assert placement(calm)["env worker 0"] == (card(1), [card(1)])


def test_a_stopped_slurm_search_resumes_there(berth, slurm):
    search = ("hydra/sweeper=optuna", "hydra.sweeper.n_trials=3", "algo.gamma=interval(0.5,1)")
    sweep = berth.start(*SWEEP, *slurm, *GATED, *search, "checkpoint.grace=0")
    workers = at_gate(berth, 2)
    sweep.terminate()
    finish(sweep, 143)
    assert_all_end(workers)
    assert states(berth) == ["stopped"] * 3
    (berth.cwd / "go").touch()
    assert "3 complete" in berth("resume", "sweep").stdout
    assert len(list(berth.cwd.glob("sweep/slurm/*.sh"))) == 4


@pytest.mark.parametrize("scheduler", ["slurm", "ray"])
def test_a_detached_sweep_runs_frozen_code_and_one_job_can_be_stopped(berth, scheduler, request):
    launcher = (*request.getfixturevalue(scheduler), "hydra.launcher.retries=1")
    berth("--detach", *SWEEP, *launcher, *GATED, "checkpoint.grace=0", "seed=1,2,3")
    try:
        (berth.cwd / "my_tasks.py").write_text("raise ImportError('half edited')")
        at_gate(berth, 2)
        number = wait_until(lambda: "running" in states(berth)) and states(berth).index("running")
        berth("stop", f"sweep/{number}")
        (berth.cwd / "go").touch()
        assert "2 finished" in berth("logs", "-f", "sweep").stdout
        assert states(berth)[number] == "stopped"
    finally:
        berth("stop", "sweep")


def test_slurms_refusal_is_passed_on(berth, slurm):
    said = berth(*SWEEP, *slurm, "hydra.launcher.partition=nowhere", code=2).stderr
    assert "invalid partition" in said.lower()


def test_a_search_shares_gpus_on_an_existing_ray_cluster_and_asks_for_more(berth, ray):
    command = [Path(sys.executable).with_name("ray"), "start", "--head", "--block", "--port=6399"]
    command += ["--num-gpus=2", "--num-cpus=3", "--include-dashboard=false"]
    command += ["--node-ip-address=127.0.0.1", "--object-store-memory=100000000"]
    search = ("hydra/sweeper=optuna", "hydra.sweeper.n_trials=4", "algo.gamma=interval(0.5,1)")
    there = (ray[0], "hydra.launcher.address=127.0.0.1:6399", "hydra.launcher.num_gpus=0.5")
    token = [command[0], "get-auth-token", "--generate"]  # into the test's own HOME
    subprocess.run(token, env=berth.env, check=True, capture_output=True)
    with subprocess.Popen(command, env=berth.env, stdout=subprocess.DEVNULL) as head:
        try:
            sweep = berth.start(*SWEEP, *there, *GATED, *search)
            workers = set(at_gate(berth, 3))
            assert sorted(len(pids & workers) for pids in berth.node.contexts().values()) == [1, 2]
            # The demand for which an autoscaler would add a node.
            status = [command[0], "status", "--address=127.0.0.1:6399"]
            wait_until(
                lambda: b"1+ pending tasks" in subprocess.check_output(status, env=berth.env)
            )
            (berth.cwd / "go").touch()
            assert "4 complete" in finish(sweep).stdout
        finally:
            head.terminate()


@pytest.mark.parametrize("scheduler", ["slurm", "ray"])
def test_a_population_takes_its_turns(berth, scheduler, request):
    space = ("env=my_branches:Dial", "vecenv=dummy", "env.kwargs.pay=interval(1,2)")
    rules = ("hydra/sweeper=pbt", "hydra.sweeper.population=3", "hydra.sweeper.every=32")
    said = berth(*SWEEP, *request.getfixturevalue(scheduler), *space, *rules).stdout
    assert states(berth) == ["finished"] * 3 and " copies member " in said
