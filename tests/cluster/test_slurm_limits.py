"""Slurm's limits, its variables and its bad days. The cluster's MaxArraySize is 4."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from berth.stored.folder import read_record
from berth.stored.journal import read_jobs
from tests.running import SHORT, finish, read_until, wait_until

SWEEP = ("-m", *SHORT, "device.learner=cpu", "hydra.sweep.dir=sweep")
GATED = ("env=my_tasks:Gated-v0", "vecenv=dummy")

# A launcher that asks squeue more often than a shared controller would like.
HASTY = "import runpy; from berth.sweeps.executors import slurm; slurm._SQUEUE_SECONDS = 0.5; "
BERTH = HASTY + "runpy.run_module('app', run_name='__main__')"
# This one gives a missing result only three seconds.
MY_APP = HASTY + "slurm.LATE_SECONDS = 3; runpy.run_path('my_app.py', run_name='__main__')"

# MaxSubmitJobs needs an accounting database, so this refuses in Slurm's words instead.
MAX_SUBMIT = """
array = re.search(r"--array=0-(\\d+)", Path(sys.argv[1]).read_text())
queued = subprocess.check_output(["squeue", "--noheader", "--array"]).splitlines()
if len(queued) + (int(array[1]) + 1 if array else 1) > int(Path("limit").read_text()):
    sys.exit(
        "sbatch: error: QOSMaxSubmitJobPerUserLimit\\n"
        "sbatch: error: Batch job submission failed: Job violates accounting/QOS policy "
        "(job submit limit, user's size and/or time limits)"
    )
"""


def put_in_front(berth, command, code=""):
    """Run `code` before each call of a Slurm command. Returns a function that counts the calls."""
    folder = berth.cwd.parent / "bin"
    folder.mkdir(exist_ok=True)
    calls, real = folder / f"{command}.calls", shutil.which(command)
    calls.touch()
    (folder / command).write_text(
        f"#!{sys.executable}\nimport os, re, subprocess, sys\nfrom pathlib import Path\n"
        f"os.write(os.open({str(calls)!r}, os.O_WRONLY | os.O_APPEND), b'.')\n"
        f"{code}\nos.execv({real!r}, sys.argv)\n"
    )
    (folder / command).chmod(0o755)
    berth.env["PATH"] = f"{folder}{os.pathsep}{berth.env['PATH']}"
    return lambda: calls.stat().st_size


@pytest.fixture
def sweep(berth, slurm):
    """A sweep of an application whose jobs start quickly."""

    def start(jobs, *more):
        usual = ("-m", f"--config-dir={Path(__file__).parents[2] / 'conf'}", *slurm)
        more = ("hydra.sweep.dir=sweep", "hydra.launcher.gres=null", f"+job={jobs}", *more)
        return berth.start(*usual, *more, program=["-c", MY_APP])

    return start


def most_at_once(berth):
    spans = [(seen["start"], seen["end"]) for seen in berth.seen().values()]
    return max(sum(start <= moment < end for start, end in spans) for moment, _ in spans)


def test_each_job_runs_once_within_the_limits_whatever_the_shell_has_set(berth, sweep):
    calls = put_in_front(berth, "sbatch")
    berth.env |= {
        "SLURM_NTASKS": "3",
        "SLURM_MEM_PER_NODE": "999999",
        "SLURM_ARRAY_JOB_ID": "77",
        "SLURM_ARRAY_TASK_ID": "7",
        "SBATCH_PARTITION": "nowhere",
    }
    more = ("+hydra.launcher.additional_parameters.ntasks=2", "hydra.launcher.partition=main")
    finish(sweep("2,2,0,0,0", "hydra.launcher.array_parallelism=2", *more))
    assert sorted(seen["number"] for seen in berth.seen().values()) == list(range(5))
    assert most_at_once(berth) <= 2
    *first, last = (job["slurm_id"] for job in read_jobs(berth.cwd / "sweep"))
    assert [name.partition("_")[2] for name in (*first, last)] == ["0", "1", "2", "3", ""]
    assert calls() == 2  # none was refused


def test_a_full_queue_is_waited_out_and_a_job_that_slurm_ends_fails(berth, sweep):
    put_in_front(berth, "sbatch", MAX_SUBMIT)
    (berth.cwd / "limit").write_text("0")
    process = sweep("until_never,0,0")
    read_until(process, "QOSMaxSubmitJobPerUserLimit")
    (berth.cwd / "limit").write_text("2")
    wait_until(lambda: len(berth.seen()) == 3)
    name = read_jobs(berth.cwd / "sweep")[0]["slurm_id"]
    subprocess.run(["scancel", name], env=berth.env, check=True)
    finish(process, 1)
    jobs = read_jobs(berth.cwd / "sweep")
    assert [job["status"] for job in jobs] == ["failed", "finished", "finished"]
    assert f"Slurm ended its job {name}" in jobs[0]["error"]
    assert len(list(berth.cwd.glob("sweep/slurm/*.pkl"))) == 5  # three orders, and two results


def test_refused_jobs_spare_the_others(berth, slurm):
    said = berth(*SWEEP, *slurm, "hydra.launcher.gres=gpu:9", "device=cpu,cuda", code=2).stderr
    assert said.count("Requested node configuration is not available") == 1
    assert [job["status"] for job in read_jobs(berth.cwd / "sweep")] == ["finished", "queued"]


def test_resume_never_takes_a_blind_squeue_for_an_empty_queue(berth, slurm):
    launcher = berth.start(*SWEEP, *slurm, "+hydra.launcher.additional_parameters.hold=true")
    journal = berth.cwd / "sweep/sweep.jsonl"
    wait_until(lambda: journal.exists() and "slurm_id" in journal.read_text())
    name = read_jobs(journal.parent)[0]["slurm_id"]
    launcher.kill()
    launcher.wait()
    berth.env["SQUEUE_NAMES"] = "another"
    assert "berth stop" in berth("resume", "sweep", code=2).stderr
    assert "Stopped" in berth("stop", "sweep").stdout
    del berth.env["SQUEUE_NAMES"]
    assert name not in subprocess.check_output(["squeue", "-ho%i"], env=berth.env, text=True)
    put_in_front(berth, "squeue", "sys.exit('Unable to contact slurm controller')")
    assert "Unable to contact" in berth("resume", "sweep", code=2).stderr


def test_files_that_show_late_are_waited_for(berth, slurm):
    """As on NFS, the launcher sees no result for a while, and then still an old run.json."""
    listings = put_in_front(berth, "squeue")
    search = ("hydra/sweeper=optuna", "hydra.sweeper.n_trials=1", "algo.gamma=interval(0.5,1)")
    launcher = berth.start(*SWEEP, *slurm, *GATED, *search, program=["-c", BERTH])
    wait_until(lambda: list(berth.cwd.glob("gate-*")))
    record = berth.cwd / "sweep/0/run.json"
    old = record.read_bytes()
    launcher.send_signal(signal.SIGSTOP)
    (berth.cwd / "go").touch()
    [result] = wait_until(lambda: list(berth.cwd.glob("sweep/slurm/*_result.pkl")))
    hidden, new = result.rename(berth.cwd / "result"), record.rename(berth.cwd / "record")
    record.write_bytes(old)
    enough = listings() + 4
    launcher.send_signal(signal.SIGCONT)
    wait_until(lambda: listings() >= enough or launcher.poll() is not None)
    hidden.rename(result)
    with pytest.raises(subprocess.TimeoutExpired):
        launcher.wait(2)
    new.rename(record)
    assert f"a return of {read_record(record.parent)['eval_return']:.6g}" in finish(launcher).stdout
