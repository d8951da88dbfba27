"""The node's queue as a lab uses it: several users, detached work, stops and preemption."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from berth import Run
from berth.stored.folder import read_record
from berth.stored.journal import read_jobs
from tests.running import SHORT, Berth, alive, finish, read_until, wait_until, weights

GATED = (*SHORT, "env=my_tasks:Gated-v0", "device.learner=cpu", "checkpoint.every=32")
# They may read any file, since Python itself may be installed in root's home.
READER = ("--clear-groups", "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search")
ANN, BOB = (("setpriv", f"--reuid={uid}", f"--regid={uid}", *READER) for uid in (60_001, 60_002))


def app_sweep(berth, name, jobs, *more, **options):
    usual = ("-m", "hydra/launcher=gpu", f"hydra.sweep.dir={name}", f"+job={jobs}")
    return berth.start(*usual, *more, program=["my_app.py"], **options)


def states(folder):
    return [job["status"] for job in read_jobs(folder)] if (folder / "sweep.jsonl").exists() else []


def waiting(berth):
    return [Path(waiter["folder"]).parent.name for waiter in berth.status()["waiting"]]


def starts(berth):
    return [seen["job"] for seen in sorted(berth.seen().values(), key=lambda seen: seen["start"])]


@pytest.fixture
def lab(driver_libraries):
    """Like `berth`, but in a folder that other users may use."""
    if not shutil.which("setpriv") or subprocess.run([*ANN, "true"]).returncode:
        pytest.skip("needs to become other users")
    with tempfile.TemporaryDirectory() as name:
        libraries = shutil.copytree(driver_libraries, Path(name, "libraries"))
        with Berth(Path(name), libraries) as berth:
            berth.on_node(gpus=2)
            subprocess.run(["chmod", "-R", "a+rwX", name], check=True)
            yield berth


@pytest.mark.slow
def test_two_users_share_two_cards(lab):
    def join(user, name, jobs, *more):
        process = app_sweep(lab, name, jobs, *more, prefix=user, umask=0o022)
        wait_until(lambda: states(lab.cwd / name))
        return process

    def open_gate(name, then):
        (lab.cwd / name).touch()
        wait_until(lambda: then in starts(lab))

    big = join(ANN, "big", "until_a,until_b,until_c,until_d")
    wait_until(lambda: len(starts(lab)) == 2)
    dead, asleep = join(BOB, "dead", "0.01"), join(BOB, "asleep", "0.02")
    later, first, second = (
        join(ANN, "later", "0.03"),
        join(BOB, "first", "until_e"),
        join(BOB, "second", "until_f"),
    )
    wait_until(lambda: len(waiting(lab)) == 6)
    dead.kill()
    asleep.send_signal(signal.SIGSTOP)
    wait_until(lambda: waiting(lab) == ["first", "big", "second", "later"])
    shown = lab("status").stdout
    assert "suspended" in shown and "big/2" in shown and "any GPU" in shown
    assert "only its owner" in finish(lab.start("stop", "big", prefix=BOB), 2).stderr

    open_gate("a", then="until_e")  # Bob came later, but holds none
    open_gate("b", then="until_c")  # and now Ann holds none
    open_gate("e", then="until_f")
    open_gate("c", then="until_d")  # her sweep came before her other run
    open_gate("d", then=0.03)
    asleep.send_signal(signal.SIGCONT)
    (lab.cwd / "f").touch()
    for process in (big, later, first, second, asleep):
        finish(process)
    assert starts(lab)[2:] == ["until_e", "until_c", "until_f", "until_d", 0.03, 0.02]

    spare = join(ANN, "spare", "until_g,until_h", "hydra.launcher.preemptible=true")
    wait_until(lambda: len(starts(lab)) == 10)
    finish(join(BOB, "urgent", "0.04"))
    wait_until(lambda: len(starts(lab)) == 12)
    assert starts(lab)[10:] == [0.04, "until_h"]
    for gate in "gh":
        (lab.cwd / gate).touch()
    assert finish(spare).stdout.count("gave way") == 1


def test_a_waiter_for_one_card_blocks_no_other(berth):
    berth.on_node(gpus=2)
    holder = app_sweep(berth, "holder", "until_a", "hydra.launcher.gpus=[0]")
    wait_until(lambda: starts(berth))
    picky = app_sweep(berth, "picky", "0.01", "hydra.launcher.gpus=[0]")
    read_until(picky, "Waiting for a free GPU")
    finish(app_sweep(berth, "easy", "0.02"))
    (berth.cwd / "a").touch()
    finish(holder), finish(picky)
    assert starts(berth) == ["until_a", 0.02, 0.01]


def test_stopping_one_job_and_then_a_suspended_sweep(berth):
    berth.on_node(gpus=1)
    folder = berth.cwd / "sweep"
    sweep = app_sweep(berth, "sweep", "301,302,303,304", "hydra.launcher.retries=3")
    [running] = wait_until(berth.seen)
    berth("stop", "sweep/1")
    assert states(folder) == ["running", "cancelled", "queued", "queued"]
    berth("stop", "sweep/0")
    assert states(folder)[0] == "stopped" and not alive(running)
    wait_until(lambda: starts(berth) == [301, 303])
    sweep.send_signal(signal.SIGSTOP)
    berth("stop", "sweep")
    assert states(folder) == ["stopped", "cancelled", "stopped", "cancelled"]
    finish(sweep, 128 + signal.SIGTERM)
    assert "Job 2 (+job=303) started on cuda:0" in berth("logs", "sweep").stdout
    assert "is not running" in berth("stop", "sweep").stdout


def test_stop_leaves_alone_a_process_that_has_a_dead_runs_pid(berth):
    from berth.stored.lock import _machine, _pid_namespace

    berth.out.mkdir()
    (berth.out / "run.json").write_text('{"status": "running"}')
    (berth.out / ".lock").touch()
    with subprocess.Popen(["sleep", "60"]) as other:
        other.send_signal(signal.SIGSTOP)
        (berth.out / f".writer-{_machine()}-{_pid_namespace()}-{other.pid}-0").touch()
        said = berth("stop", berth.out).stdout
        status = psutil.Process(other.pid).status()
        other.kill()
    assert "dead" in said and status == psutil.STATUS_STOPPED


def test_a_detached_run_waits_is_stopped_and_is_resumed(berth):
    berth.on_node(gpus=1)
    assert "Did you mean" in berth("--detach", "algo=pppo", code=2).stderr
    assert not (berth.cwd / "outputs").exists()
    holder = app_sweep(berth, "holder", "until_a")
    wait_until(berth.seen)
    said = berth("--detach", *SHORT, "device=cuda", "device.learner=cpu")
    folder = Path(said.stdout.strip())
    status = berth.status()
    [waiter] = status["waiting"]
    assert (waiter["folder"], status["runs"][0]["status"]) == (str(folder), "queued")
    assert os.getsid(waiter["pid"]) == waiter["pid"]
    berth("stop", folder)
    assert not alive(waiter["pid"]) and read_record(folder)["status"] == "stopped"
    assert berth("resume", "--detach", folder).stdout == said.stdout
    follower = berth.start("logs", "-f", folder)
    (berth.cwd / "a").touch()
    followed = finish(follower).stdout
    assert followed.count("Waiting for a free GPU") == 2 and "Finished 64 steps" in followed
    finish(holder)

    size = sum(path.stat().st_size for path in folder.glob("checkpoints/*.zip"))
    assert f"Would free {size / 1000:.1f} kB" in berth("clean", "--dry-run", ".").stdout
    assert f"Freed {size / 1000:.1f} kB" in berth("clean", ".").stdout
    assert "has been cleaned" in berth("resume", folder, "total_timesteps=128", code=2).stderr


def test_a_job_that_was_stopped_as_it_waited_is_resumed_by_itself(berth):
    berth.on_node(gpus=1)
    berth("--detach", "-m", *GATED, "device.envs=cuda", "seed=1,2", "hydra.sweep.dir=sweep")
    assert "is in the queue of" in berth("resume", "sweep/1", code=2).stderr
    assert "berth resume" in berth("stop", "sweep/1").stdout
    berth("resume", "--detach", "sweep/1")
    (berth.cwd / "go").touch()
    wait_until(lambda: berth.status()["sweeps"][0]["status"] == "finished")
    assert Run(berth.cwd / "sweep/1").config.seed == 2


def test_a_job_that_gives_way_ends_as_if_left_alone(berth):
    berth.on_node(gpus=1)
    spare = ("-m", *GATED, "hydra.sweep.dir=spare", "hydra.launcher.preemptible=true")
    assert "checkpoint.every=0" in berth(*spare, "checkpoint.every=0", code=2).stderr
    berth("--detach", *spare, "device.envs=cuda")
    wait_until(lambda: list(berth.cwd.glob("gate-*")))
    [holder] = berth.status()["gpus"][0]["holders"]
    assert (holder["preemptible"], holder["total_timesteps"]) == (True, 64)
    # A run that names the card would share it with an ordinary job.
    urgent = berth.start(*GATED, "device=cuda:0", "hydra.run.dir=calm")
    read_until(urgent, "Waiting for a free GPU")
    wait_until(lambda: "giving way" in berth("logs", "spare").stdout)
    (berth.cwd / "go").touch()
    finish(urgent)
    berth("logs", "-f", "spare")
    [job] = read_jobs(berth.cwd / "spare")
    assert (job["status"], job["preemptions"]) == ("finished", 1)
    assert weights(berth.cwd / "spare/0") == weights(berth.cwd / "calm")


def test_auto_says_when_it_holds_cards_for_nothing(berth):
    berth.on_node(gpus=2)
    sweep = ("-m", *SHORT, "device.learner=cpu")
    idle = berth.start(*sweep, "env=my_envs:Endless-v0", "seed=1,2")
    used = berth.start(*sweep, "env=my_envs:Simulator-v0")
    said = finish(idle).stdout
    assert said.count("opened a CUDA context") == 1 and "device=cpu" in said
    assert "CUDA context" not in finish(used).stdout


def test_watch_shows_each_change(berth):
    berth.on_node(gpus=1)
    watcher = berth.start("status", "--watch", "--json")
    assert json.loads(watcher.stdout.readline())["gpus"][0]["holders"] == []
    app_sweep(berth, "sweep", "300")
    read_until(watcher, "sweep/0")
    watcher.send_signal(signal.SIGINT)
    finish(watcher)
