"""Berth's own jobs in a sweep, and single runs beside them."""

import json
import signal

import pytest

from berth.devices.host import usable_cores
from berth.stored.folder import read_record
from berth.stored.journal import read_jobs
from tests.running import SHORT, finish, read_until, wait_until, weights
from tests.simgpu import card
from tests.tracking.wandb_log import of_kind

SWEEP = ("-m", *SHORT, "hydra.sweep.dir=run")
SIMULATOR = ("env=my_envs:Simulator-v0", "device.learner=cpu", "vecenv=subproc")


def observed(folder):
    plan = json.loads((folder / "plan.json").read_text())
    return [process["observed"] for process in plan["processes"]]


def test_jobs_run_on_the_cards_that_they_name_with_their_own_workers(berth):
    node = berth.on_node(mixed=True)
    berth.env["CUDA_VISIBLE_DEVICES"] = f"{card(3)},{card(0)},{card(1)}"
    berth(*SWEEP, *SIMULATOR, "device=cuda:0,1", "seed=1,2")
    expected = {card(3): set(), card(0): set()}
    for number, uuid in enumerate([card(3), card(3), card(0), card(0)]):
        expected[uuid] |= {seen["pid"] for seen in observed(berth.out / str(number))[1:]}
    assert node.contexts() == expected
    first, second = (read_record(berth.out / name) for name in "01")
    assert first["ended"] < second["started"]


def test_cpu_jobs_take_no_card_and_match_single_runs(berth):
    berth.on_node()
    (berth.cwd / "spy.py").write_text(
        "from hydra.experimental.callback import Callback\n"
        "class Spy(Callback):\n"
        "    def on_job_end(self, config, job_return, **_):\n"
        "        print('returned', job_return.return_value)\n"
    )
    spy = "+hydra.callbacks.spy._target_=spy.Spy"
    stdout = berth(*SWEEP, "seed=1,2", "tracker=wandb", "eval.max_steps=500", spy).stdout
    assert f"{min(2, usable_cores())} on the CPU" in stdout
    berth(*SHORT, "seed=2", "hydra.run.dir=single")
    assert weights(berth.out / "1") == weights(berth.cwd / "single") != weights(berth.out / "0")
    runs = [of_kind(berth.out / name, "run")[0] for name in "01"]
    assert [run.run_group for run in runs] == ["run", "run"]
    assert runs[0].run_id != runs[1].run_id
    score = read_record(berth.out / "0")["eval_return"]
    assert f"returned {score}" in (berth.out / "0/output.log").read_text()
    assert f"{score:.6g}" in stdout


def test_a_crashed_job_is_recorded_and_the_sweep_exits_1(berth):
    stdout = berth(
        *SWEEP, "env=my_envs:Faulty-v0", "vecenv=dummy", "env.kwargs.fault=segfault,none", code=1
    ).stdout
    assert "SIGSEGV" in stdout
    assert "SIGSEGV" in read_record(berth.out / "0")["error"]
    [sweep] = berth.status()["sweeps"]
    assert [job["status"] for job in sweep["jobs"]] == ["failed", "finished"]
    assert "holds a sweep" in berth(*SWEEP, "seed=1", code=2).stderr


def test_an_env_that_exits_with_code_0_has_not_finished_the_job(berth):
    faults = ("env=my_envs:Faulty-v0", "vecenv=dummy", "env.kwargs.fault=quit,vanish")
    stdout = berth(*SWEEP, *faults, code=1).stdout
    assert all(cause in stdout for cause in ("sys.exit(0)", "exited with code 0", "2 failed"))


def test_a_key_of_the_swept_algorithms_need_not_be_the_default_ones(berth):
    task = ("-m", "algo=sac,td3", "env=Pendulum-v1")
    assert len(berth.plan(*task, "algo.learning_starts=20")["jobs"]) == 2
    assert "Did you mean algo.tau" in berth(*task, "algo.tua=0.1", code=2).stderr


def test_a_sweep_stopped_while_it_waits_is_not_dead_and_can_move_to_the_cpu(berth):
    node = berth.on_node(busy=[1])
    task = ("device=cuda", "device.learner=cpu", "hydra.launcher.gpus=[1]", "seed=1,2")
    assert "largely filled" in berth("plan", "-m", *task).stderr
    process = berth.start(*SWEEP, *task)
    read_until(process, "largely filled")
    process.terminate()
    finish(process, 143)
    assert berth.status()["sweeps"][0]["status"] == "stopped"
    node.lose_driver()
    berth("resume", "run", "device=cpu")

    # Overrides outlast a resume that is itself interrupted.
    berth.on_node(busy=[1])
    process = berth.start("resume", "run", "device=cuda", "total_timesteps=96")
    read_until(process, "largely filled")
    process.terminate()
    finish(process, 143)
    berth("resume", "run", "device=cpu")
    assert [read_record(berth.out / name)["timesteps"] for name in "01"] == [96, 96]


def test_ctrl_c_saves_every_running_job(berth):
    process = berth.start(*SWEEP, "total_timesteps=1e9", "seed=range(9)", "device.threads=64")
    wait_until(lambda: read_record(berth.out / "0").get("timesteps"))
    process.send_signal(signal.SIGINT)
    finish(process, 130)
    assert [job["status"] for job in read_jobs(berth.out)] == ["stopped"] + ["cancelled"] * 8
    assert read_record(berth.out / "0")["status"] == "stopped"
    assert weights(berth.out / "0")


def test_later_edits_change_nothing(berth):
    options = berth.cwd / "conf/algo/mine.yaml"
    options.parent.mkdir(parents=True)
    options.write_text("defaults: [ppo]\ngamma: 0.5\n")
    process = berth.start(*SWEEP, "-cd", "conf", "algo=mine", "seed=1,2", "device.threads=64")
    read_until(process, "Job 0 (seed=1) started")
    options.write_text("not: [valid")
    finish(process)
    assert "gamma: 0.5" in (berth.out / "1/.hydra/config.yaml").read_text()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("algo.gamma=0.9,0.99,9.9", "Job 2 (algo.gamma=9.9)"),
        ("env=CartPole-v1,CartPol-v1", "Did you mean CartPole-v1"),
        ("device=cpu,gpu", "You may mean cuda"),
        ("device=cpu,cuda:9", "no such GPU"),
        ("hydra.launcher.gpus=[7]", "no such GPU"),
        ("hydra.launcher.gpus=[1] device=2 device.learner=cpu", "Add it to hydra.launcher.gpus"),
        ("hydra.launcher.jobs_per_gpu=0", "a whole number"),
        ("hydra/launcher=basic", "Use hydra/launcher=gpu"),
        ("seed=range(1000000000)", "10,000 jobs"),
        ("seed=range(200) algo.n_steps=range(2,200)", "10,000 jobs"),
        ("algo.gamma=interval(0,1)", "does not support"),
        ("seed=1,2 hydra.sweep.subdir=same", "another job's too"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_job_starts(berth, overrides, message):
    berth.on_node()
    assert message in berth("-m", *overrides.split(), code=2).stderr
    assert not list(berth.cwd.rglob("output.log"))


def test_plan_previews_a_sweep(berth):
    berth.on_node()
    berth.with_cuda_torch()
    preview = berth.plan("-m", "device=cuda,cuda:1,cpu", "seed=1,2", "hydra.launcher.gpus=[1,3]")
    assert [job["needs"] for job in preview["jobs"]][::2] == [["any free"], ["cuda:1"], []]
    assert (
        "2 on cuda:1, cuda:3"
        in berth("plan", "-m", "device=cuda", "seed=1,2", "hydra.launcher.gpus=[1,3]").stdout
    )
    assert not (berth.cwd / "outputs").exists()


def test_single_runs_share_the_leases(berth):
    node = berth.on_node(gpus=1)
    holder = berth.start(*SHORT, *SIMULATOR, "total_timesteps=1e9", "hydra.run.dir=holder")
    wait_until(lambda: read_record(berth.cwd / "holder").get("timesteps"))
    status = berth.status()
    assert [run["status"] for run in status["runs"]] == ["running"]
    assert [held["pid"] for held in status["gpus"][0]["holders"]] == [holder.pid]

    before = node.contexts()
    waiter = berth.start(*SHORT, *SIMULATOR, "device=auto", "hydra.run.dir=run")
    read_until(waiter, f"pid {holder.pid}")
    assert node.contexts() == before
    holder.kill()
    finish(waiter)
    assert "dead" in berth("status", "holder").stdout
