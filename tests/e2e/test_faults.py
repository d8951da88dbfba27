"""Each fault names its cause, keeps the last good state, and leaves nothing running."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from berth.stored.checkpoints import Checkpoints
from berth.stored.folder import read_record
from tests.running import SHORT, assert_all_end, finish, wait_until, weights

FAULTY = ("env=my_envs:Faulty-v0", "total_timesteps=160", "checkpoint.every=32")
WORKERS = ("vecenv=subproc", "vecenv.workers=2")


def fault(name, at=40, **more):
    return [f"env.kwargs.{k}={v}" for k, v in {"fault": name, "at": at, **more}.items()]


def saved_at(berth):
    return Checkpoints(berth.out).latest()["model"]["counters"]["num_timesteps"]


def assert_failed(berth, stderr, *messages):
    record = berth.read("run.json")
    assert record["status"] == "failed"
    assert all(message in stderr and message in record["error"] for message in messages), stderr


@pytest.mark.parametrize("vecenv", [WORKERS, ["vecenv=dummy"]], ids=["subproc", "dummy"])
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("nan_reward", "a reward of NaN"),
        ("inf_observation", "an observation with infinity in it"),
        ("shape", "an observation of shape (1,), where its space has float32 of shape (4,)"),
    ],
)
def test_a_bad_value_names_its_env_and_step(berth, vecenv, name, message):
    stderr = berth.train(*FAULTY, *vecenv, *fault(name), code=1).stderr
    assert_failed(berth, stderr, f"At timestep 78: Env 0 returned {message}", "of its episode")
    assert saved_at(berth) == 64
    assert all(np.isfinite(np.frombuffer(w, np.float32)).all() for w in weights(berth.out).values())


@pytest.mark.parametrize(("algo", "engine"), [("ppo", "fast"), ("dqn", "fast"), ("ppo", "sb3")])
def test_weights_that_diverge_never_replace_good_ones(berth, algo, engine):
    task = (f"algo={algo}", f"engine={engine}", "total_timesteps=2000", "checkpoint.every=32")
    task += ("algo.n_steps=32" if algo == "ppo" else "algo.learning_starts=20", "preset=none")
    poisoned = "policy.features_extractor_class=my_nets.Rotting"
    stderr = berth(*task, poisoned, "hydra.run.dir=run", code=1).stderr
    assert_failed(berth, stderr, "Training diverged", "at timestep")
    assert all(np.isfinite(np.frombuffer(w, np.float32)).all() for w in weights(berth.out).values())


@pytest.mark.parametrize(
    ("name", "at", "messages"),
    [
        ("hang", 40, ["While running env 0", "did not answer in 1 s", "in strike"]),
        ("exit", 40, ["While running env 0", "exited with code 9"]),
        ("hang", 0, ["While running env 0", "did not answer in 15 s", "in __init__"]),
        ("segfault", 0, ["While running env 0", "SIGSEGV"]),
        ("raise", 0, ["Env 0 failed while it was made", "the pole fell"]),
    ],
)
def test_a_worker_that_hangs_or_dies(berth, name, at, messages):
    overrides = (*FAULTY, *WORKERS, *fault(name, at), "vecenv.step_timeout=1")
    assert_failed(berth, berth.train(*overrides, code=1).stderr, *messages)
    assert_all_end(berth.seen())


@pytest.mark.parametrize(
    ("name", "message"),
    [("hang", "It did not end in 2 s"), ("raise", "failed in close"), ("exit", "code 9")],
)
def test_a_worker_that_will_not_close_does_not_spoil_the_run(berth, name, message):
    berth.env["BERTH_PATIENCE"] = "4"
    assert message in berth.train(*FAULTY, *WORKERS, *fault(name, "close"), "eval.every=0").stderr
    assert berth.read("run.json")["status"] == "finished"
    assert_all_end(berth.seen())


@pytest.mark.parametrize("vecenv", ["subproc", "dummy"])
def test_without_a_timeout_a_stuck_env_is_shown_and_waited_for(berth, vecenv):
    berth.env["BERTH_PATIENCE"] = "1"
    process = berth.start(*SHORT, *FAULTY, f"vecenv={vecenv}", *fault("wait"), "eval.every=0")
    next(line for line in process.stderr if "in strike" in line)
    (berth.cwd / "go").touch()
    finish(process)


@pytest.mark.parametrize("name", ["raise", "segfault", "hang"])
def test_restarts_replace_a_worker(berth, name):
    overrides = (*FAULTY, *WORKERS, *fault(name, once=True), "vecenv.step_timeout=2")
    assert "0 restarts left" in berth.train(*overrides, "vecenv.restarts=1").stderr
    assert berth.read("run.json")["timesteps"] == 160
    assert_all_end(berth.seen())


def test_restarts_run_out(berth):
    stderr = berth.train(*FAULTY, *WORKERS, *fault("raise", 5), "vecenv.restarts=3", code=1).stderr
    assert stderr.count("Starting a new") == 3


def stop_when(berth, marker, number, *overrides, twice=False):
    process = berth.start(*SHORT, "hydra.run.dir=run", *overrides)
    wait_until((berth.cwd / marker).exists)
    if twice:
        os.killpg(process.pid, number)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.5)
    os.killpg(process.pid, number)
    finish(process, 128 + number)
    assert berth.read("run.json")["status"] == "stopped"


@pytest.mark.parametrize(
    ("marker", "overrides", "number", "saved"),
    [
        ("hanging", (*WORKERS, *fault("hang", 0)), signal.SIGTERM, 0),
        ("hanging", (*WORKERS, *fault("hang")), signal.SIGTERM, 64),
        ("waiting", ("vecenv=dummy", *fault("wait")), signal.SIGINT, 64),
        (
            "updating",
            ("policy.features_extractor_class=my_nets.Slow", *fault("none")),
            signal.SIGTERM,
            32,
        ),
    ],
    ids=["start-up", "a worker's step", "an own step", "an update"],
)
def test_a_signal_falls_back_on_the_last_checkpoint(berth, marker, overrides, number, saved):
    stop_when(berth, marker, number, *FAULTY, *overrides, "checkpoint.grace=0.5")
    assert berth.read("run.json")["timesteps"] == saved
    assert not saved or saved_at(berth) == saved
    assert_all_end(berth.seen())


def test_a_signal_while_saving(berth):
    marker = "run/.model.zip.partial"
    stop_when(berth, marker, signal.SIGTERM, "total_timesteps=1e9", "checkpoint.every=32")
    assert saved_at(berth) == berth.read("run.json")["timesteps"]
    assert weights(berth.out)


def test_a_signal_while_compiling(berth):
    berth.env["TORCHINDUCTOR_CACHE_DIR"] = str(berth.cwd / "cache")
    stop_when(berth, "cache/fxgraph", signal.SIGTERM, "engine.backend=compile")


def test_a_second_ctrl_c_exits_at_once(berth):
    overrides = (*FAULTY, *WORKERS, *fault("hang"), "checkpoint.grace=3600")
    stop_when(berth, "hanging", signal.SIGINT, *overrides, twice=True)
    assert_all_end(berth.seen())


@pytest.mark.parametrize("where", ["device.eval=auto", "device.eval=cpu"])
def test_a_signal_cuts_an_evaluation_short_and_saves(berth, where):
    berth.on_node()
    endless = ("env=my_envs:Endless-v0", "env.kwargs.marker_at=100", "eval.max_steps=1e9")
    overrides = (*endless, "device=0", "device.learner=cpu", where, "checkpoint.grace=3600")
    stop_when(berth, "far", signal.SIGTERM, *overrides)
    assert saved_at(berth) == 64


def in_mounts(berth, script, *overrides):
    """Run Berth after `script`, with mounts of its own."""
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    command = ["unshare", "--mount", "sh", "-c", script, "sh", sys.executable, "-m", "app"]
    run = [*command, *SHORT, *overrides]
    return subprocess.run(run, cwd=berth.cwd, env=berth.env, capture_output=True, text=True)


def test_a_full_disk(berth):
    script = 'mkdir disk; mount -t tmpfs -o size=1m tmpfs disk; "$@"; code=$?'
    script += "; cp -r disk/run .; exit $code"
    overrides = ("total_timesteps=3200", "checkpoint.every=32", "checkpoint.keep=999")
    run = in_mounts(berth, script, *overrides, "hydra.run.dir=disk/run")
    assert run.returncode == 1
    assert "Traceback" not in run.stderr
    assert_failed(berth, run.stderr, "No space left on device", "berth resume")
    assert weights(berth.out)
    assert "Resuming exactly" in berth("resume", "run", "checkpoint.keep=1").stdout


def test_an_unwritable_folder(berth):
    script = 'mkdir disk; mount -t tmpfs -o ro tmpfs disk; "$@"'
    run = in_mounts(berth, script, "hydra.run.dir=disk/run")
    assert (run.returncode, "Cannot write to" in run.stderr) == (2, True)


def test_a_small_dev_shm_does_not_matter(berth):
    images = ("env=my_envs:Shapes-v0", "env.kwargs.observe=image", "vecenv.n_envs=16", *WORKERS)
    run = in_mounts(berth, 'mount -t tmpfs -o size=4k tmpfs /dev/shm; "$@"', *images)
    assert run.returncode == 0, run.stderr


def test_a_buffer_that_cannot_fit_is_refused_with_every_parallel_job_counted(berth):
    from berth.devices.host import usable_memory

    assert "algo.n_steps=" in berth("algo.n_steps=1e12", code=2).stderr
    berth.on_node(gpus=2)
    fits_once = f"algo.buffer_size={usable_memory() * 3 // 4 // 52}"  # 52 bytes a transition
    task = ("algo=dqn", fits_once, "total_timesteps=8", "device=cuda", "device.learner=cpu")
    stdout = berth("-m", *task, "seed=1,2", "hydra.sweep.dir=run", code=1).stdout
    assert "each of the 2 jobs that run at once" in stdout
    assert read_record(berth.out / "0")["timesteps"] == 0


def test_a_gpu_out_of_memory_names_who_else_is_on_it(berth):
    berth.on_node()
    code = "import my_envs; my_envs.open_context(); print(flush=True); input()"
    neighbour = berth.start(program=["-c", code], stdin=subprocess.PIPE)
    neighbour.stdout.readline()
    overrides = (*FAULTY, *WORKERS, *fault("oom"), "device=0", "device.learner=cpu")
    stderr = berth.train(*overrides, code=1).stderr
    assert_failed(berth, stderr, "A GPU ran out of memory", f"pid {neighbour.pid} (", "400 MiB")
