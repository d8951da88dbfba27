import functools
import signal
import subprocess

import pytest

from berth.stored.checkpoints import Checkpoints
from berth.stored.folder import read_record
from berth.stored.journal import read_jobs
from tests.running import SHORT, cut_short, finish, metrics, timeless, wait_until, weights
from tests.simgpu import card
from tests.soak import soak
from tests.tracking.wandb_log import of_kind

KEEP_ALL = ("checkpoint.every=96", "checkpoint.keep=99")
USUAL = (
    "total_timesteps=480 device=cpu vecenv.n_envs=2 env.normalize=true policy.net_arch=[16] "
    "algo.learning_rate=lin_1e-3 eval.every=200 eval.episodes=1 eval.max_steps=20 preset=none"
)
OFF_POLICY = "algo.batch_size=16 algo.buffer_size=200 algo.learning_starts=120 algo.train_freq=3"
DISCRETE = "env.wrappers=[{gymnasium.wrappers.DiscretizeAction:{bins:3}}]"
# For each algorithm: its settings, a classic-control env and a MuJoCo one.
ALGOS = {
    "ppo": (
        "algo.n_steps=16 algo.batch_size=16 algo.clip_range=lin_0.2",
        "CartPole-v1",
        "Hopper-v5",
    ),
    "a2c": ("algo.use_sde=true env.frame_stack=2", "Pendulum-v1", "HalfCheetah-v5"),
    "dqn": (
        f"{OFF_POLICY} algo.target_update_interval=50 algo.exploration_fraction=0.8",
        "CartPole-v1",
        f"InvertedPendulum-v5 {DISCRETE}",
    ),
    "sac": (f"{OFF_POLICY} algo.n_steps=2", "Pendulum-v1", "Hopper-v5"),
    "td3": (f"{OFF_POLICY} algo.action_noise.std=0.2", "Pendulum-v1", "Reacher-v5"),
    "ddpg": (f"{OFF_POLICY} algo.action_noise.type=ornstein_uhlenbeck", "Pendulum-v1", "Hopper-v5"),
}


@pytest.mark.parametrize(
    ("algo", "engine"), [*((algo, "fast") for algo in ALGOS), ("a2c", "sb3"), ("dqn", "sb3")]
)
def test_a_resumed_run_is_bit_identical(berth, algo, engine):
    settings, *envs = ALGOS[algo]
    env = envs[(list(ALGOS).index(algo) + (engine == "fast")) % 2]
    task = f"algo={algo} engine={engine} env={env} {USUAL} {settings}".split()
    berth(*task, *KEEP_ALL, "vecenv=dummy", "hydra.run.dir=run")
    source = berth.out
    # Each vec-env goes on from a checkpoint that the other one wrote.
    for checkpoints, vecenv in ((1, "subproc"), (4, "dummy")):
        source = cut_short(source, berth.cwd / vecenv, checkpoints)
        assert "Resuming exactly" in berth("resume", source, f"vecenv={vecenv}").stdout
        assert weights(source) == weights(berth.out)
        assert timeless(source) == timeless(berth.out)


@pytest.mark.parametrize(
    "task",
    [
        "env.kwargs.observe=image env.frame_stack=2 algo.n_steps=32 algo.batch_size=32",
        f"env.kwargs.observe=dict algo=dqn {OFF_POLICY}",
        f"env.kwargs.act=box algo=sac algo.use_sde=true policy.net_arch=[16] {OFF_POLICY}",
    ],
)
def test_images_dicts_and_gsde_resume_exactly(berth, task):
    usual = ("env=my_envs:Shapes-v0", "total_timesteps=288", "vecenv=dummy", "device=cpu")
    berth(*usual, *task.split(), *KEEP_ALL, "hydra.run.dir=run")
    copy = cut_short(berth.out, berth.cwd / "copy", 2)
    berth("resume", copy)
    assert weights(copy) == weights(berth.out)


def test_a_run_that_is_killed_again_and_again_ends_bit_identical(berth):
    start = functools.partial(berth.start, stdout=subprocess.DEVNULL)
    assert sum(soak(6, berth.cwd, start=start, start_up_seconds=0.6).values()) == 6


@pytest.mark.parametrize(
    ("overrides", "resume", "why"),
    [
        ("env=Swimmer-v5 vecenv=dummy callbacks=[{my_research.Once:{change:data}}]", "", "repeat"),
        ("env=Pendulum-v1 checkpoint.replay_steps=5", "", "longer than checkpoint.replay_steps"),
        ("env=Swimmer-v5 checkpoint.replay=false", "", "checkpoint.replay is false"),
        ("", "device.threads=2", "device.threads was 1, and is now 2"),
        ("", "engine.backend=eager", "the engine was native, and is now eager"),
    ],
)
def test_a_resume_that_is_not_exact_says_so(berth, overrides, resume, why):
    berth.train(*overrides.split())
    stderr = berth("resume", "run", "total_timesteps=128", *resume.split()).stderr
    assert "not exact" in stderr
    assert why in stderr
    record = berth.read("run.json")
    assert (record["status"], record["timesteps"], record["exact"]) == ("finished", 128, False)


def test_the_recorded_threads_are_used_again(berth):
    berth.env["OMP_NUM_THREADS"] = "3"
    berth.train()
    del berth.env["OMP_NUM_THREADS"]
    assert "Resuming exactly" in berth("resume", "run", "total_timesteps=128").stdout
    assert berth.read("plan.json")["processes"][0]["observed"]["threads"] == 3


def test_a_moved_run_goes_on_for_longer_on_another_card_in_the_same_wandb_run(berth):
    node = berth.on_node()
    task = ("env=my_envs:Simulator-v0", "device.learner=cpu", "device.envs=3", "tracker=wandb")
    berth.train(*task)
    berth.out = berth.out.rename(berth.cwd / "déplacé (1) ici")
    assert "has finished" in berth("resume", berth.out).stdout
    berth("resume", berth.out, "device=cuda:0", "total_timesteps=160", "algo.n_steps=16")
    assert set(node.contexts()) == {card(3), card(0)}
    steps = [row["timesteps"] for row in metrics(berth.out) if "time/iterations" in row]
    assert steps == [32, 64, 96, 128, 160]
    first, second = of_kind(berth.out, "run")
    assert first.run_id == second.run_id


def test_what_would_change_the_experiment_is_refused(berth):
    berth.train()
    before = (berth.out / "run.json").read_bytes()
    for override, message in {
        "algo.gamma=0.5": "would change the experiment",
        "algo=dqn": "would change the experiment",
        "env=Acrobot-v1": "would change the experiment",
        "vecenv.n_envs=4": "would change the experiment",
        "seed=9": "would change the experiment",
        "total_timesteps=32": "can only grow",
        "device=gpu": "You may mean cuda",
        "checkpoint.evry=1": "Did you mean checkpoint.every",
    }.items():
        assert message in berth("resume", "run", override, code=2).stderr
    assert (
        "asks for a GPU" in berth("resume", "run", "device=0", "total_timesteps=99", code=2).stderr
    )
    assert "holds no run" in berth("resume", "nowhere", code=2).stderr
    assert (berth.out / "run.json").read_bytes() == before


def test_a_damaged_checkpoint_is_passed_over(berth):
    berth.train("total_timesteps=384", *KEEP_ALL)
    copy = cut_short(berth.out, berth.cwd / "copy", 3)
    newest, second, _ = Checkpoints(copy).files()
    newest.write_bytes(newest.read_bytes()[:-100])
    flipped = bytearray(second.read_bytes())
    flipped[len(flipped) // 3] ^= 1
    second.write_bytes(flipped)
    run = berth("resume", copy)
    assert run.stderr.count("is damaged") == 2
    assert "from 96 steps" in run.stdout
    assert (weights(copy), timeless(copy)) == (weights(berth.out), timeless(berth.out))


def test_a_folder_in_use_takes_no_second_writer(berth):
    berth.start(*SHORT, "total_timesteps=1e9", "hydra.run.dir=run")
    wait_until(lambda: read_record(berth.out))
    assert "in use" in berth("resume", "run", code=2).stderr


def test_a_sweep_skips_continues_and_starts(berth):
    gate = "env.kwargs={fault: wait, at: 40}"
    task = (*SHORT, "env=my_envs:Faulty-v0", gate, "vecenv=dummy", "checkpoint.grace=60")
    one_at_a_time = ("device=cuda", "device.learner=cpu", "hydra.launcher.gpus=[1]")
    berth.on_node()
    process = berth.start(
        "-m", *task, *one_at_a_time, "total_timesteps=64,1280,160", "hydra.sweep.dir=run"
    )
    wait_until((berth.cwd / "waiting").exists)
    process.send_signal(signal.SIGTERM)
    wait_until(lambda: read_jobs(berth.out)[2]["status"] == "cancelled")
    (berth.cwd / "go").touch()
    finish(process, 143)
    assert [job["status"] for job in read_jobs(berth.out)] == ["finished", "stopped", "cancelled"]
    finished = read_record(berth.out / "0")
    moved = berth.out.rename(berth.cwd / "moved")
    berth("resume", moved)
    assert read_record(moved / "0") == finished
    assert [read_record(moved / name)["timesteps"] for name in "12"] == [1280, 160]
    assert "Resuming exactly" in (moved / "1/output.log").read_text()
    assert [job["gpus"] for job in read_jobs(moved)] == [[card(1)]] * 3
    assert (moved / "2/.hydra/config.yaml").exists()
    assert berth.status()["sweeps"][0]["status"] == "finished"


def test_a_retry_continues_from_the_checkpoint(berth):
    task = (*SHORT, "total_timesteps=128", "env=my_envs:Faulty-v0", "vecenv=dummy")
    task += ("env.kwargs={fault: segfault, at: 40, once: true}", "checkpoint.every=32")
    berth("-m", *task, "hydra.launcher.retries=1", "hydra.sweep.dir=run")
    assert "Resuming exactly from 64 steps" in (berth.out / "0/output.log").read_text()
    berth(*task, "hydra.run.dir=undisturbed")
    assert weights(berth.out / "0") == weights(berth.cwd / "undisturbed")


def test_resume_true_starts_a_run_or_continues_it(berth):
    berth.train("resume=true")
    assert "has finished" in berth.train("resume=true").stdout
    assert "Resuming exactly from 64" in berth.train("resume=true", "total_timesteps=96").stdout
    other = berth.train("resume=true", "total_timesteps=96", "algo.gamma=0.5", code=2)
    assert "algo.gamma would change the experiment" in other.stderr
    sweep = ("-m", *SHORT, "resume=true", "hydra.sweep.dir=sweep")
    berth(*sweep)
    assert "has finished" in berth(*sweep).stdout
    assert "holds another sweep" in berth(*sweep, "seed=1,2", code=2).stderr
